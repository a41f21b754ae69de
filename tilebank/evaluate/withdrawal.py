"""`forget`, and the runs that used the patient."""

from tilebank.store.forget import forget

__all__ = ["forget"]
