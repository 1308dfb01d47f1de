"""Training Gaussian decoys: one at a time, or thousands into a folder that can be resumed."""

from splinterjax.decoys.results import DecoyRun, Stop
from splinterjax.decoys.steps import DecoyState
from splinterjax.decoys.training import fit_decoy, init_decoy, step_decoy

__all__ = ["DecoyRun", "DecoyState", "Stop", "fit_decoy", "init_decoy", "step_decoy"]
