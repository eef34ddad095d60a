"""A server in a container, as the same server run on the host."""

import posixpath
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from draftgate.config.fields import expand_home
from draftgate.config.server_command import program_name
from draftgate.engine.files.hub import CACHE_FOLDERS
from draftgate.engine.process.binary import SUBCOMMANDS
from draftgate.importing.invocation import Invocation, join_path
from draftgate.importing.programs import loads_a_gguf, starts_with_flag

LOOPBACK = "127.0.0.1"
_USUAL_PORTS = ("8080", "9931")  # of images from before and after October 2026
_LLAMA = re.compile(r"(?<!o)llama", re.IGNORECASE)
_ANOTHER_SERVER = re.compile(
    r"llama-swap|ollama|llama[-_]cpp[-_]python|vllm|sglang|whisper|kobold|local-?ai"
    r"|stable-diffusion|llama\.cpp:light",
    re.IGNORECASE,
)
_OFFICIAL = re.compile(r"llama\.cpp:(server|full)")
_LISTENS_EVERYWHERE = re.compile(r"llama\.cpp:server")  # these images set LLAMA_ARG_HOST
_OF_THE_IMAGE = re.compile(r"PATH|LD_LIBRARY_PATH|HOME|TZ|P[UG]ID|NVIDIA_\w+")
_PATH = "/usr/local/bin:/usr/bin"
_USUAL_CACHES = {"LLAMA_CACHE": "/root/.cache/llama.cpp", "HF_HOME": "/root/.cache/huggingface"}


