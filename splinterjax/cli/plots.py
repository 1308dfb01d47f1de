"""Checking where a picture goes before the work starts, and writing it there."""

import importlib
from pathlib import Path
from typing import Any

from splinterjax.core.files import atomically


def require_plot_path(path: Path | None) -> None:
    """Refuse a `--plot` that could not be drawn or written."""
    if path and (path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir()):
        raise ValueError(
            f"--plot must name a .png, .svg or .pdf in an existing folder, not {path}."
        )
    if path:
        importlib.import_module("matplotlib")


def save_plot(figure: Any, path: Path) -> None:
    """Write a Matplotlib figure atomically."""
    with atomically(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
