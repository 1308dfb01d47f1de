"""Training decoys: the optax loop, its closeness certificate, and saving the results."""

from splinterjax.decoys.loop import DecoyRun
from splinterjax.decoys.storage import load, save
from splinterjax.decoys.training import DecoyState, fit_decoy, init_decoy, step_decoy

__all__ = ["DecoyRun", "DecoyState", "fit_decoy", "init_decoy", "load", "save", "step_decoy"]
