"""The paper's three UCI data sets, from a folder or downloaded into it, and always checksummed."""

import hashlib
import io
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from splinterjax.core.files import atomically
from splinterjax.tables.files import read_numbers

UCI = "https://archive.ics.uci.edu/static/public"


class DataSet(NamedTuple):
    """One data set's archive on a mirror, and the files that are wanted from it."""

    archive: str
    files: dict[str, str]  # each file's name, with underscores for spaces, and its SHA-256


DATA_SETS = {
    "EEG": DataSet(
        "264/eeg+eye+state.zip",
        {"EEG_Eye_State.arff": "693c689be416df0b487b45b5b58a44896fbcd0be72b4ef161d5cc34e2c66c928"},
    ),
    "Avila": DataSet(
        "459/avila.zip",
        {
            "avila-tr.txt": "493332af20f750a6b0f7b0c581dd2236bb68a8ace52b412aea1c9c82b2076357",
            "avila-ts.txt": "0ec227d595dd8d8dc6804a7139c8b6d6e00e21aaea0d9052085057aa98c3e589",
        },
    ),
    "Skin": DataSet(
        "229/skin+segmentation.zip",
        {"Skin_NonSkin.txt": "e30c0a845385dcc95a45c45ed263465674a49638e98ef740afd520769c7714a4"},
    ),
}


def _checked(content: bytes, digest: str, origin: object) -> bytes:
    if (found := hashlib.sha256(content).hexdigest()) != digest:
        raise ValueError(f"{origin} has SHA-256 {found}, not {digest}.")
    return content


def _download(data_set: DataSet, folder: Path, mirror: str) -> None:
    """Save the wanted members of the archive, under our own names, once all are checked."""
    url = f"{mirror}/{data_set.archive}"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            archive = zipfile.ZipFile(io.BytesIO(response.read()))
    except (OSError, HTTPException, zipfile.BadZipFile) as error:
        wanted = " and ".join(data_set.files)
        raise ValueError(f"Cannot download {url}: {error}. Put {wanted} in {folder}.") from None
    members = {PurePosixPath(name).name.replace(" ", "_"): name for name in archive.namelist()}
    if missing := data_set.files.keys() - members.keys():
        raise ValueError(f"{url} lacks {', '.join(sorted(missing))}.")
    contents = {
        name: _checked(archive.read(members[name]), digest, f"{name} in {url}")
        for name, digest in data_set.files.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        if not (folder / name).exists():
            with atomically(folder / name) as partial:
                partial.write_bytes(content)


def read_data_set(
    data_set: DataSet, folder: Path, mirror: str = UCI
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and their labels."""
    if not all((folder / name).exists() for name in data_set.files):
        _download(data_set, folder, mirror)
    for name, digest in data_set.files.items():
        _checked((folder / name).read_bytes(), digest, folder / name)
    tables = [read_numbers(folder / name, label="-1") for name in data_set.files]
    labels: list[Any] = [table.labels for table in tables]
    return np.concatenate([table.values for table in tables]), np.concatenate(labels)
