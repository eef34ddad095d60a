"""Read JSON that another program wrote: a value of the wrong type counts as absent."""

from typing import Any

_LARGEST = 10**12


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: object) -> str:
    return value if isinstance(value, str) else ""


def amount(value: object) -> float:
    """A number that is not negative, or else zero."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _LARGEST:
        return value
    return 0


def count(value: object) -> int:
    return int(amount(value))
