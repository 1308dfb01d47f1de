"""Training thousands of decoys into a folder that survives any interruption."""

from splinterjax.decoys.runs.batches import train_decoys
from splinterjax.decoys.runs.progress import Progress
from splinterjax.decoys.runs.trained import TrainedDecoys, load_run

__all__ = ["Progress", "TrainedDecoys", "load_run", "train_decoys"]
