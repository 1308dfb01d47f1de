"""What the rows of a table hold: numbered entries, which are sealed items or a set's buckets.

An item is encrypted under the oblivious PRF of its index, following Freedman, Ishai, Pinkas and
Reingold (2005). A bucket holds sorted fingerprints, which are parts of the PRF's outputs.
"""

import msgspec
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from splinterjax.core.numerics import round_up
from splinterjax.schemes.messages import ContentError

MOST_BYTES = 2**31
# A row starts with the length of its contents.
LENGTH_BYTES = 4
# A stranger matches one of a bucket's fingerprints with chance at most 1024 / 2^40 = 9.3e-10.
FINGERPRINT_BYTES = 5
MEAN_BUCKET = 1024

_END = b"\x80"
_SHORTEST = 16
_OUTPUT = np.dtype([("bucket", "<u8"), ("fingerprint", f"S{FINGERPRINT_BYTES}"), ("rest", "V51")])
_row_decoder = msgspec.msgpack.Decoder(dict[int, bytes])


def pack_row(entries: dict[int, bytes]) -> bytes:
    """A row of entries, each under its position. A position with no entry takes no room."""
    contents = msgspec.msgpack.encode(entries)
    return len(contents).to_bytes(LENGTH_BYTES, "little") + contents


def unpack_row(row: bytes) -> dict[int, bytes]:
    """The inverse of `pack_row`, which ignores the padding after it."""
    length = int.from_bytes(row[:LENGTH_BYTES], "little")
    try:
        return _row_decoder.decode(row[LENGTH_BYTES : LENGTH_BYTES + length])
    except msgspec.DecodeError:
        raise ContentError("The reply holds no row of a table: it is damaged, or wrong.") from None


def name_of(index: int) -> bytes:
    """The PRF's input for an item. That of −1 is no item's."""
    return (index % 2**64).to_bytes(8, "little")


def padded_length(length: int) -> int:
    """What a row shows of an item's length: a multiple of 8, and one of 8 sizes in a doubling."""
    step = max(1 << length.bit_length() >> 4, 8)
    return max(round_up(length + len(_END), step), _SHORTEST)


def seal(item: bytes, key: bytes | None = None) -> bytes:
    """The entry for an item, under the PRF's output. A public table has no key."""
    if key is None:
        return item + _END
    # SIV stays safe where two copies of a table each add another item at the same index.
    return AESSIV(key).encrypt((item + _END).ljust(padded_length(len(item)), b"\0"), None)


def unseal(entry: bytes | None, key: bytes | None = None) -> bytes | None:
    """The item in an entry, or None if there is no entry."""
    if entry is None:
        return None
    try:
        padded = entry if key is None else AESSIV(key).decrypt(entry, None)
    except (InvalidTag, ValueError):
        raise ContentError("An item fails its check: the reply is damaged, or wrong.") from None
    return padded.rstrip(b"\0").removesuffix(_END)


def locate(outputs: list[bytes], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The bucket and the fingerprint of each of the PRF's outputs."""
    fields = np.frombuffer(b"".join(outputs), _OUTPUT)
    return (fields["bucket"] % buckets).astype(np.int64), fields["fingerprint"]


def is_in_bucket(fingerprint: np.ndarray, bucket: bytes | None) -> bool:
    """Whether a bucket holds a fingerprint, which is given as an array of one."""
    if bucket is None or len(bucket) % FINGERPRINT_BYTES:
        raise ContentError("The reply lacks a bucket of the set: it is damaged, or wrong.")
    stored = np.frombuffer(bucket, fingerprint.dtype)
    after = stored.searchsorted(fingerprint)[0]
    return stored[after : after + 1].tobytes() == fingerprint.tobytes()
