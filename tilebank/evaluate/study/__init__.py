"""Whole studies from one TOML file. docs/studies.md has the file's keys and the folder's format."""
