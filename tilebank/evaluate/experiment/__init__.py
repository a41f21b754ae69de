"""What `train`, `probe` and studies share: who takes part, what is learned, and the folds."""