@dataclass
class Container:
    image: str
    entrypoint: list[str] = field(default_factory=list, repr=False)  # empty: the image's own
    command: list[str] = field(default_factory=list, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    mounts: dict[str, str] = field(default_factory=dict)  # the host's path, by the container's
    published: list[str] = field(default_factory=list)  # [[ADDRESS:]PORT:]PORT
    on_host_network: bool = False
    workdir: str | None = None
    gpus: str | None = None  # those that it sees, where that is not all
    doubts: list[str] = field(default_factory=list)

    def mount(self, volume: str) -> None:
        """SOURCE:TARGET[:OPTIONS]. A named volume has no path that the host could use."""
        match = re.fullmatch(r"((?:[A-Za-z]:)?[^:]+):(/[^:]*)(:[\w,]+)?", volume)
        if match and not re.fullmatch(r"\w[\w.-]*", match[1]):
            self.mounts[match[2]] = match[1]

    def words(self) -> list[str]:
        """The command that it runs, with an image's own llama-server spelled out."""
        words = self.entrypoint + self.command
        if words[:1] and program_name(words[0]) == "tools.sh":
            words = words[1:]
        if words[:1] in (["--server"], ["-s"]):
            return ["llama-server", *words[1:]]
        if self.entrypoint or _ANOTHER_SERVER.search(self.image):
            return words if words and not starts_with_flag(words) else []
        is_llama = bool(_LLAMA.search(self.image)) and ":full" not in self.image
        if words[:1] in (["serve"], ["server"]) and is_llama:
            return ["llama-server", *words[1:]]
        if words and not starts_with_flag(words) and not (is_llama and words[0][:1] == "$"):
            return words
        has_variables = any(name.startswith("LLAMA_ARG_") for name in self.env)
        is_tool = words[:1] in (["--run"], ["-r"], ["--bench"], ["--quantize"], ["--convert"])
        is_ours = (is_llama or has_variables or loads_a_gguf(words)) and not is_tool
        return ["llama-server", *words] if is_ours else []

    def bring_to_host(self, found: Invocation) -> None:
        found.binary = self._binary_on_host(found)
        found.doubts += self.doubts
        if not (self.entrypoint or _OFFICIAL.search(self.image)) and self.words() != self.command:
            found.doubts.append("the image's own entrypoint cannot be seen, and may add arguments")
        image = f"the image {self.image}" if self.image else "the image"
        found.notices.append(
            f"{image} is not used: draftgate launches {found.binary} on the host, which needs the "
            "libraries that the image gave it. `draftgate doctor` checks that."
            if found.binary
            else f"{image} is not used: draftgate launches llama-server itself, from PATH. "
            "Set llama_server to name another binary."
        )
        found.moves.append(lambda path: self._path_for(found, path))
        found.env = self._variables(found)
        found.listen_on(*self._address(found))

    def on_host(self, path: str) -> str:
        """A path that is not mounted keeps only its name, so that no file of the host is read."""
        return self._mounted(path) or posixpath.basename(path)

    def _binary_on_host(self, found: Invocation) -> str | None:
        """The path of a binary that is mounted from the host. None for the image's own."""
        start, _, last = (found.binary or "").rpartition(" ")
        name, rest = (start, [last]) if last in SUBCOMMANDS else (found.binary or "", [])
        if "/" in name:
            places = [name]
        elif _OFFICIAL.search(self.image) and not self.entrypoint:
            places = [f"/app/{name}"]
        else:
            places = [f"{folder}/{name}" for folder in found.env.get("PATH", _PATH).split(":")]
        path = next(filter(None, map(self._mounted, places)), None)
        return " ".join([path, *rest]) if path and name else None

    def _mounted(self, written: str) -> str | None:
        path = PurePosixPath(posixpath.normpath(posixpath.join(self.workdir or "/app", written)))
        for target in sorted(self.mounts, key=len, reverse=True):
            if path.is_relative_to(target):
                return join_path(self.mounts[target], str(path.relative_to(target)))
        return None

    def _path_for(self, found: Invocation, path: str) -> str:
        if (moved := self._mounted(path)) is None and not found.unresolved_in(path):
            found.notices.append(
                f"warning: {path} is not in a folder mounted from the host. Correct the path."
            )
        return moved or path

    def _variables(self, found: Invocation) -> dict[str, str]:
        env = {k: v for k, v in found.env.items() if not _OF_THE_IMAGE.fullmatch(k)}
        libraries = (p for p in found.env.get("LD_LIBRARY_PATH", "").split(":") if p[:1] == "/")
        if found.binary and (mounted := list(filter(None, map(self._mounted, libraries)))):
            env["LD_LIBRARY_PATH"] = ":".join(map(expand_home, mounted))
        named = [name for name in CACHE_FOLDERS if env.get(name)]
        for name in named:
            if moved := self._mounted(env.pop(name)):
                env[name] = expand_home(moved)
            else:
                found.notices.append(
                    f"warning: {name} is left out: it is not a folder mounted from the host, so "
                    "what was downloaded there will be downloaded again."
                )
        is_router = not found.args.names_a_model()
        if not named and (is_router or found.args.has("--hf-repo", "--hf-repo-draft")):
            caches = ((name, self._mounted(path)) for name, path in _USUAL_CACHES.items())
            env |= {name: expand_home(path) for name, path in caches if path}
        found.sees_cache = not env.keys().isdisjoint(CACHE_FOLDERS)
        gpus = self.gpus or found.env.get("NVIDIA_VISIBLE_DEVICES", "all")
        if gpus not in ("all", "", "none", "void"):
            # Inside the container, its own GPUs are numbered from 0.
            own = {str(number): gpu for number, gpu in enumerate(gpus.split(","))}
            chosen = env.get("CUDA_VISIBLE_DEVICES", ",".join(own)).split(",")
            env["CUDA_VISIBLE_DEVICES"] = ",".join(own.get(number, number) for number in chosen)
        return env

    def _address(self, found: Invocation) -> tuple[str, str | None]:
        port = found.args.value("--port")
        usual = "0.0.0.0" if _LISTENS_EVERYWHERE.search(self.image) else None
        host = found.args.value("--host") or usual
        if self.on_host_network:
            return host or LOOPBACK, port
        for published in self.published:
            outside, _, inside = published.removesuffix("/tcp").rpartition(":")
            if outside and inside in ([port] if port else _USUAL_PORTS):
                address, _, outer_port = outside.rpartition(":")
                if host not in ("0.0.0.0", "::") and address != LOOPBACK:
                    found.doubts.append(
                        "the server in the container may not be reachable on its published port, "
                        "as it has no --host 0.0.0.0"
                    )
                return address or "0.0.0.0", outer_port.partition("-")[0] or inside
        if self.published:
            found.notices.append("no published port leads to the server, so it is on loopback.")
        return LOOPBACK, port
