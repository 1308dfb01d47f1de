"""The folder of a training run: its lock, its options, its checkpoints and its results."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import msgspec
import numpy as np

from splinterjax.core.files import atomically, read_tensors, remove_partials, write_tensors
from splinterjax.decoys.runs.hosts import on_first_host
from splinterjax.decoys.schema import Schema, Target, with_schema, without_schema
from splinterjax.decoys.storage import Tensors, load, save, to_tensors
from splinterjax.stats.mixture import Mixture

FORMAT = 2
MOMENTS = "weights", "means", "covariances"
UNKNOWN_STOP = -1  # before version 0.4, a folder did not keep why each decoy stopped
_CERTIFICATE = "converged", "tv_bound", "steps", "stop"
# Format 1 kept EM under "target". It is fitted again, since it may rest on single rows.
_STAGES = "fit", "target", "state", "decoys"
_CHECKPOINT = re.compile(rf"({'|'.join(_STAGES)})-(\d{{9}})\.safetensors")


class _Certificates(msgspec.Struct):
    """One entry for each decoy. A bound of None was NaN."""

    converged: list[bool]
    tv_bound: list[float | None]
    steps: list[int]
    stop: list[int] | None = None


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


def _read_json(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged, or not from this run: {error}") from None


def _write_json(path: Path, content: Any) -> None:
    with atomically(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1))


class RunFolder:
    """Every file is written atomically, so a run can stop at any moment.

    Reading needs no lock. Writing does, and a `with` block holds it.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "run.json"
        self.target_file = self.path / "target.safetensors"
        self.decoys_file = self.path / "decoys.safetensors"
        self.certificates_file = self.path / "certificates.json"
        self._checkpoints = self.path / "checkpoints"
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)

    def __enter__(self) -> "RunFolder":
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"Another run is at work in {self.path}. Wait for it, or choose another folder."
            ) from None
        try:
            self._tidy()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # A run that was refused before it stored anything gives up its claim.
        if not (self._had_manifest or self._stored()):
            self.manifest_file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it still holds files
            self._checkpoints.rmdir()
        self._lock.release()

    def _tidy(self) -> None:
        """Refuse files that are not a run's, and clear away what an interruption left."""
        self._had_manifest = bool(self.manifest())
        if not self._had_manifest and (stored := self._stored()):
            raise ValueError(f"{stored[0]} is not from this run. Choose another folder.")
        if self._has_decoys() and not self.target_file.exists():
            raise ValueError(f"{self.target_file} is missing, and the decoys beside it need it.")
        if not self.decoys_file.exists():
            self.certificates_file.unlink(missing_ok=True)
        self._checkpoints.mkdir(exist_ok=True)
        for folder in (self.path, self._checkpoints):
            remove_partials(folder)

    def _files(self, *stages: str) -> list[tuple[int, Path]]:
        names = ((_CHECKPOINT.fullmatch(f.name), f) for f in sorted(self._checkpoints.glob("*")))
        return [(int(name[2]), file) for name, file in names if name and name[1] in stages]

    def _stored(self) -> list[Path]:
        results = self.target_file, self.decoys_file, self.certificates_file
        return [*filter(Path.exists, results), *(file for _, file in self._files(*_STAGES))]

    def _has_decoys(self) -> bool:
        return self.decoys_file.exists() or bool(self._files("state", "decoys"))

    # Options

    def manifest(self) -> dict[str, Any]:
        """The run's options, and its schema under "schema". A new folder has none."""
        if not (path := self.manifest_file).exists():
            return {}
        manifest = _read_json(path, dict[str, Any])
        if not isinstance(version := manifest.get("format"), int) or "x64" not in manifest:
            raise ValueError(f"{path} is not from this run. Choose another folder.")
        if version > FORMAT:
            raise ValueError(f"{path} has format {version}; upgrade splinterjax to read it.")
        return manifest

    def _record(self, entries: dict[str, Any]) -> None:
        """None is not stored, so that a folder from before an option existed still matches."""
        header = {"format": FORMAT, "x64": jax.config.values["jax_enable_x64"]}
        merged = header | self.manifest() | entries | {"format": FORMAT}
        _write_json(self.manifest_file, {name: x for name, x in merged.items() if x is not None})

    def _require_same(self, options: dict[str, Any], mend: str) -> None:
        found = self.manifest()
        changed = [name for name, value in options.items() if found.get(name) != value]
        if found and changed:
            differences = ", ".join(
                "data" if name == "data_sha256" else f"{name} ({found.get(name)})"
                for name in changed
            )
            raise ValueError(f"{self.path} holds a run with other {differences}. {mend}")

    def claim_for_target(self, options: dict[str, Any]) -> None:
        """Note how the target is fitted, or refuse a folder whose target is fitted otherwise."""
        options = options | {"x64": jax.config.values["jax_enable_x64"]}
        self._require_same(options, "Choose another folder, or delete that one.")
        self._record(options)

    def claim_for_decoys(self, target: Mixture, count: int, options: dict[str, Any]) -> None:
        """Note the target and how its decoys are trained, or refuse a folder that has others."""
        stored = self.target()
        if stored is None and "components" in self.manifest():
            raise ValueError(f"{self.path} holds an unfinished fit. Choose another folder.")
        if stored is not None and not _are_equal(stored, target):
            raise ValueError(
                f"{self.path} holds another target. Choose another folder, or go on with "
                f"sj.load({str(self.target_file)!r})."
            )
        if self._has_decoys():
            mend = f"To train others for its target, delete {self.decoys_file} and any checkpoints."
            self._require_same(options, mend)
        if (finished := self.finished_count()) > count:
            raise ValueError(f"{self.path} holds {finished} decoys. Ask for at least that many.")
        self._record(options)
        if stored is None:
            self.save_target(target)

    # The target

    def target(self) -> Mixture | None:
        """The stored target, with its schema if it has one."""
        if not self.target_file.exists():
            return None
        mixture, manifest = load(self.target_file), self.manifest()
        if "schema" not in manifest:
            return mixture
        try:
            # Version 0.3 kept ε only among the options.
            fields = {"epsilon": manifest.get("epsilon"), **manifest["schema"]}
            return with_schema(mixture, msgspec.convert(fields, Schema))
        except (msgspec.ValidationError, TypeError) as error:
            raise ValueError(f"{self.manifest_file} is damaged: {error}") from None

    def save_target(self, target: Mixture) -> None:
        """Store the target, and drop the fits that led to it, which may hold single rows."""
        self._record({"schema": target.schema if isinstance(target, Target) else None})
        save(self.target_file, without_schema(target))
        self.discard("fit", "target")

    # Checkpoints

    def _checkpoint(self, stage: str, position: int) -> Path:
        return self._checkpoints / f"{stage}-{position:09}.safetensors"

    def _kind(self) -> str:
        """Decoys' checkpoints name their target, so that no other run's can pass for them."""
        has_target = self.target_file.exists()
        return f"checkpoint {file_digest(self.target_file)}" if has_target else "checkpoint"

    def keep(self, stage: str, position: int, arrays: dict[str, Any]) -> None:
        """Store a checkpoint."""
        write_tensors(self._checkpoint(stage, position), self._kind(), arrays)

    def kept(self, stage: str, position: int) -> Tensors | None:
        """A checkpoint, unless it is missing or damaged. Its work is then done again."""
        with contextlib.suppress(ValueError, FileNotFoundError):
            kind, arrays = read_tensors(self._checkpoint(stage, position))
            # Earlier versions did not name the target in every checkpoint.
            if kind in ("checkpoint", "decoy state", self._kind()):
                return arrays
        return None

    def discard(self, *stages: str) -> None:
        """Delete those stages' checkpoints."""
        for _, file in self._files(*stages):
            file.unlink()

    # Results

    def finished_count(self) -> int:
        """How many decoys the results hold."""
        path = self.certificates_file
        return len(_read_json(path, _Certificates).steps) if path.exists() else 0

    def results(self) -> Tensors:
        """The finished decoys' moments and certificates, with an entry for each decoy."""
        found = _read_json(self.certificates_file, _Certificates)
        # Certificates are written after the decoys, so they cover the first of those, or all.
        count, moments = len(found.steps), read_tensors(self.decoys_file)[1]
        if len(moments["weights"]) < count:
            raise ValueError(f"{self.decoys_file} lacks decoys. Delete it to train them again.")
        stops = found.stop or [UNKNOWN_STOP] * count
        columns = found.converged, np.array(found.tv_bound, float), found.steps, stops
        certificates = dict(zip(_CERTIFICATE, map(np.asarray, columns), strict=True))
        return {name: moments[name][:count] for name in MOMENTS} | certificates

    def _parts(self, count: int) -> Iterator[tuple[slice, Tensors]]:
        """Each stored run of the first `count` decoys. Every decoy has its own certificate."""
        for start, _ in self._files("decoys"):
            if start < count and (part := self.kept("decoys", start)):
                part.setdefault("stop", np.full_like(part["steps"], UNKNOWN_STOP))
                length = min(len(part["steps"]), count - start)
                yield slice(start, start + length), {name: x[:length] for name, x in part.items()}
        if finished := self.finished_count():
            yield slice(finished), self.results()

    def trained(self, count: int) -> np.ndarray:
        """Which of the first `count` decoys are stored."""
        covered = np.zeros(count, bool)
        for span, _ in self._parts(count):
            covered[span] = True
        return covered

    def finish(self, count: int) -> Tensors:
        """Join the checkpoints into the results, unless that is done, and return those."""
        if self.finished_count() < count:
            joined: Tensors = {}
            covered = np.zeros(count, bool)
            for span, part in self._parts(count):
                covered[span] = True
                for name, values in part.items():
                    if name not in joined:
                        joined[name] = np.zeros((count, *values.shape[1:]), values.dtype)
                    joined[name][span] = values
            if not covered.all():
                lost = covered.argmin()
                raise ValueError(f"Decoy {lost} has lost its checkpoint. Run this again.")
            save(self.decoys_file, mixture_of(joined))
            _write_json(self.certificates_file, {x: joined.pop(x).tolist() for x in _CERTIFICATE})
            joined.clear()
        self.discard(*_STAGES)
        return self.results()


def _are_equal(*mixtures: Mixture) -> bool:
    first, second = (to_tensors(without_schema(mixture))[1] for mixture in mixtures)
    return first.keys() == second.keys() and all(np.array_equal(first[x], second[x]) for x in first)


@contextlib.contextmanager
def locked(folder: str | os.PathLike | RunFolder) -> Iterator[RunFolder]:
    """The folder at a path, locked by the first process. A `RunFolder` is locked already."""
    if isinstance(folder, RunFolder):
        yield folder
        return
    opened = RunFolder(folder)
    with contextlib.ExitStack() as stack:

        def lock() -> None:
            stack.enter_context(opened)

        on_first_host(lock)
        yield opened
