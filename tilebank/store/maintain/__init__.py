"""Looking after a sound store: its status and history, corrections, `gc` and `forget`."""
