"""Turning a file into text, and the error for a table that cannot be read."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile

from splinterjax.core.limits import require_memory

_MEMORY_PER_BYTE = 4  # the text, as bytes and decoded, and its cells
_USUAL_ENCODINGS = ["utf-8", "windows-1252"]


class TableError(ValueError):
    """A table that cannot be read as it was asked for.

    Args:
        message: What is wrong, and where.
        *options: The reader's keyword arguments that could settle the matter, such as "header".
            They are kept as `error.options`.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Start each error's message with the file that it is about."""
    name = source if isinstance(source, str | os.PathLike) else "the table"
    try:
        yield
    except (gzip.BadGzipFile, BadZipFile, zlib.error, EOFError) as error:
        raise TableError(f"Cannot read {name}: it is not a whole packed file ({error}).") from None
    except ValueError as error:
        raise TableError(f"Cannot read {name}: {error}", *getattr(error, "options", ())) from None


def _read_bytes(path: Path) -> bytes:
    def require_room(size: int) -> None:
        require_memory(_MEMORY_PER_BYTE * size, "reading it as text", "Save it as .npy or Parquet.")

    require_room(path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    blocks: list[bytes] = []
    with gzip.open(path) as file:
        while block := file.read(2**26):
            blocks.append(block)
            require_room(sum(map(len, blocks)))
    return b"".join(blocks)


def read_utf8(path: Path, encoding: str | None = None, private: bool = False) -> tuple[bytes, str]:
    """A file's text as UTF-8, and the encoding in which it was read. A .gz file is unpacked.

    A byte-order mark settles the encoding, and then `encoding` does. With neither, the text is
    UTF-8, or Windows-1252 if it is not valid as that. One row's bytes must not decide for a
    `private` table, so there a bad byte only becomes U+FFFD.
    """
    data = _read_bytes(path)
    if not encoding and data.isascii() and b"\0" not in data:
        return data, "utf-8"
    from bs4.dammit import EncodingDetector, UnicodeDammit

    data, marked = EncodingDetector.strip_byte_order_mark(data)
    if not (marked or encoding or private):
        marked = UnicodeDammit(data, user_encodings=_USUAL_ENCODINGS).original_encoding
        marked = marked if marked in _USUAL_ENCODINGS else None
    encoding = marked or encoding or "utf-8"
    try:
        text = data.decode(encoding, "replace" if private else "strict")
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise TableError(f"line {line} is not valid {encoding}.", "encoding") from None
    if not private and "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TableError(f"line {line} holds bytes that are not text, such as NUL.", "encoding")
    # Files that were joined have a byte-order mark at each seam.
    return text.replace("\ufeff", "").encode(errors="replace"), encoding


def read_lines(path: str | os.PathLike, encoding: str | None = None) -> list[str]:
    """Each line of a text file, empty ones too, without its ending.

    Args:
        path: The file, which may be packed as .gz.
        encoding: That of text with no byte-order mark. The default is UTF-8, or else Windows-1252.

    Returns:
        The lines, in order.
    """
    with naming(path):
        text = read_utf8(Path(path), encoding)[0].decode()
    # A lone carriage return ends a line only in a file that has no line feeds.
    lines = [line.removesuffix("\r") for line in text.split("\n" if "\n" in text else "\r")]
    return lines if lines[-1] else lines[:-1]
