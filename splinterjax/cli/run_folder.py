"""The folder of a training run: its lock, its claim, its checkpoints and its results."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np

from splinterjax.core.files import atomically, read_tensors, remove_partials, write_tensors
from splinterjax.decoys import runs
from splinterjax.decoys.storage import load, save
from splinterjax.stats.mixture import Mixture

Arrays = dict[str, np.ndarray]
MOMENTS = "weights", "means", "covariances"
_CERTIFICATE = "converged", "tv_bound", "steps"
_DECOY_OPTIONS = "tau", "max_steps", "objective"
# Format 1 kept EM under "target". It is fitted again, since it may rest on single rows.
_CHECKPOINT = re.compile(r"(fit|target|state|decoys)-(\d{9})\.safetensors")


def moments_of(mixture: Mixture) -> dict[str, Any]:
    """A mixture as the arrays of a checkpoint."""
    return {name: getattr(mixture, name) for name in MOMENTS}


def mixture_of(arrays: dict[str, Any]) -> Mixture:
    """The mixture in a checkpoint."""
    return Mixture(**{name: arrays[name] for name in MOMENTS})


def file_digest(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_json(path: Path, content: Any) -> None:
    with atomically(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1))


class RunFolder:
    """Every file is written atomically, so the run can stop at any moment.

    `options` that are None are not stored, so that a folder from before an option still matches.
    """

    def __init__(self, path: Path, count: int, options: dict[str, Any]) -> None:
        self.path, self.count = path, count
        self.target, self.decoys = path / runs.TARGET, path / runs.DECOYS
        self.certificates = path / runs.CERTIFICATES
        self.schema: runs.Schema | None = None
        self._options, self._checkpoints = options, path / "checkpoints"
        self._lock = filelock.FileLock(path / ".lock", blocking=False)

    def __enter__(self) -> "RunFolder":
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"Another `train` is at work in {self.path}. Wait for it, or choose another folder."
            ) from None
        try:
            self._claim()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # A run that was refused before it stored anything gives up its claim.
        if not self._stored():
            (self.path / runs.MANIFEST).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it still holds files
            self._checkpoints.rmdir()
        self._lock.release()

    def _stored(self) -> list[Path]:
        results = [file for file in (self.target, self.decoys, self.certificates) if file.exists()]
        return results + [file for _, file in self._files("fit", "target", "state", "decoys")]

    def _claim(self) -> None:
        if (self.path / runs.MANIFEST).exists():
            found = runs.read_manifest(self.path)
            self._require_same_run(found)
            self.schema = found.get("schema") if self.target.exists() else None
        elif stored := self._stored():
            raise ValueError(f"{stored[0]} is not from this run. Choose another folder.")
        if not self.decoys.exists():
            self.certificates.unlink(missing_ok=True)
        if (finished := self.finished_count()) > self.count:
            raise ValueError(f"{self.path} holds {finished} decoys. Give --decoys at least that.")
        self._write_manifest()
        self._checkpoints.mkdir(exist_ok=True)
        for folder in (self.path, self._checkpoints):
            remove_partials(folder)

    def _require_same_run(self, found: dict[str, Any]) -> None:
        has_decoys = self.decoys.exists() or bool(self._files("state", "decoys"))
        if has_decoys and not self.target.exists():
            raise ValueError(f"{self.target} is missing, and the decoys beside it need it.")
        changed = [name for name, value in self._options.items() if found.get(name) != value]
        if for_target := [name for name in changed if name not in _DECOY_OPTIONS]:
            changed, mend = for_target, "Choose another folder, or delete that one."
        elif changed and has_decoys:
            mend = f"To train others for its target, delete {self.decoys} and any checkpoints."
        else:
            return
        differences = ", ".join(
            "data" if name == "data_sha256" else f"{name} ({found.get(name)})" for name in changed
        )
        raise ValueError(f"{self.path} holds a run with other {differences}. {mend}")

    def _write_manifest(self) -> None:
        entries = {"format": runs.FORMAT, **self._options, "schema": self.schema}
        given = {name: value for name, value in entries.items() if value is not None}
        _write_json(self.path / runs.MANIFEST, given)

    def _files(self, *stages: str) -> list[tuple[int, Path]]:
        names = ((_CHECKPOINT.fullmatch(f.name), f) for f in sorted(self._checkpoints.glob("*")))
        return [(int(name[2]), file) for name, file in names if name and name[1] in stages]

    def discard(self, *stages: str) -> None:
        """Delete those stages' checkpoints."""
        for _, file in self._files(*stages):
            file.unlink()

    def checkpoint(self, stage: str, position: int) -> Path:
        """Where a checkpoint is kept."""
        return self._checkpoints / f"{stage}-{position:09}.safetensors"

    def _kind(self) -> str:
        """Decoys' checkpoints name their target, so that no other run's can pass for them."""
        return f"checkpoint {file_digest(self.target)}" if self.target.exists() else "checkpoint"

    def keep(self, stage: str, position: int, arrays: dict[str, Any]) -> None:
        """Store a checkpoint."""
        write_tensors(self.checkpoint(stage, position), self._kind(), arrays)

    def kept(self, stage: str, position: int) -> Arrays | None:
        """A checkpoint, unless it is missing or damaged. Its work is then done again."""
        with contextlib.suppress(ValueError, FileNotFoundError):
            kind, arrays = read_tensors(self.checkpoint(stage, position))
            if kind in ("checkpoint", self._kind()):  # format 1 did not name the target
                return arrays
        return None

    def save_target(self, target: Mixture, schema: runs.Schema) -> None:
        """Store the target, and drop the fits that led to it, which may hold single rows."""
        self.schema = schema
        self._write_manifest()
        save(self.target, target)
        self.discard("fit", "target")

    def finished_count(self) -> int:
        """How many decoys the results hold."""
        return len(runs.read_certificates(self.path).steps) if self.certificates.exists() else 0

    def _parts(self) -> Iterator[tuple[int, Arrays]]:
        """Each stored run of decoys with its first number. Each decoy has its own certificate."""
        for start, _ in self._files("decoys"):
            if start < self.count and (part := self.kept("decoys", start)):
                yield start, {name: values[: self.count - start] for name, values in part.items()}
        if count := self.finished_count():
            report = runs.read_certificates(self.path)
            part = {
                name: np.asarray(x)[:count] for name, x in moments_of(load(self.decoys)).items()
            }
            if len(part["weights"]) < count:
                raise ValueError(f"{self.decoys} lacks decoys. Delete it to train them again.")
            columns = report.converged, np.array(report.tv_bound, float), report.steps
            yield 0, part | dict(zip(_CERTIFICATE, map(np.asarray, columns), strict=True))

    def trained(self) -> np.ndarray:
        """Which of the wanted decoys are stored."""
        covered = np.zeros(self.count, bool)
        for start, part in self._parts():
            covered[start : start + len(part["steps"])] = True
        return covered

    def finish(self) -> runs.Certificates:
        """Join the checkpoints into the results, unless that is done."""
        if self.finished_count() < self.count:
            joined: Arrays = {}
            covered = np.zeros(self.count, bool)
            for start, part in self._parts():
                span = slice(start, start + len(part["steps"]))
                covered[span] = True
                for name, values in part.items():
                    if name not in joined:
                        joined[name] = np.zeros((self.count, *values.shape[1:]), values.dtype)
                    joined[name][span] = values
            if not covered.all():
                raise ValueError(
                    f"Decoy {covered.argmin()} has lost its checkpoint. Run this again."
                )
            save(self.decoys, mixture_of(joined))
            _write_json(self.certificates, {name: joined[name].tolist() for name in _CERTIFICATE})
        self.discard("fit", "target", "state", "decoys")
        return runs.read_certificates(self.path)
