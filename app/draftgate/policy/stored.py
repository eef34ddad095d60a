"""Checks on stored state, which may have been damaged or edited."""

import math
from typing import Any

LARGEST = 1e15


def rows(data: Any, key: str, width: int, limit: int = 20_000) -> list[list[float]]:
    """`data[key]` as rows of `width` finite numbers. Raises ValueError for anything else."""
    found = data.get(key) if isinstance(data, dict) else None
    if not isinstance(found, list) or len(found) > limit:
        raise ValueError(f"{key!r} is missing or is not a list of at most {limit} rows")
    for row in found:
        if not isinstance(row, list) or len(row) != width or not all(map(_is_number, row)):
            raise ValueError(f"{key!r} holds a row that is not {width} finite numbers")
    return found


def mapping(data: Any, key: str, limit: int = 1000) -> dict[str, Any]:
    """`data[key]` as a mapping. Raises ValueError for anything else."""
    found = data.get(key) if isinstance(data, dict) else None
    if not isinstance(found, dict) or len(found) > limit:
        raise ValueError(f"{key!r} is missing or is not a mapping of at most {limit} entries")
    return found


def require(holds: bool, key: str) -> None:
    if not holds:
        raise ValueError(f"{key!r} holds a value out of range")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < LARGEST and math.isfinite(value)
