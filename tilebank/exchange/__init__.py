"""Moving slides between stores: `share` and `pull`."""
