"""The old way to `splinterjax.tables.files.parse_numbers`."""

from typing import Any

import pyarrow as pa

from splinterjax.tables.files import parse_numbers


def number(cell: str, decimal: Any) -> float:
    """What `cell` spells with that decimal mark, or NaN."""
    return float(parse_numbers(pa.array([cell]), decimal, booleans=True)[0])
