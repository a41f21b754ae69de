"""`similar`: the stored tiles that look most like another."""
