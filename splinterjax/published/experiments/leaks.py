"""Figure 2, and what a server recovers from the paper's splinters and from the defaults."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from skimage import color, data, transform
from sklearn.datasets import load_digits

from splinterjax.audit import leaks
from splinterjax.published import matrix as as_published
from splinterjax.published.experiments.decoys import Findings
from splinterjax.published.vectors import GaussianSplinters
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.matrix import splint_matrix
from splinterjax.schemes.splint import splint
from splinterjax.schemes.statistical.scheme import Statistical
from splinterjax.servers.database import Database


def _picture(size: int) -> np.ndarray:
    """Eileen Collins, in a public-domain photograph by NASA, with values from 0 to 1."""
    return transform.resize(color.rgb2gray(data.astronaut())[20:220, 120:320], (size, size))


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(abs(np.vdot(a, b)) / np.linalg.norm(a) / np.linalg.norm(b))


def _split(key: Array, query: np.ndarray, scheme: Any) -> tuple[np.ndarray, Any]:
    info = Database.from_records(np.ones((1, query.size)), public=True).info
    splinters, secret = splint(key, query.reshape(-1), info, scheme)
    return leaks.seen_vectors(splinters), secret


def portrait(key: Array) -> Findings:
    """Figure 2: a portrait rebuilt from coefficients, and recovered without any."""
    image = _picture(128)
    vectors, secret = _split(key, image, GaussianSplinters(8, 1000.0, decoys=24))
    alphas = np.asarray(secret.coefficients[0], np.float64)
    panels = {"Portrait": image, "One splinter of 32": vectors[0]}
    panels |= {f"Coefficients to {n} decimals": alphas.round(n) @ vectors for n in (2, 3, 4, 5)}
    panels["No coefficients:\nleast singular vector"] = leaks.least_singular_vector(vectors)
    smoothest = leaks.smoothest_in_span(vectors, image.shape)
    panels["No coefficients:\nsmoothest in the span"] = smoothest
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    grid = figure.subplots(2, 4).T.flat
    for axes, (title, pixels) in zip(grid, panels.items(), strict=True):
        axes.imshow(pixels.reshape(image.shape) * np.sign(pixels.sum()), cmap="grey")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    table = [
        {"Panel": t.replace("\n", " "), "Cosine": _cosine(x, image)} for t, x in panels.items()
    ]
    return table, figure


def _image_rows(key: Array, rng: np.random.Generator) -> Iterator[tuple]:
    image = _picture(64)
    chance = np.mean([_cosine(noise, image) for noise in rng.standard_normal((100, image.size))])
    defaults = [_split(k, image, Lattice())[0] for k in jax.random.split(key, 100)]
    methods: dict[str, Any] = {
        "Least singular vector": leaks.least_singular_vector,
        "Smoothest in the span": lambda view: leaks.smoothest_in_span(view, image.shape),
    }
    for name, method in methods.items():
        default = np.mean([_cosine(method(view), image) for view in defaults])
        for deviation in (1.0, 10.0, 1000.0):
            sizes = itertools.product((2, 16), (0, 240))
            schemes = [GaussianSplinters(d, deviation, decoys) for d, decoys in sizes]
            worst = min(_cosine(method(_split(key, image, scheme)[0]), image) for scheme in schemes)
            yield f"{name}, masks of deviation {deviation:g}, cosine", worst, default, chance
    vectors, _ = _split(key, image, GaussianSplinters(2048))
    mixed = rng.standard_normal((2048, 2048)) @ vectors
    found = _cosine(leaks.smoothest_in_span(mixed, image.shape), image)
    yield "The same, from a random basis of 2,048 splinters", found, None, chance


def _digit_rows(key: Array, rng: np.random.Generator) -> Iterator[tuple]:
    digits = load_digits().data
    info = Database.from_records(digits[:1], public=True).info
    picks = rng.choice(len(digits), 100, replace=False)

    def share_right(scheme: Any) -> float:
        sent = [splint(jax.random.fold_in(key, i), digits[i], info, scheme)[0] for i in picks]
        found = [leaks.record_in_span(leaks.seen_vectors(each), digits) for each in sent]
        return float(np.mean(found == picks))

    paper = share_right(GaussianSplinters(63))
    default = max(share_right(Lattice()), share_right(Statistical()))
    yield "Which of 1,797 digits, from 63 splinters, share right", paper, default, 1 / len(digits)


def _matrix_rows(key: Array, rng: np.random.Generator) -> Iterator[tuple]:
    matrix, other = rng.standard_normal((2, 512, 512))
    printed, dense, default = (
        np.asarray(splinters.large, np.float64)
        for splinters, _ in (
            as_published.splint_matrix(key, matrix, 16),
            as_published.splint_matrix(key, matrix, 16, dense=True, deviation=10),
            splint_matrix(key, matrix),
        )
    )

    def share_read(large: np.ndarray) -> float:
        ratios = leaks.read_entries(large, 16) / matrix
        return float(np.isclose(ratios, np.median(ratios[ratios != 0]), rtol=1e-4, atol=0).mean())

    def without_top(large: np.ndarray) -> float:
        return _cosine(leaks.drop_top_singular_values(large, 16), matrix)

    yield "Entries of M read from Z₁, share", *map(share_read, (printed, default, other))
    yield "Dense U, V: top 16 dropped, cosine", *map(without_top, (dense, default, other))
    # Turned, since the default scheme would scale graded columns back to one size.
    graded = matrix * np.geomspace(1, 0.01, len(matrix)) @ np.linalg.qr(other)[0]
    sent = [call(key, graded)[0].large for call in (as_published.splint_matrix, splint_matrix)]
    errors = [np.linalg.norm(leaks.spectrum(z) - leaks.spectrum(graded)) for z in (*sent, other)]
    yield "Ratios of M's singular values, error", *errors


def recovered(key: Array) -> Findings:
    """Each method against the paper's scheme, the default one, and unrelated noise."""
    rng, names = np.random.default_rng(0), ("Method", "Paper", "Default", "Chance")
    rows = itertools.chain(*(part(key, rng) for part in (_image_rows, _digit_rows, _matrix_rows)))
    return [dict(zip(names, row, strict=True)) for row in rows], None
