"""Rounding of sizes."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division, rounding up."""
    return -(-numerator // denominator)


def round_up(count: int, multiple: int) -> int:
    """The least multiple that is at least `count`."""
    return ceil_div(count, multiple) * multiple
