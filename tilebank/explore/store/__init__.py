"""The store view: its cohorts, and a table of slides."""
