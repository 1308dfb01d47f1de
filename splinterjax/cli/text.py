"""Turning a file's bytes into text."""

import gzip
import zlib
from pathlib import Path

from splinterjax.cli.limits import require_memory


def read_text(path: Path) -> tuple[str, list[str]]:
    """The text, and a note of its encoding unless that is UTF-8. A .gz file is unpacked."""
    from bs4 import UnicodeDammit

    require_memory(3 * path.stat().st_size, "reading it as text", "Save it as .npy or Parquet.")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is not a whole .gz file ({error}).") from None
    if not data:
        return "", []
    # A byte-order mark comes first, and then these in order.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup, decoded.original_encoding
    if text is None or decoded.contains_replacement_characters or "\0" in text:
        raise ValueError("it holds bytes that are not text, such as NUL. Save it as UTF-8.")
    return text, [] if encoding == "utf-8" else [f"decoded as {encoding}"]
