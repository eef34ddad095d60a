"""Reads the services of a Compose file."""

import os
from collections.abc import Iterator

from draftgate.config.fields import expand_home
from draftgate.importing.container import Container
from draftgate.importing.entries import Entry
from draftgate.importing.env_file import UNREADABLE, read_for_compose
from draftgate.importing.invocation import Invocation, join_path
from draftgate.importing.scope import Scope, ShellError, expand
from draftgate.importing.script import Script
from draftgate.importing.source import Source

MAX_LAYERS = 16

_OVERRIDES = [f"{n}.override.{e}" for n in ("compose", "docker-compose") for e in ("yaml", "yml")]


def read_compose(top: Entry, services: Entry, source: Source) -> Iterator[Invocation]:
    folder, environ = source.cwd / source.folder, source.scope.environ
    text = source.given.read(folder / ".env")
    # Path.is_file raises in a folder that this user may not enter.
    present = [n for n in (".env", *_OVERRIDES) if os.path.isfile(folder / n)]  # noqa: PTH113
    is_hidden = text is None and ".env" in present
    dotenv = read_for_compose(folder / ".env", text or "", source.scope.apart(environ))
    beside = [n for n in _OVERRIDES if n in present and not source.name.endswith(n)]
    if top["include"]:
        source.notices.append("warning: `include` is not followed. Import those files too.")
    others = []
    for name, service in services.pairs():
        scope = source.scope.apart(dotenv | dict(environ))
        try:
            container = _Service(top, _layers(service, services), source, scope).container()
            scope.borrowed = [name for name in scope.borrowed if name in environ]
            found = Script(source, scope).contained(container, service.line)
        except ShellError as error:
            raise service.error(str(error)) from None
        for invocation in found:
            invocation.entry = name
            invocation.where = f"{source.name}:{service.line}"
            invocation.doubts += [f"{file} may change this service" for file in beside]
            invocation.doubts += [UNREADABLE.format(".env")] * is_hidden
            yield invocation
        if not found:
            is_swap = "llama-swap" in container.image
            others.append(name + " (llama-swap: import its config)" * is_swap)
    if others:
        source.notices.append(f"left out, as no llama-server command shows: {', '.join(others)}.")


def _layers(service: Entry, services: Entry) -> list[Entry]:
    """The services of this file that it extends, and then itself."""
    layers = [service]
    while base := layers[0]["extends"]:
        is_long = isinstance(base.value, dict)
        if is_long and base["file"]:
            break
        layers.insert(0, services[(base["service"] if is_long else base).text()])
        if not layers[0] or len(layers) > MAX_LAYERS:
            raise base.error(f"expected another service, at most {MAX_LAYERS} deep. Correct it")
    return layers


class _Service:
    def __init__(self, top: Entry, layers: list[Entry], source: Source, scope: Scope) -> None:
        self._top, self._layers, self._source, self._scope = top, layers, source, scope

    def container(self) -> Container:
        container = Container(
            self._text(self._last("image")),
            entrypoint=self._words(self._last("entrypoint")),
            command=self._words(self._last("command")),
            published=list(map(self._port, self._all("ports"))),
            on_host_network=self._text(self._last("network_mode")) == "host",
            workdir=self._text(self._last("working_dir")) or None,
            gpus=",".join(dict.fromkeys(self._gpus())) or None,
        )
        for item in self._all("env_file"):
            name = self._text(item["path"] if isinstance(item.value, dict) else item)
            path = self._source.cwd / expand_home(self._on_host(name))
            if (text := self._source.given.read(path)) is not None:
                container.env |= read_for_compose(path, text, self._scope)
            else:
                container.doubts.append(UNREADABLE.format(name))
        for layer in self._layers:
            container.env |= self._environment(layer["environment"])
        if self._layers[0]["extends"]:
            container.doubts.append("`extends` is not followed into another file")
        container.mounts = {target: self._on_host(path) for target, path in self._mounts() if path}
        return container

    def _last(self, key: str) -> Entry:
        entries = [layer[key] for layer in reversed(self._layers)]
        return next((entry for entry in entries if entry.value is not None), entries[0])

    def _all(self, key: str) -> list[Entry]:
        return [item for layer in self._layers for item in layer[key].items()]

    def _text(self, entry: Entry) -> str:
        return expand(entry.text(), self._scope)

    def _on_host(self, path: str) -> str:
        return join_path(self._source.folder, path)

    def _words(self, entry: Entry) -> list[str]:
        if isinstance(entry.value, list):
            return list(map(self._text, entry.items()))
        return entry.words(self._text(entry))

    def _port(self, entry: Entry) -> str:
        if not isinstance(entry.value, dict):
            return self._text(entry)
        address, *ports = (self._text(entry[key]) for key in ("host_ip", "published", "target"))
        return ":".join([address, *ports] if address else ports)

    def _environment(self, entry: Entry) -> dict[str, str]:
        """A name with no value takes that of whoever runs Compose."""
        found: dict[str, str | None]
        if isinstance(entry.value, dict):
            found = {k: None if v.value is None else self._text(v) for k, v in entry.pairs()}
        else:
            pairs = (self._text(item).partition("=") for item in entry.items())
            found = {name: value if equals else None for name, equals, value in pairs}
        return {k: expand(f"${{{k}}}", self._scope) if v is None else v for k, v in found.items()}

    def _mounts(self) -> Iterator[tuple[str, str]]:
        """Each target, with the host's path where there is one."""
        for item in self._all("volumes"):
            if isinstance(item.value, dict):
                origin, target = self._text(item["source"]), self._text(item["target"])
            else:
                origin, colon, rest = self._text(item).partition(":/")
                if len(origin) == 1 and origin.isalpha() and ":/" in rest:  # C:/models:/models
                    path, _, rest = rest.partition(":/")
                    origin += colon + path
                target = "/" + rest.partition(":")[0]
                origin = origin if colon else ""
            if origin and not origin.startswith((".", "/", "~", "$")) and ":" not in origin:
                options = self._top["volumes"][origin]["driver_opts"]
                origin = self._text(options["device"]) if "bind" in options["o"].text() else ""
            yield target, origin
        for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for item in self._all(kind):
                is_long = isinstance(item.value, dict)
                name = self._text(item["source"] if is_long else item)
                target = (is_long and self._text(item["target"])) or name
                yield join_path(folder, target), self._text(self._top[kind][name]["file"])

    def _gpus(self) -> Iterator[str]:
        reserved = self._last("deploy")["resources"]["reservations"]["devices"]
        for device in (*reserved.items(), *self._all("gpus")):
            if isinstance(device.value, dict):
                ids = map(self._text, device["device_ids"].items())
                yield from (name.rpartition("=")[2] for name in ids)
