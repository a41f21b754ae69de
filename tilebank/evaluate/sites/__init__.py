"""Whether a result rests on where the slides came from."""
