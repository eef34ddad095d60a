"""YAML 1.2 as plain data, with the line of every key."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from draftgate.config.text import read_text, without_web_marks
from draftgate.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out

KeyPath = tuple[str | int, ...]

_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # copied with an example
_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true", "True", "TRUE", "false", "False", "FALSE"}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "escape": "Put Windows paths in single quotes, or in none.",
    "mapping values": "Check the indentation, and quote a value that holds ': '.",
}


@dataclass(frozen=True)
class YamlFile:
    name: str
    data: Any
    lines: dict[KeyPath, int]

    def line(self, path: Sequence[str | int]) -> int:
        """The line of this key or item, or else of the nearest one around it."""
        known = (tuple(path[:length]) for length in range(len(path), 0, -1))
        return next((self.lines[key] for key in known if key in self.lines), 1)

    def where(self, path: Sequence[str | int]) -> str:
        return f"{self.name}:{self.line(path)}"


def read_yaml(path: Path, *, typed: bool = True) -> YamlFile:
    text = _FENCE.sub("", without_web_marks(read_text(path, MAX_BYTES)))
    return parse_yaml(text, str(path), typed=typed)


def parse_yaml(text: str, name: str, *, typed: bool = True) -> YamlFile:
    """Keys are always text. Without `typed`, so is every value but null: 007 stays 007."""
    try:
        builder = _Builder(name, YAML(typ="safe", pure=True).parse(text), typed)
        return YamlFile(name, builder.document(), builder.lines)
    except MarkedYAMLError as error:
        # Not str(error): it quotes the line, which may hold a key.
        problem = error.problem or "this is not YAML"
        unclosed = "end of stream" in problem or "simple key" in (error.context or "")
        mark = (error.context_mark if unclosed else None) or error.problem_mark
        hint = next(
            (hint for sign, hint in _HINTS.items() if sign in problem),
            "Check the indentation, colons, quotes and brackets here and just above.",
        )
        raise ConfigError(f"{name}:{mark.line + 1}: {problem}. {hint}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: there is a control character. Remove it.") from None
    except (YAMLError, AssertionError, ValueError, OverflowError):
        raise ConfigError(f"{name} is not YAML 1.2. Check its directives and escapes.") from None


class _Builder:
    """Builds from parser events, so that limits apply before anything large exists."""

    def __init__(self, name: str, stream: Iterator[Any], typed: bool) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._name = name
        self._events = stream
        self._typed = typed
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                more = self._value(next(self._events), ())
                if data is not None and more is not None:
                    raise self._error(event, "a second document starts here. Remove the `---`")
                data = data if more is None else more
        return data

    def _error(self, event: Any, message: str) -> ConfigError:
        return ConfigError(f"{self._name}:{event.start_mark.line + 1}: {message}.")

    def _value(self, event: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise self._error(event, f"this is nested over {MAX_DEPTH} deep. Flatten it")
        before = self._values
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, "no such anchor. Quote a value that starts with *")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        self._count(event, 1)
        if event.tag is not None and not str(event.tag).startswith("tag:yaml.org,2002:"):
            raise self._error(event, "tags are not supported. Quote a value that starts with !")
        if isinstance(event, events.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = self._scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._error(event, f"the file holds over {MAX_VALUES:,} values. Shorten it")

    def _scalar(self, event: Any) -> Any:
        text: str = event.value
        if event.style or str(event.tag).endswith(":str"):
            return text
        if text in _NULLS:
            return None
        if not self._typed:
            return text
        if text in _BOOLEANS:
            return text.lower() == "true"
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else text

    def _sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            self.lines[*path, len(items)] = event.start_mark.line + 1
            items.append(self._value(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                raise self._error(event, "a key must be plain text. Quote it")
            key: str = event.value
            if key in own:
                first = self.lines[*path, key]
                raise self._error(event, f"`{key}` is already set on line {first}. Keep one")
            self.lines[*path, key] = event.start_mark.line + 1
            value = self._value(next(self._events), (*path, key))
            if key != "<<" or event.style:
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._error(event, "`<<` merges mappings only. Point it at one")
                merged |= {name: item for name, item in source.items() if name not in merged}
        return merged | own
