"""A fake llama-server, for faults and speeds that a small CPU cannot produce.

It answers "w0 w1 w2 ...", and continues from a partial answer, so lost or repeated text shows.
A word is a token. fake_llama_server/settings.py lists the --fake-* flags. A prompt can set any of
them for its own request: "[fake tokens=200 reasoning=5 tool]". tests/support/test_fake_contract.py
holds the fake to the real binaries.
"""

import json
import shlex
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.support.real import launched

ERAS = ("old", "new", "current", "ik")


def answer(count=32, word="w"):
    return " ".join(f"{word}{number}" for number in range(count))


def fake_binary(tmp_path, *args, era="new", when=None, subcommand=False) -> Path:
    """An executable named llama-server, in a new folder under `tmp_path`.

    `args` are built into it, so a gateway does not see them. `when={"-md": [...]}` adds flags to
    the launches whose command line holds that word.
    With `subcommand` it is `llama`, and needs `serve`.
    """
    folder = Path(tempfile.mkdtemp(prefix="fake-", dir=tmp_path))
    (folder / "journal").mkdir()
    flags = {
        "always": ["--fake-era", era, *map(str, args)],
        "subcommand": subcommand,
        "when": {word: list(map(str, extra)) for word, extra in (when or {}).items()},
    }
    (folder / "flags.json").write_text(json.dumps(flags))
    script = folder / "start.py"
    script.write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\n"
        f"from fake_llama_server.main import main\nmain({str(folder)!r})\n",
        encoding="utf-8",
    )
    name = "llama" if subcommand else "llama-server"
    if sys.platform == "win32":
        binary = folder / f"{name}.cmd"
        binary.write_text(f'@"{sys.executable}" -I -S "{script}" %*\n')
    else:
        binary = folder / name
        command = shlex.join([sys.executable, "-I", "-S", str(script)])
        # The real builds differ in content too, which tells them apart in a cache.
        binary.write_text(f'#!/bin/sh\n# {era}\nexec {command} "$@"\n')
        binary.chmod(0o755)
    return binary


def fake_model(tmp_path, name="model.gguf") -> Path:
    """A file for -m or -md. The fake only checks that it exists."""
    path = tmp_path / name
    path.write_bytes(b"GGUF" + (3).to_bytes(4, "little") + bytes(16))
    return path


@dataclass
class Launch:
    """One process of a fake binary, as its journal tells it. The journal survives a crash."""

    pid: int
    url: str
    argv: list
    env: dict
    cwd: str
    settings: str
    # Each has time, method, path, query, headers and body. A generation's `outcome` is None while
    # it runs, then "done", "cancelled", "error" or "dropped", with its `timings` so far.
    requests: list = field(default_factory=list)

    def change(self, **settings):
        """Change --fake-* settings while it runs: change(draft_speed=5)."""
        with httpx.Client(trust_env=False, verify=False) as client:
            client.post(f"{self.url}/fake/settings", json=settings).raise_for_status()


def launches(binary) -> list[Launch]:
    """Every server that `binary` has started, oldest first."""
    found = []
    for journal in sorted((Path(binary).parent / "journal").iterdir()):
        for line in journal.read_text().split("\n")[:-1]:
            kind, time, fields = json.loads(line)
            if kind == "launch":
                found.append(Launch(**fields))
            elif kind == "request":
                found[-1].requests.append(fields | {"time": time, "pid": found[-1].pid})
            else:
                found[-1].requests[fields["number"]] |= fields
    return found


def received(binary, path=None) -> list[dict]:
    """The requests that all its servers got, oldest first. Health checks are left out."""
    requests = [request for launch in launches(binary) for request in launch.requests]
    return sorted((r for r in requests if path in (None, r["path"])), key=lambda r: r["time"])


@contextmanager
def fake_server(*args, era="new", env=None, wait=True):
    """A running fake: a real.Server with .binary, .received(path) and .change(**settings) added."""
    with tempfile.TemporaryDirectory() as folder:
        binary = fake_binary(folder, era=era)
        with launched([binary, *args], env=env, wait=wait) as server:
            server.binary = binary
            server.received = lambda path=None: received(binary, path)
            server.change = lambda **settings: launches(binary)[0].change(**settings)
            yield server
