"""The networks of a run: choosing their settings, and training and scoring each fold."""
