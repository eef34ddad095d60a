"""YAML 1.2 as plain data, with the line of every key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from draftgate.config.text import read_text, without_web_marks
from draftgate.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out

KeyPath = tuple[str | int, ...]

_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # copied with an example
_TAG = "tag:yaml.org,2002:"
_NULLS = {"", "~", "null", "Null", "NULL"}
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


def read_yaml(path: Path) -> YamlFile:
    text = _FENCE.sub("", without_web_marks(read_text(path, MAX_BYTES)))
    return parse_yaml(text, str(path))


def parse_yaml(text: str, name: str) -> YamlFile:
    """Every key is text, and so is every value but null: 007 stays 007."""
    try:
        yaml = YAML(typ="safe", pure=True)
        yaml.Composer, yaml.Constructor = _Composer, _Constructor
        composer = yaml.composer
        composer.name = name
        documents = [document for document in yaml.load_all(text) if document is not None]
        return YamlFile(name, next(iter(documents), None), composer.lines)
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


class _Composer(Composer):
    """Checks each node as it is read, so that limits apply before anything large exists."""

    name = ""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self.lines: dict[KeyPath, int] = {}
        self._path: KeyPath = ()
        self._anchored: dict[str, tuple[Any, int]] = {}  # finished nodes only, with their sizes
        self._values = 0
        self._has_content = False

    def compose_document(self) -> Any:
        start, earlier, self.lines = self.parser.peek_event(), self.lines, {}
        node = super().compose_document()
        self.lines |= earlier
        if node.tag != f"{_TAG}null":
            if self._has_content:
                raise self._error(start, "a second document starts here. Remove the `---`")
            self._has_content = True
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, outer = self.parser.peek_event(), self._path
        if isinstance(parent, MappingNode) and index is None:
            return self._key(event, parent)
        if parent is not None:
            self._path += (index if isinstance(index, int) else index.value,)
            self.lines.setdefault(self._path, event.start_mark.line + 1)
        if len(self._path) > MAX_DEPTH:
            raise self._error(event, f"this is nested over {MAX_DEPTH} deep. Flatten it")
        node = self._alias(event) if isinstance(event, events.AliasEvent) else self._value(event)
        if self._values > MAX_VALUES:
            raise self._error(event, f"the file holds over {MAX_VALUES:,} values. Shorten it")
        if _is_merge(index) and not all(isinstance(n, MappingNode) for n in _sources(node)):
            raise self._error(event, "`<<` merges mappings only. Point it at one")
        self._path = outer
        return node

    def _key(self, event: Any, mapping: Any) -> Any:
        if not isinstance(event, events.ScalarEvent):
            raise self._error(event, "a key must be plain text. Quote it")
        path, is_merge = (*self._path, event.value), event.value == "<<" and not event.style
        if path in self.lines and "<<" not in path:
            message = f"`{event.value}` is already set on line {self.lines[path]}. Keep one"
            raise self._error(event, message)
        self.lines[path] = event.start_mark.line + 1
        node = super().compose_node(mapping, None)
        node.tag = _TAG + ("merge" if is_merge else "str")
        return node

    def _alias(self, event: Any) -> Any:
        if self.parser.get_event().anchor not in self._anchored:
            raise self._error(event, "no such anchor. Quote a value that starts with *")
        node, size = self._anchored[event.anchor]
        self._values += size
        return node

    def _value(self, event: Any) -> Any:
        if event.tag is not None and not str(event.tag).startswith(_TAG):
            raise self._error(event, "tags are not supported. Quote a value that starts with !")
        before = self._values
        self._values += 1
        node = super().compose_node(None, None)
        if not isinstance(node, ScalarNode):
            node.tag = _TAG + ("map" if isinstance(node, MappingNode) else "seq")
        elif node.value in _NULLS and not (node.style or event.tag == f"{_TAG}str"):
            node.tag = f"{_TAG}null"
        else:
            node.tag = f"{_TAG}str"
        if event.anchor:
            self._anchored[event.anchor] = node, self._values - before
        return node

    def _error(self, event: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.name}:{event.start_mark.line + 1}: {message}.")


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """The library's own reverses a list of merges, and the order of profiles has a meaning."""
        merged: dict[str, Any] = {}
        for source in (s for key, value in node.value if _is_merge(key) for s in _sources(value)):
            self.flatten_mapping(source)
            merged |= {pair[0].value: pair for pair in source.value if pair[0].value not in merged}
        own = {pair[0].value: pair for pair in node.value if not _is_merge(pair[0])}
        node.value = list((merged | own).values())


def _is_merge(key: Any) -> bool:
    return isinstance(key, ScalarNode) and key.tag == f"{_TAG}merge"


def _sources(merged: Any) -> list[Any]:
    return list(merged.value) if isinstance(merged, SequenceNode) else [merged]
