"""Reproducing the paper: its figures, and what its schemes leak."""
