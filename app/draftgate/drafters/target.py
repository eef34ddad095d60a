"""A model as the search for drafters sees it. The status carries this to `draftgate drafters`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import quote, unquote_to_bytes

from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from draftgate.drafters.matching import Match
from draftgate.engine.args.drafters import PLAIN, TYPES
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.dialects import dialect_of_binary
from draftgate.engine.files.gguf import Gguf, try_gguf
from draftgate.engine.files.hub import cache_folder, repository_of, with_cached_files
from draftgate.engine.process.binary import BinaryInfo

# A file's name can hold bytes that JSON cannot, so paths are percent-encoded there.
_AnyPath = Annotated[
    Path,
    BeforeValidator(lambda text: os.fsdecode(unquote_to_bytes(str(text)))),
    PlainSerializer(lambda path: quote(os.fsencode(path))),
]


@dataclass(frozen=True, slots=True)
class Target:
    file: _AnyPath | None  # None: `-hf` has yet to fetch it
    repository: str | None
    cache: _AnyPath  # of Hugging Face, where this model's server looks
    types: tuple[str, ...]  # that its binary can run
    is_fork: bool = False
    named: tuple[_AnyPath, ...] = ()  # the drafters' files in the user's own profiles
    drafts: bool = False  # one of those profiles has a drafter with weights
    context: int | None = None  # None: `-c` is unset
    spare_memory: int = 0  # bytes of the budget that the model leaves, by estimate

    @classmethod
    def of(
        cls, profiles: list[LlamaArgs], env: Mapping[str, str], cwd: Path, info: BinaryInfo
    ) -> Self:
        """The first of the `profiles` names the model. Blocks."""
        args, *_ = cached = [with_cached_files(each, env) for each in profiles]
        file = next((cwd / name for _, name in args.inputs("--model")), None)
        repository = (profiles[0].value("--hf-repo") or "").partition(":")[0]
        names = dialect_of_binary(info).type_names
        offered = {*info.spec_types, *[names.get(PLAIN, PLAIN)] * info.knows("--model-draft")}
        return cls(
            file,
            repository or (repository_of(file) if file else None),
            cwd / cache_folder(env),
            tuple(kind for kind in TYPES if names.get(kind, kind) in offered),
            bool(names),
            tuple(cwd / name for each in cached for _, name in each.inputs("--model-draft")),
            any(each.has("--model-draft", "--hf-repo-draft") for each in cached),
            args.integer("--ctx-size") or None,
        )

    def header(self) -> Gguf | None:
        """None where the file is not here yet, or is damaged. Blocks."""
        return try_gguf(self.file)

    def runs(self, drafter: Match) -> bool:
        return drafter.kind in self.types and (self.is_fork or not drafter.is_for_a_fork)

    def to_json(self) -> Any:
        return _JSON.dump_python(self, mode="json")

    @staticmethod
    def from_json(data: Any) -> "Target":
        """Raises ValueError."""
        return _JSON.validate_python(data)


_JSON = TypeAdapter(Target)
