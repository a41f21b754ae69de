"""What commands write and say: whole files, safe spreadsheets, progress and messages."""
