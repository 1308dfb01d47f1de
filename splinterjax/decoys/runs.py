"""The results in a folder that `splinterjax train` has finished."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from splinterjax.decoys.storage import load
from splinterjax.stats.mixture import Mixture

FORMAT = 2
MANIFEST, CERTIFICATES = "run.json", "certificates.json"
TARGET, DECOYS = "target.safetensors", "decoys.safetensors"


class Column(msgspec.Struct, omit_defaults=True):
    """What a draw needs in order to look like one of the table's columns."""

    name: str
    whole: bool = False
    lower: float | None = None
    upper: float | None = None


class Schema(msgspec.Struct, omit_defaults=True):
    """The table's columns and, if it has labels, the class of each component of the target."""

    columns: list[Column]
    label: str | None = None
    classes: list[str] | None = None


class Certificates(msgspec.Struct):
    """One entry for each decoy. A bound of None was NaN."""

    converged: list[bool]
    tv_bound: list[float | None]
    steps: list[int]


class Run(NamedTuple):
    """A target, the batch of its certified decoys, and the table's schema if that was stored."""

    target: Mixture
    decoys: Mixture
    schema: Schema | None


def _read_json(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged, or not from this run: {error}") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    """The run's options, and its schema under "schema"."""
    path = folder / MANIFEST
    manifest = _read_json(path, dict[str, Any])
    if not isinstance(manifest.get("format"), int) or not {"tau", "seed"} <= set(manifest):
        raise ValueError(f"{path} is not from this run. Choose another folder.")
    if manifest["format"] > FORMAT:
        raise ValueError(f"{path} has format {manifest['format']}; upgrade splinterjax to read it.")
    if manifest.get("schema"):
        try:
            manifest["schema"] = msgspec.convert(manifest["schema"], Schema)
        except msgspec.ValidationError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    return manifest


def read_certificates(folder: Path) -> Certificates:
    """They are written after the decoys, so they cover the first of those or all."""
    return _read_json(folder / CERTIFICATES, Certificates)


def load_run(folder: str | os.PathLike) -> Run:
    """What `splinterjax train` stored in `folder`. Decoys that missed τ are left out."""
    folder = Path(folder)
    if not all((folder / name).exists() for name in (MANIFEST, TARGET, DECOYS, CERTIFICATES)):
        raise ValueError(f"{folder} holds no finished run. Run `splinterjax train` to its end.")
    schema, converged = read_manifest(folder).get("schema"), read_certificates(folder).converged
    target, decoys = load(folder / TARGET), load(folder / DECOYS)
    if len(converged) > len(decoys.weights) or decoys.dim != target.dim:
        raise ValueError(f"The files in {folder} are not all from one run.")
    if not any(converged):
        raise ValueError(f"No decoy in {folder} is certified.")
    if sum(converged) < len(decoys.weights):
        decoys = decoys[np.flatnonzero(converged)]
    return Run(target, decoys, schema)
