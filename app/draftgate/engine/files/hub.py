"""The files that `-hf` and `-hfd` stand for, as far as they are in the Hugging Face cache.

Everything here blocks. Nothing is downloaded.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from draftgate.engine.args.llama_args import LlamaArgs

# A repository's drafters, by a part of their names, in the order that llama-server prefers.
COMPANIONS = {
    "draft-mtp": "mtp-",
    "draft-dspark": "dspark-",
    "draft-dflash": "dflash-",
    "draft-eagle3": "eagle3-",
}
_PROJECTOR = "mmproj"
_NOT_THE_MODEL = (_PROJECTOR, "imatrix", *COMPANIONS.values())
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"-\d{5}-of-\d{5}$")
_TAG = re.compile(r"[-.](\w+)$", re.ASCII)
CACHE_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}


class Repository:
    def __init__(self, named: str, env: Mapping[str, str]) -> None:
        """`named` is USER/REPOSITORY[:QUANTIZATION]. `env` is as for `cache_folder`."""
        self.name, _, self._quantization = named.partition(":")
        folder = cache_folder(env) / f"models--{self.name.replace('/', '--')}"
        try:
            commit = (folder / "refs" / "main").read_text(encoding="ascii").strip()
            self._snapshot = folder / "snapshots" / commit
            self._files = sorted(self._snapshot.rglob("*.gguf")) if commit.isalnum() else []
        except (OSError, ValueError):
            self._files = []

    def model(self, file: str | None = None) -> Path | None:
        """The first part of the weights that llama-server would choose."""
        if file:
            return next((path for path in self._files if path == self._snapshot / file), None)
        models = [p for p in self._files if not any(part in p.name for part in _NOT_THE_MODEL)]
        wanted = [self._quantization] if self._quantization else [*_USUAL_QUANTIZATIONS, ""]
        return next((path for name in wanted for path in models if self._is(path, name)), None)

    def quantizations(self) -> list[str]:
        paths = (path.relative_to(self._snapshot).as_posix() for path in self._files)
        models = (path for path in paths if not any(part in path for part in _NOT_THE_MODEL))
        tags = (_TAG.search(_PART.sub("", path.removesuffix(".gguf"))) for path in models)
        return list(dict.fromkeys(tag[1].upper() for tag in tags if tag))

    def companion(self, kinds: Sequence[str]) -> tuple[str, Path] | None:
        """The first of these kinds of drafter that it has, with its file."""
        for kind in kinds:
            if kind in COMPANIONS and (path := self._named(COMPANIONS[kind])):
                return kind, path
        return None

    def projector(self) -> Path | None:
        return self._named(_PROJECTOR)

    def _named(self, part: str) -> Path | None:
        found = (path for path in self._files if part in path.name)
        return max(found, key=lambda path: self._is(path, self._quantization), default=None)

    def _is(self, path: Path, quantization: str) -> bool:
        inside = path.relative_to(self._snapshot).as_posix()
        return re.search(f"{re.escape(quantization)}[.-]", inside, re.IGNORECASE) is not None


def with_cached_files(args: LlamaArgs, env: Mapping[str, str]) -> LlamaArgs:
    """The arguments with each repository replaced by the files that would be loaded from it."""
    kinds = args.draft_kinds()
    if named := args.value("--hf-repo-draft"):
        repository = Repository(named, env)
        companion = repository.companion(kinds or list(COMPANIONS))
        args = _replaced(args, "-hfd", "-md", companion[1] if companion else repository.model())
    if named := args.value("--hf-repo"):
        repository = Repository(named, env)
        if not args.has("-md", "-hfd") and (companion := repository.companion(kinds)):
            args += LlamaArgs(["-md", str(companion[1])])
        if not args.has("--mmproj", "--no-mmproj") and (projector := repository.projector()):
            args += LlamaArgs(["--mmproj", str(projector)])
        args = _replaced(args, "-hf", "-m", repository.model(args.value("--hf-file")))
    return args


def cached_models(env: Mapping[str, str]) -> list[str]:
    """As USER/REPOSITORY:QUANTIZATION, the names under which llama-server's router serves them."""
    folders = sorted(cache_folder(env).glob("models--*--*"))
    names = (folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)
    return [f"{name}:{tag}" for name in names for tag in Repository(name, env).quantizations()]


def _replaced(args: LlamaArgs, old: str, new: str, path: Path | None) -> LlamaArgs:
    return args.without(old, new) + LlamaArgs([new, str(path)]) if path else args


def is_projector(name: str) -> bool:
    return _PROJECTOR in name


def repository_of(file: Path) -> str | None:
    """The repository that a file in a cache came from."""
    found = re.search(r"/models--([\w.-]+?)--([\w.-]+)/(snapshots|blobs)/", file.as_posix(), re.A)
    return f"{found[1]}/{found[2]}" if found else None


def snapshots_in(cache: Path) -> list[Path]:
    """The folders of every commit of every model's repository."""
    try:
        return sorted(cache.glob("models--*/snapshots/*"))
    except (OSError, ValueError):
        return []


def cache_folder(env: Mapping[str, str]) -> Path:
    """`env` is a profile's variables, which override the gateway's."""
    env = {**os.environ, **env}
    stated = (Path(env[name], below) for name, below in CACHE_FOLDERS.items() if env.get(name))
    return next(stated, None) or Path(os.path.expanduser("~/.cache/huggingface/hub"))  # noqa: PTH111
