"""llama-server's command line, as strict as the real one."""

import os
import sys
from collections import namedtuple
from pathlib import Path

from .settings import FAKE_FLAGS, Settings

Flag = namedtuple("Flag", "spellings values variable removed")
_NGRAM_TYPES = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"]
SPEC_TYPES = {
    "old": ["none", *_NGRAM_TYPES],
    "new": ["none", "draft-simple", "draft-eagle3", "draft-mtp", *_NGRAM_TYPES],
}
_VERBOSITY = ["generic output", "error", "warning", "info", "debug"]


def _flags_of(era):
    flags = []
    for line in Path(__file__).with_name("flags.txt").read_text().splitlines()[1:]:
        when, spellings, values, *variable = line.split()
        if when in ("both", era) or (when, era) == ("removed", "new"):
            flags.append(
                Flag(spellings.split(","), int(values), "".join(variable), when == "removed")
            )
    return flags + [Flag([name], values, "", False) for name, values in FAKE_FLAGS.items()]


class Options:
    def __init__(self, argv):
        self.era = argv[argv.index("--fake-era") + 1] if "--fake-era" in argv else "new"
        self._flags = _flags_of(self.era)
        self._by_name = {name: flag for flag in self._flags for name in flag.spellings}
        self._given = []  # (flag, spelling, value)
        for flag in self._flags:
            if flag.variable and flag.variable in os.environ:
                self._add(flag, flag.spellings[0], os.environ[flag.variable])
        words = iter(argv)
        for word in words:
            flag = self._by_name.get(word.replace("_", "-") if word.startswith("--") else word)
            if flag is None:
                sys.exit(f"error: invalid argument: {word}")
            values = [next(words, None) for _ in range(flag.values)]
            if None in values:
                _refuse(word, "expected value for argument")
            self._add(flag, word, values[0] if values else True)
        fake = {name[7:]: value for _, name, value in self._given if name in FAKE_FLAGS}
        self.settings = Settings().changed(fake)
        self.spec_types = [kind for value in self.all("--spec-type") for kind in value.split(",")]
        if set(self.spec_types) - set(SPEC_TYPES[self.era]):
            _refuse("--spec-type", "unknown speculative type")

    def _add(self, flag, spelling, value):
        if flag.removed:
            _refuse(spelling, "the argument has been removed.")
        self._given.append((flag, spelling, value))

    def all(self, name):
        return [value for flag, _, value in self._given if name in flag.spellings]

    def get(self, name, default=None):
        return (self.all(name) or [default])[-1]

    def number(self, name, default):
        value = self.get(name, default)
        try:
            return int(value)
        except ValueError:
            return _refuse(name, "stoi")

    def switch(self, name, default):
        """A flag that has a --no- spelling."""
        used = [spelling for flag, spelling, _ in self._given if name in flag.spellings]
        return not used[-1].lstrip("-").startswith("no") if used else default

    def help(self):
        indent = "\n" + " " * 40
        entries = []
        for flag in self._flags:
            usage, text = ", ".join(flag.spellings) + " N" * flag.values, "as in llama-server"
            if flag.removed:
                text = "the argument has been removed."
            elif "--spec-type" in flag.spellings:
                types = SPEC_TYPES[self.era]
                listed = ",".join(types) if self.era == "new" else f"[{'|'.join(types)}]"
                usage = f"--spec-type {listed}"
            elif "-lv" in flag.spellings:
                text += "".join(f"{indent} - {n}: {name}" for n, name in enumerate(_VERBOSITY))
            elif flag.spellings[0] in FAKE_FLAGS:
                text = "see settings.py"
            if flag.variable:
                text += f"{indent}(env: {flag.variable})"
            entries.append((usage.ljust(40) if len(usage) < 38 else usage + indent) + text)
        return "----- common params -----\n\n" + "\n".join(entries)


def _refuse(flag, reason):
    sys.exit(f'error while handling argument "{flag}": {reason}')
