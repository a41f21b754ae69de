"""Training and scoring every aggregator. It sees numbered bags and arrays, and knows nothing of the store."""

from tilebank.evaluate.trainer.loop import Fitted, Trainer, batches, fit
from tilebank.evaluate.trainer.optimiser import rates
from tilebank.evaluate.trainer.passes import predict_outputs

__all__ = ["Fitted", "Trainer", "batches", "fit", "predict_outputs", "rates"]
