"""The paper's three UCI data sets, from a folder or downloaded into it, and always checksummed."""

import hashlib
import io
import urllib.request
import zipfile
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from splinterjax.cli.tables import read_table

UCI = "https://archive.ics.uci.edu/static/public"


class Source(NamedTuple):
    archive: str
    files: dict[str, str]  # each file's name, with underscores for spaces, and its SHA-256


SOURCES = {
    "EEG": Source(
        "264/eeg+eye+state.zip",
        {"EEG_Eye_State.arff": "693c689be416df0b487b45b5b58a44896fbcd0be72b4ef161d5cc34e2c66c928"},
    ),
    "Avila": Source(
        "459/avila.zip",
        {
            "avila-tr.txt": "493332af20f750a6b0f7b0c581dd2236bb68a8ace52b412aea1c9c82b2076357",
            "avila-ts.txt": "0ec227d595dd8d8dc6804a7139c8b6d6e00e21aaea0d9052085057aa98c3e589",
        },
    ),
    "Skin": Source(
        "229/skin+segmentation.zip",
        {"Skin_NonSkin.txt": "e30c0a845385dcc95a45c45ed263465674a49638e98ef740afd520769c7714a4"},
    ),
}


def checked(content, digest, origin):
    if (found := hashlib.sha256(content).hexdigest()) != digest:
        raise ValueError(f"{origin} has SHA-256 {found}, not {digest}.")
    return content


def download(source, folder, mirror):
    """Save the wanted members of the archive, under our own names, once all are checked."""
    url = f"{mirror}/{source.archive}"
    with urllib.request.urlopen(url, timeout=60) as response:
        archive = zipfile.ZipFile(io.BytesIO(response.read()))
    members = {PurePosixPath(name).name.replace(" ", "_"): name for name in archive.namelist()}
    if missing := source.files.keys() - members.keys():
        raise ValueError(f"{url} lacks {', '.join(sorted(missing))}.")
    contents = {
        name: checked(archive.read(members[name]), digest, f"{name} in {url}")
        for name, digest in source.files.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        if not (folder / name).exists():
            (folder / name).write_bytes(content)


def load(source, folder, mirror=UCI):
    """The rows and their labels."""
    if not all((folder / name).exists() for name in source.files):
        download(source, folder, mirror)
    for name, digest in source.files.items():
        checked((folder / name).read_bytes(), digest, folder / name)
    tables = [read_table(folder / name, "-1") for name in source.files]
    return np.concatenate([t.values for t in tables]), np.concatenate([t.labels for t in tables])
