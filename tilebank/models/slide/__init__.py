"""Running slide encoders."""
