"""The ledger: the table of events that says what each version of a store holds."""
