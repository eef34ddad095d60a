"""A request's text, freed of its wire format."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple


class Message(NamedTuple):
    role: str
    text: str


@dataclass(slots=True)
class Prompt:
    head: str = ""  # the tools and the system prompt
    messages: list[Message] = field(default_factory=list)
    images: int = 0
    tools: bool = False

    @property
    def turn(self) -> int:
        """Finished assistant turns. A trailing one is being continued, so it does not count."""
        roles = [message.role for message in self.messages]
        return sum(
            role == "assistant" and following != "assistant" for role, following in pairwise(roles)
        )
