"""Matching a table's labels with a list of classes that the user gives."""

import math
from pathlib import Path

import numpy as np

from splinterjax.cli.items import read_lines
from splinterjax.cli.tables.numbers import number
from splinterjax.cli.tables.table import folded


def _identity(label: object) -> float | str:
    """The label 1 is the class 1.0, and "Cat" is "cat"."""
    value = number(str(label), "point")
    return folded(str(label)) if math.isnan(value) else value


def read_classes(path: Path) -> list[str]:
    """One class on each line that is not empty."""
    classes = [line.strip() for line in read_lines(path) if line.strip()]
    if not classes or len(set(map(_identity, classes))) < len(classes):
        raise ValueError(f"{path} must list each class once, on a line of its own.")
    return classes


def class_numbers(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    """Each row's position in `classes`, or -1."""
    positions = {_identity(name): position for position, name in enumerate(classes)}
    distinct, rows = np.unique(labels, return_inverse=True)
    return np.array([positions.get(_identity(label), -1) for label in distinct])[rows]
