"""What a clinical paper reports beside a run's scores: risk groups, and what the slides add to clinical columns."""
