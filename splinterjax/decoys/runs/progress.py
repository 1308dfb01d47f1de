"""What a long job tells its caller as it goes."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """What a `progress` callback is given, after each checkpoint.

    Attributes:
        stage: What is being counted, in words, such as "Training decoys".
        done: How many are done, including those of an earlier, interrupted call.
        total: How many there are in this stage. A fit may finish early.
    """

    stage: str
    done: int
    total: int


Report = Callable[[Progress], object]
