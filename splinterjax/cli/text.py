"""The old way to `splinterjax.tables.files.read_lines`."""

from pathlib import Path

from splinterjax.tables.files import delimited


def read_text(path: Path) -> tuple[str, list[str]]:
    """The text, and a note of its encoding unless that is UTF-8."""
    text, encoding = delimited.read_utf8(path)
    return text.decode(), [] if encoding == "utf-8" else [f"decoded as {encoding}"]
