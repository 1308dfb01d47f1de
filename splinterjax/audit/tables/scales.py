"""Putting real and synthetic columns on one scale of numbers, which the real column sets."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.tables.columns.readings import DIGITS_DATE, Reading, read
from splinterjax.tables.files.spelling import MISSING, matches, parse_numbers

_MOST_CATEGORIES = 100  # the rarer ones share a code
_MOST_LEVELS = 20
_LEAST_SHARE = 0.75  # of the filled cells, for text to count as numbers, dates or times
_READINGS = (
    Reading("number", "point"),
    Reading("number", "comma"),
    Reading("date", day_first=True),
    Reading("date", day_first=False),
    Reading("time"),
)


class Scale(NamedTuple):
    """How a column's cells become numbers. Dates and times become seconds."""

    name: str
    kind: str  # "number", "date", "time" or "category"
    categories: tuple[str, ...] = ()  # the commonest first. Any other has the code after them


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _distinct(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The distinct texts, their counts, and each cell's place among them, or -1 if missing."""
    cells = column.cast(pa.large_string()).combine_chunks()
    texts = pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells).dictionary_encode()
    places = np.asarray(texts.indices.fill_null(-1))
    counts = np.bincount(places[places >= 0], minlength=len(texts.dictionary))
    return as_unwritten(texts.dictionary.cast(pa.string())), counts, places


def as_unwritten(texts: pa.Array) -> pa.Array:
    """Texts with one form for each accent, and without the apostrophe that disarms a formula."""
    return pc.utf8_normalize(pc.utf8_ltrim(texts, "'"), "NFC")


def _best_reading(texts: pa.Array, counts: np.ndarray, kind: str | None) -> tuple[Reading, float]:
    """The reading that understands the most cells, and their share."""
    texts, counts = texts[:10_000], counts[:10_000]
    shares = {
        reading: counts @ np.isfinite(read(texts, reading)) / max(counts.sum(), 1)
        for reading in _READINGS
        if kind in (None, reading.kind)
    }
    return max(shares.items(), key=lambda pair: pair[1])


def _are_levels(texts: pa.Array, reading: Reading) -> bool:
    """Whether these are a few categories, such as 1, 2 and 3+, and not numbers with gaps."""
    if len(texts) > _MOST_LEVELS:
        return False
    unread = texts.filter(np.isnan(read(texts, reading))).to_pylist()
    return any(any(map(str.isalnum, text)) for text in unread)


def find_scale(name: str, column: pa.ChunkedArray) -> Scale | str:
    """A real column's scale, or the reason why it has none."""
    if pa.types.is_nested(column.type):
        return "lists"
    if _is_numeric(column):
        if not np.isfinite(parse_numbers(column)).any():
            return "empty"
        dates = matches(column.drop_null()[:10_000].cast(pa.string()), DIGITS_DATE)
        return Scale(name, "date" if dates.mean() >= _LEAST_SHARE else "number")
    texts, counts, _ = _distinct(column)
    if not len(texts):
        return "empty"
    reading, share = _best_reading(texts, counts, None)
    if share >= _LEAST_SHARE and not _are_levels(texts, reading):
        return Scale(name, reading.kind)
    if len(texts) > 20 and counts.max() <= max(2, counts.sum() / 1000):
        return "names or IDs"
    commonest = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    return Scale(name, "category", tuple(texts.take(commonest).to_pylist()))


def on_scale(column: pa.ChunkedArray, scale: Scale) -> np.ndarray:
    """Each cell's number or category code, with NaN for one that is missing or of another kind."""
    if scale.kind == "number" and _is_numeric(column):
        return parse_numbers(column)
    texts, counts, places = _distinct(column)
    if scale.kind == "category":
        codes = pc.index_in(texts, pa.array(scale.categories)).fill_null(len(scale.categories))
        values = np.asarray(codes, float)
    else:
        values = read(texts, _best_reading(texts, counts, scale.kind)[0])
    return np.append(values, np.nan)[places]
