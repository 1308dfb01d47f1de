"""The folder of a training run: its results, and the checkpoints from which it resumes."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from splinterjax.core.files import FORMAT_VERSION, atomically, read_tensors, write_tensors
from splinterjax.decoys.storage import save
from splinterjax.stats.mixture import Mixture

Arrays = dict[str, np.ndarray]
_POSITION = "[0-9]" * 9


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=1))


def _read_manifest(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict) and "data_sha256" in found:
            return found
    raise ValueError(f"{path} is not from this run. Choose another folder.")


class RunFolder:
    """Every file is written atomically, so the run can stop at any moment."""

    def __init__(self, path: Path, table: Path, options: dict[str, Any]) -> None:
        self.target = path / "target.safetensors"
        self.decoys = path / "decoys.safetensors"
        self.certificates = path / "certificates.json"
        self._checkpoints = path / "checkpoints"
        with table.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        wanted = {"format": FORMAT_VERSION, "data_sha256": digest, **options}
        manifest = path / "run.json"
        found = _read_manifest(manifest) if manifest.exists() else None
        # A run that failed before it stored anything has no claim on the folder.
        if found and (self.target.exists() or any(self._checkpoints.glob("*"))):
            if changed := [name for name in wanted if found.get(name) != wanted[name]]:
                differences = ", ".join(
                    "data" if name == "data_sha256" else f"{name} ({found.get(name)})"
                    for name in changed
                )
                raise ValueError(
                    f"{path} holds a run with other {differences}. "
                    "Choose another folder, or delete that one."
                )
        else:
            for taken in (
                self.target,
                self.decoys,
                self.certificates,
                *self._checkpoints.glob("*"),
            ):
                if taken.exists():
                    raise ValueError(f"{taken} is not from this run. Choose another folder.")
            path.mkdir(parents=True, exist_ok=True)
            _write_json(manifest, wanted)
        self._checkpoints.mkdir(exist_ok=True)

    def checkpoints(self, stage: str) -> Iterator[Arrays]:
        """What `keep` has stored for a stage, in order."""
        for file in sorted(self._checkpoints.glob(f"{stage}-{_POSITION}.safetensors")):
            yield read_tensors(file)[1]

    def keep(self, stage: str, position: int, arrays: dict[str, Any]) -> None:
        """Store a checkpoint."""
        write_tensors(
            self._checkpoints / f"{stage}-{position:09}.safetensors", "checkpoint", arrays
        )

    def is_finished(self) -> bool:
        """Whether the results are all there."""
        return self.decoys.exists() and self.certificates.exists()

    def finish(self, count: int) -> dict[str, list]:
        """Join the checkpoints into the results, unless that is done. Returns the bounds."""
        if not self.is_finished():
            joined: Arrays = {}
            start = 0
            for part in self.checkpoints("decoys"):
                for name, values in part.items():
                    whole = np.empty((count, *values.shape[1:]), values.dtype)
                    joined.setdefault(name, whole)[start : start + len(values)] = values
                start += len(part["steps"])
            report = {
                name: joined.pop(name).tolist() for name in ("converged", "tv_bound", "steps")
            }
            report["tv_bound"] = [None if np.isnan(tv) else tv for tv in report["tv_bound"]]
            save(self.decoys, Mixture(**joined))  # type: ignore[arg-type]
            _write_json(self.certificates, report)
        self._tidy()
        return json.loads(self.certificates.read_bytes())

    def _tidy(self) -> None:
        """Remove checkpoints and half-written files, and nothing else that the folder holds."""
        partial = f".*.{'[0-9a-f]' * 32}.partial"
        stages = (f"checkpoints/{stage}-{_POSITION}.safetensors" for stage in ("target", "decoys"))
        for pattern in (partial, f"checkpoints/{partial}", *stages):
            for leftover in self.target.parent.glob(pattern):
                leftover.unlink()
        if not any(self._checkpoints.iterdir()):
            self._checkpoints.rmdir()
