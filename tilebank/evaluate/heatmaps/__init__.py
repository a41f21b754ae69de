"""Where in a slide a prediction comes from."""
