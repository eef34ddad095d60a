"""Reads the models of a llama-swap config."""

import re
from collections.abc import Iterator

from draftgate.config.schema import Address
from draftgate.config.server_command import program_name
from draftgate.importing.entries import Entry
from draftgate.importing.invocation import Invocation
from draftgate.importing.programs import start_of_program
from draftgate.importing.scope import Scope, ShellError
from draftgate.importing.script import Script
from draftgate.importing.shells import split_as_windows_does
from draftgate.importing.source import Source

MAX_DEPTH = 32  # of macros inside macros

_MACRO = re.compile(r"\$\{(env\.)?([\w-]+)\}")
_WINDOWS = re.compile(
    r"""\s*+["']?(?:[A-Za-z]:[\\/]|\.\.?\\|\S*\.exe\b)|.*\s"?[A-Za-z]:\\""", re.DOTALL
)
_ADDRESS = (
    f"llama-swap's address is not in its config, so this listens on {Address()}. "
    "To serve the network, change listen."
)
_EXCLUSIVE = "exclusive"
_BY_MEMORY = "models stay loaded while they fit in `memory`, and the least used gives way"
_LEFT_OUT = {
    "peers": "add each as a model whose profile has a url",
    "profiles": "add the names that clients use to a model's aliases",
    "selectors": "add the names that clients use to a model's aliases",
}


def read_llama_swap(top: Entry, models: Entry, source: Source) -> Iterator[Invocation]:
    source.notices += [f"`{key}` is left out: {why}." for key, why in _LEFT_OUT.items() if top[key]]
    keys = list(_keys(top, source))
    preloaded = {item.text() for item in top["hooks"]["on_startup"]["preload"].items()}
    groups = _groups(top, [name for name, _ in models.pairs()], source)
    takes_turns = set(groups.values()) == {_EXCLUSIVE}
    for name, model in models.pairs():
        scope = source.scope.apart(source.scope.environ)
        own = dict(top["macros"].pairs()) | dict(model["macros"].pairs())
        # Each backend gets its port from the gateway, so any will do.
        macros = _Macros(own, scope, MODEL_ID=name, PORT=str(Address().port))
        try:
            words = _words(model["cmd"], macros.fill(model["cmd"]))
            pairs = (macros.fill(item).partition("=") for item in model["env"].items())
            env = {variable: value for variable, _, value in pairs}
            found = Script(source, scope).started(words, env, model.line)
            variants = [macros.fill_text(k) for k, _ in model["filters"]["setParamsByID"].pairs()]
            names = [name, *map(macros.fill, model["aliases"].items())]
            ttl = _ttl(model["ttl"], macros)
            ttl = _ttl(top["globalTTL"], macros) if ttl is None else ttl
        except ShellError as error:
            raise model.error(str(error)) from None
        if len(found) != 1:
            program = program_name(words[start_of_program(words)]) if words else "nothing"
            cause = "it starts several servers" if found else f"it runs {program}, not llama-server"
            source.notices.append(f"warning: {name} is left out: {cause}.")
            continue
        (server,) = found
        server.listen_on(Address().host, str(Address().port))
        server.tokens += [word for key in keys for word in ("--api-key", key)]
        # An alias that a filter gives settings to would answer without them, so it is dropped.
        server.names = [n for n in dict.fromkeys(names) if n == name or n not in variants]
        server.entry = name
        server.model_keys |= {"ttl": ttl} if ttl else {}
        server.model_keys |= {"preload": False} if preloaded.isdisjoint(names) else {}
        server.model_keys |= {"group": groups[name]} if groups[name] and not takes_turns else {}
        server.top_keys = {"router": True} | ({"models_max": 1} if takes_turns else {})
        server.notices += [_ADDRESS, *_not_kept(name, model, variants)]
        yield server


