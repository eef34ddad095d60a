"""What has been found out about a binary or a model's files, and need not be again."""

from enum import StrEnum
from typing import Literal

from pydantic import RootModel, StrictBool

HandoffState = Literal["untested", "works", "unavailable"]


class Moved(StrEnum):
    """What became of a cache that a probe saved and restored."""

    WHOLE = "whole"
    READ_AGAIN = "read again"  # at least by a prompt that leaves out the end of the cache
    CHANGED = "changed"  # it is used, and gives another answer


class StoredMove(RootModel[Moved]):
    """The field `moved` of a cache layout."""


class StoredHandoff(RootModel[HandoffState]):
    """The field `handoff` of a model: what the probe and its requests have shown."""


class StoredToggle(RootModel[StrictBool]):
    """The field `toggle` of a binary: whether a request can tell it not to draft."""


class StoredStamps(RootModel[dict[str, str]]):
    """The field `drafters` of a search: a digest of each file as it was first found, by its key."""
