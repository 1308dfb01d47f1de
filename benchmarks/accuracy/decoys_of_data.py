"""Real tables for the decoy benchmarks, each as a function that reads it."""

import jax
import numpy as np
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

import splinterjax as sj
from splinterjax.tables.files import read_numbers


def _uci(file):
    return lambda folder: read_numbers(folder / file, label="-1").values


def _eeg_windows(folder):
    """Each row is 28 samples in a row of all 14 sensors, without the four gross outliers."""
    rows = np.asarray(_uci("EEG_Eye_State.arff")(folder))
    rows = rows[(np.abs(rows - 4400) < 600).all(axis=1)]
    return np.lib.stride_tricks.sliding_window_view(rows, 28, axis=0)[::2].reshape(-1, 392)


def _photo_patches(_):
    """Each row is 16 × 16 colour pixels of scikit-learn's photograph of a temple."""
    photo = datasets.load_sample_image("china.jpg")
    return extract_patches_2d(photo, (16, 16), max_patches=8000, random_state=0).reshape(-1, 768)


BUNDLED = {
    "digits": lambda _: datasets.load_digits().data,
    "breast_cancer": lambda _: datasets.load_breast_cancer().data,
    "patches": _photo_patches,
}
FROM_FOLDER = {
    "EEG": _uci("EEG_Eye_State.arff"),
    "Avila": _uci("avila-tr.txt"),
    "Skin": _uci("Skin_NonSkin.txt"),
    "Banking77": lambda folder: np.load(folder / "banking77_corpus.npy"),
    "EEG_windows": _eeg_windows,
}
TABLES = FROM_FOLDER | BUNDLED


def target_of(rows, components=8, **options):
    """A float32 fit. A wide table gets few steps of EM, which are slow and change little."""
    options["max_steps"] = 100 if rows.shape[1] < 100 else 3
    return sj.fit_mixture(jax.random.key(0), np.float32(rows), components, **options).mixture