def _groups(top: Entry, names: list[str], source: Source) -> dict[str, str | None]:
    """Each model's `group`. Exclusive groups unload one another, so they become one."""
    router = top["routing"]["router"]
    if top["matrix"] or router["use"].text() == "matrix":
        source.notices.append(f"`matrix` is left out: {_BY_MEMORY}.")
        return dict.fromkeys(names)
    groups: dict[str, str | None] = dict.fromkeys(names, _EXCLUSIVE)
    for name, group in (top["groups"] or router["settings"]["groups"]).pairs():
        swaps, exclusive = (group[key].text().lower() != "false" for key in ("swap", "exclusive"))
        persistent = group["persistent"].text().lower() == "true"
        kept = _EXCLUSIVE if exclusive and not persistent else name
        members = [item.text() for item in group["members"].items()]
        swaps = swaps or len(members) == 1
        groups |= dict.fromkeys(members, kept if swaps else None)
        if not swaps or kept != _EXCLUSIVE:
            source.notices.append(f"between the group {name} and the others, {_BY_MEMORY}.")
    return groups


class _Macros:
    def __init__(self, macros: dict[str, Entry], scope: Scope, **fixed: str) -> None:
        self._macros, self._scope, self._fixed = macros, scope, fixed

    def fill(self, entry: Entry) -> str:
        return self.fill_text(entry.text())

    def fill_text(self, text: str, depth: int = 0) -> str:
        if depth > MAX_DEPTH:
            raise ShellError(
                f"macros are nested over {MAX_DEPTH} deep. Check that none uses itself"
            )
        self._scope.spend(len(text))

        def value(match: re.Match[str]) -> str:
            if match[1]:
                found = self._scope.get(match[2])
            elif match[2] in self._macros:
                found = self.fill_text(self._macros[match[2]].text(), depth + 1)
            else:
                found = self._fixed.get(match[2])
            return self._scope.leave(match[0]) if found is None else found

        return _MACRO.sub(value, re.sub(r"(?m)^[ \t]*+#.*", "", text) if "\n" in text else text)


def _keys(top: Entry, source: Source) -> Iterator[str]:
    scope = source.scope.apart(source.scope.environ)
    macros = _Macros(dict(top["macros"].pairs()), scope)
    for item in top["apiKeys"].items():
        try:
            key = macros.fill(item)
        except ShellError as error:
            raise item.error(str(error)) from None
        if scope.unresolved:
            raise item.error(f"{scope.unresolved[0]} has no value here. Set it, or write the key")
        if not key.strip() or "," in key:
            raise item.error("a key is empty or holds a comma. Give it another value")
        yield key
    source.notices += [f"{name} is taken from this shell's environment." for name in scope.borrowed]


def _words(entry: Entry, command: str) -> list[str]:
    """llama-swap splits a command as the system that it runs on would."""
    if not _WINDOWS.match(command):
        return entry.words(command)
    return split_as_windows_does(re.sub(r"(?m)\\[ \t]*+$", " ", command))


def _ttl(entry: Entry, macros: _Macros) -> int | None:
    """0 is never, and None leaves it to globalTTL."""
    text = macros.fill(entry).strip()
    if not re.fullmatch(r"|-1|[0-9]{1,12}", text):
        raise entry.error("expected a number of seconds. Write one such as 600")
    return None if text in ("", "-1") else int(text)


def _not_kept(name: str, model: Entry, variants: list[str]) -> Iterator[str]:
    if kinds := [kind for kind, entry in model["filters"].pairs() if entry]:
        yield (
            f"warning: the filters of {name} are left out ({', '.join(kinds)}): draftgate passes "
            "requests on as they come. Put the defaults that you want in args."
        )
    if others := [variant for variant in variants if variant != name]:
        yield (
            f"warning: {', '.join(others)} had settings of their own from filters. To keep one, "
            "add it as a model with those settings in args."
        )
    if model["unlisted"].value == "true":
        yield f"{name} was unlisted, but draftgate lists every model."
    if model["concurrencyLimit"].value not in (None, "0"):
        yield f"concurrencyLimit of {name} is left out: requests wait for a slot, up to max_queue."
