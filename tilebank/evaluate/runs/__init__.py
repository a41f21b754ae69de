"""Run folders: writing them, checking them and reading them back."""
