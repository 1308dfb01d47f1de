"""Items as the entries of a table: each encrypted under the oblivious PRF of its index.

This follows Freedman, Ishai, Pinkas and Reingold (2005). An entry of zeros is a removed item.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from splinterjax.core.integers import round_up

_END = b"\x80"
_SHORTEST = 16


def name_of(index: int) -> bytes:
    """The PRF's input for an item."""
    return index.to_bytes(8, "little")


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


def unseal(entry: bytes, key: bytes | None = None) -> bytes | None:
    """The item in an entry, or None if it was removed."""
    if not any(entry):
        return None
    try:
        padded = entry if key is None else AESSIV(key).decrypt(entry, None)
    except InvalidTag:
        raise ValueError("An item fails its check: the reply is damaged, or wrong.") from None
    return padded.rstrip(b"\0").removesuffix(_END)
