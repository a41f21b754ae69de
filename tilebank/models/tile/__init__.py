"""Running tile encoders."""
