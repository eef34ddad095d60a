"""A llama-server argument list that can be asked about flags under any of their spellings."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from draftgate.engine.args import flags

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\udc80-\udcff]")
# ik_llama.cpp's names for types of drafter, and mainline's.
MAINLINE_NAMES = {"draft": "draft-simple"} | {k: f"draft-{k}" for k in ("mtp", "dflash", "dspark")}
# With one of these, the path is where the download goes.
_DOWNLOADED_BY = {
    "--model": ("--model-url", "--hf-repo", "--docker-repo"),
    "--model-draft": ("--hf-repo-draft",),
    "--mmproj": ("--mmproj-url",),
}


@dataclass(frozen=True, slots=True)
class Option:
    """A flag as it was written, with its values. Words before any flag have the flag ""."""

    flag: str
    values: tuple[str, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return flags.canonical(self.flag)

    @property
    def tokens(self) -> tuple[str, ...]:
        return (self.flag, *self.values) if self.flag else self.values

    @property
    def shown(self) -> tuple[str, ...]:
        """The tokens with secrets hidden."""
        return (self.flag, "***") if self.name in flags.SECRET else self.tokens

    def __str__(self) -> str:
        return shell_join(self.shown)


def shell_join(words: Iterable[str]) -> str:
    """As `shlex.join`, but control characters and bytes that are not UTF-8 are written as escapes.

    A file's name can hold them, and they would steer a terminal or break JSON.
    """

    def escaped(word: str) -> str:
        data = os.fsencode(word).decode("latin-1")
        return "$'" + re.sub(r"[^ -~]|['\\]", lambda c: f"\\x{ord(c[0]):02x}", data) + "'"

    return " ".join(escaped(w) if _UNPRINTABLE.search(w) else shlex.quote(w) for w in words)


class LlamaArgs:
    """Immutable. `--flag=value`, which llama-server rejects, is read as two arguments."""

    __slots__ = ("options",)

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        self.options = tuple(_parse(tokens))

    @classmethod
    def of(cls, options: Iterable[Option]) -> "LlamaArgs":
        args = cls()
        args.options = tuple(options)
        return args

    @property
    def tokens(self) -> tuple[str, ...]:
        return tuple(token for option in self.options for token in option.tokens)

    def __add__(self, other: "LlamaArgs") -> "LlamaArgs":
        return LlamaArgs.of(self.options + other.options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LlamaArgs) and self.options == other.options

    def __hash__(self) -> int:
        return hash(self.options)

    def __bool__(self) -> bool:
        return bool(self.options)

    def __str__(self) -> str:
        """Quoted for a POSIX shell, with secrets hidden: safe to log."""
        return " ".join(map(str, self.options))

    def __repr__(self) -> str:
        return f"LlamaArgs({str(self)!r})"

    def where(self, keep: Callable[[Option], bool]) -> "LlamaArgs":
        return LlamaArgs.of(filter(keep, self.options))

    def only(self, *wanted: str) -> "LlamaArgs":
        names = set(map(flags.canonical, wanted))
        return self.where(lambda option: option.name in names)

    def without(self, *unwanted: str) -> "LlamaArgs":
        names = set(map(flags.canonical, unwanted))
        return self.where(lambda option: option.name not in names)

    def has(self, *any_of: str) -> bool:
        return bool(self.only(*any_of))

    def values(self, flag: str) -> list[str]:
        """The value of each use of the flag."""
        return [option.values[0] for option in self.only(flag).options if option.values]

    def value(self, flag: str) -> str | None:
        """The last value, which is the one that llama-server keeps."""
        return next(reversed(self.values(flag)), None)

    def integer(self, flag: str) -> int | None:
        """None where the flag is absent or not a number, as in `-ngl all`."""
        try:
            return int(self.value(flag) or "")
        except ValueError:
            return None

    def switch(self, flag: str, default: bool | None = None) -> bool | None:
        """True where the flag comes last, and False where its `--no-` twin does."""
        uses = self.only(flag, flags.negation(flag)).options
        return uses[-1].name == flags.canonical(flag) if uses else default

    def with_default(self, flag: str, *value: str) -> "LlamaArgs":
        """Add the flag unless it, or its `--no-` twin, is there."""
        if self.switch(flag) is not None:
            return self
        return self + LlamaArgs.of([Option(flag, value)])

    def speculative(self) -> "LlamaArgs":
        return self.where(lambda option: flags.is_speculative(option.flag))

    def non_speculative(self) -> "LlamaArgs":
        return self.where(lambda option: not flags.is_speculative(option.flag))

    def spec_types(self) -> list[str]:
        """The kinds of speculation named. Repeats add up, so a later `none` cancels nothing."""
        # After a colon come a stage's settings, which have commas of their own.
        lists = (value.partition(":")[0] for value in self.values("--spec-type"))
        named = (kind.strip() for listed in lists for kind in listed.split(","))
        return [kind for kind in dict.fromkeys(named) if kind not in ("", "none")]

    def draft_kinds(self) -> list[str]:
        """`spec_types`, under mainline's names."""
        return [MAINLINE_NAMES.get(kind, kind) for kind in self.spec_types()]

    def drafts(self) -> bool:
        return bool(self.spec_types()) or self.has(*flags.DRAFTER_SOURCES, "--spec-default")

    def always_drafts(self) -> bool:
        """A drafter with weights drafts on any text, while n-grams need text that repeats."""
        named = any(kind.startswith("draft-") for kind in self.draft_kinds())
        return named or self.has(*flags.DRAFTER_SOURCES)

    def generates(self) -> bool:
        return not self.has("--embeddings", "--reranking")

    def context_per_request(self, context: int) -> int:
        """The slots split a context evenly, unless they share one KV cache."""
        slots = 1 if self.switch("--kv-unified") else self.integer("--parallel") or 1
        return context // max(slots, 1)

    def names_a_model(self) -> bool:
        return self.has(*flags.MODEL_SOURCES) or bool(self.presets())

    def presets(self) -> list[str]:
        """Flags that stand for a model and its settings."""
        return [o.name for o in self.non_speculative().options if o.name.endswith("-default")]

    def files(self) -> list[str]:
        """The weights to be read from disk, as written: model, drafter, projector, adapters."""
        return [path for _, path in self.inputs(*flags.WEIGHTS, *flags.ADAPTERS)]

    def inputs(self, *of_flags: str) -> Iterator[tuple[str, str]]:
        """Each file that must exist already, after the flag that names it."""
        for flag in of_flags:
            if self.has(*_DOWNLOADED_BY.get(flag, ())):
                continue
            if flag not in flags.ADAPTERS:
                if (path := self.value(flag)) is not None:
                    yield flag, path
                continue
            for option in self.only(flag).options:
                scaled = flag.endswith("-scaled") and len(option.values) == 1
                for item in option.values[0].split(",") if option.values else ():
                    yield flag, item.rpartition(":")[0] or item if scaled else item

    def as_dict(self, named: Callable[[str], str] = flags.canonical) -> dict[str, tuple[str, ...]]:
        """What llama-server would act on: equal for lists that differ in order or spelling."""
        settings: dict[str, list[str]] = {}
        for option in self.options:
            settings.pop(flags.negation(option.flag), None)
            if option.name in flags.REPEATABLE:
                settings.setdefault(named(option.flag), []).extend(option.values)
            else:
                settings[named(option.flag)] = list(option.values)
        return {name: tuple(values) for name, values in settings.items()}


def _parse(tokens: Iterable[str]) -> Iterator[Option]:
    flag = ""
    values: list[str] = []
    for token in tokens:
        start, equals, rest = token.partition("=")
        awaited = not values and flags.canonical(flag) in flags.TAKES_ANY_TEXT
        if awaited or not flags.looks_like_flag(start):
            values.append(token)
            continue
        if flag or values:
            yield Option(flag, tuple(values))
        flag, values = start, [rest] if equals else []
    if flag or values:
        yield Option(flag, tuple(values))
