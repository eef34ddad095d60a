"""llama-server's command line, as strict as the real one."""

import sys
from collections import namedtuple
from pathlib import Path

from .settings import FAKE_FLAGS, Settings

Flag = namedtuple("Flag", "spellings values variable removed listed", defaults=[False, True])
_NGRAM_TYPES = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"]
SPEC_TYPES = {
    "old": ["none", *_NGRAM_TYPES],
    "new": ["none", "draft-simple", "draft-eagle3", "draft-mtp", *_NGRAM_TYPES],
    "ik": ["none", "draft", "dflash", "dspark", "mtp", *_NGRAM_TYPES, "suffix"],
}
SPEC_TYPES["current"] = [*SPEC_TYPES["new"], "draft-dflash", "draft-dspark"]
_VERBOSITY = ["generic output", "error", "warning", "info", "debug"]


def _flags_of(era):
    flags = []
    for line in Path(__file__).with_name("flags.txt").read_text().splitlines()[2:]:
        when, spellings, values, *variable = line.split()
        eras = when.replace("mainline", "old,new,current").replace("removed", "new,current")
        if era in eras.removesuffix("-unlisted").split(","):
            variable = "" if era == "ik" else "".join(variable)
            listed = not when.endswith("-unlisted")
            flags.append(
                Flag(spellings.split(","), int(values), variable, when == "removed", listed)
            )
    return flags + [Flag([name], values, "") for name, values in FAKE_FLAGS.items()]


class Options:
    def __init__(self, argv, env):
        self.era = argv[argv.index("--fake-era") + 1] if "--fake-era" in argv else "new"
        self._flags = _flags_of(self.era)
        if "--fake-drafts-unasked" in argv:
            self._flags.append(Flag(["--no-spec-type"], 1, ""))
        self._by_name = {name: flag for flag in self._flags for name in flag.spellings}
        self._given = []  # (flag, spelling, value)
        for flag in self._flags:
            if flag.variable and flag.variable in env:
                self._add(flag, flag.spellings[0], env[flag.variable])
        words = iter(argv)
        for word in words:
            flag = self._by_name.get(word.replace("_", "-") if word.startswith("--") else word)
            if flag is None:
                sys.exit(f"error: {'unknown' if self.era == 'ik' else 'invalid'} argument: {word}")
            values = [next(words, None) for _ in range(flag.values)]
            if None in values:
                _refuse(word, "expected value for argument")
            self._add(flag, word, values[0] if values else True)
        fake = {name[7:]: value for _, name, value in self._given if name in FAKE_FLAGS}
        self.settings = Settings().changed(fake)
        named = self.all("--spec-type")
        self.spec_types = [kind for value in named for kind in value.split(",")]
        self.stage_keys = {}
        if self.era == "ik":
            self.spec_types = [value.partition(":")[0] for value in named]
            keys = ",".join(value.partition(":")[2] for value in named).split(",")
            self.stage_keys = dict(key.split("=") for key in keys if key)
        if set(self.spec_types) - set(SPEC_TYPES[self.era]):
            _refuse("--spec-type", "unknown speculative type")
        if self.settings.drafts_unasked and not self.get("--no-spec-type"):
            self.spec_types.append("ngram-mod")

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
        return self._ik_help() if self.era == "ik" else self._mainline_help()

    def _text_of(self, flag):
        defaults = {"--port": self.settings.usual_port, "-b": 2048}
        defaults["--spec-type"] = "ngram-mod" if self.settings.drafts_unasked else "none"
        defaults["--spec-draft-n-max"] = defaults["--draft"] = 8
        defaults["--spec-draft-p-min"] = defaults["--draft-p-min"] = 0.0
        default = defaults.get(flag.spellings[0])
        return "as in llama-server" + ("" if default is None else f" (default: {default})")

    def _ik_help(self):
        entries = []
        for flag in (flag for flag in self._flags if flag.listed):
            between = " N, " if flag.spellings[0] == "-ctx-ckpt" else ", "
            usage, text = between.join(flag.spellings) + " N" * flag.values, self._text_of(flag)
            if "--spec-type" in flag.spellings:
                usage = "--spec-type SPEC[:k=v,...]"
                text = f"a stage\n{' ' * 34}types: {', '.join(SPEC_TYPES['ik'])}"
            entries.append(f"{' ' * (9 if usage.startswith('--') else 2)}{usage}   {text}")
        return "usage: llama-server [options]\n\n" + "\n".join(entries)

    def _mainline_help(self):
        indent = "\n" + " " * 40
        entries = []
        for flag in self._flags:
            usage, text = ", ".join(flag.spellings) + " N" * flag.values, self._text_of(flag)
            if flag.removed:
                text = "the argument has been removed."
            elif "--spec-type" in flag.spellings:
                types = SPEC_TYPES[self.era]
                listed = ",".join(types) if self.era != "old" else f"[{'|'.join(types)}]"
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
