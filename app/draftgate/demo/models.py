"""Download the demo's models from Hugging Face and keep them in the cache as GGUF files."""

from dataclasses import dataclass
from pathlib import Path

from gguf import LlamaFileType
from huggingface_hub import hf_hub_download
from rich.console import Console

from draftgate.demo.cache import building
from draftgate.demo.convert import SOURCE_FILES, convert_llama
from draftgate.errors import DraftgateError


@dataclass(frozen=True)
class Model:
    repository: str
    file_type: LlamaFileType

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    def path_in(self, cache: Path) -> Path:
        return cache / "models" / f"{self.name}-{self.file_type.name.partition('_')[2]}.gguf"


MODELS = {
    "135m-q8": Model("HuggingFaceTB/SmolLM2-135M-Instruct", LlamaFileType.MOSTLY_Q8_0),
    "360m-q8": Model("HuggingFaceTB/SmolLM2-360M-Instruct", LlamaFileType.MOSTLY_Q8_0),
    "360m-f32": Model("HuggingFaceTB/SmolLM2-360M-Instruct", LlamaFileType.ALL_F32),
}


def fetch_model(model: Model, cache: Path, console: Console) -> Path:
    target = model.path_in(cache)
    with building(target, console):
        if not target.exists():
            console.print(f"Fetching {model.repository}")
            sources = _download(model.repository)
            partial = target.with_suffix(".partial")
            try:
                convert_llama(sources, partial, model.name, model.file_type, console)
                partial.replace(target)
            except (ValueError, KeyError) as error:
                raise DraftgateError(
                    f"cannot convert {model.repository}: {error}\n"
                    f"The download may be damaged. Delete {sources['config.json'].parents[2]} "
                    "and try again."
                ) from error
            finally:
                partial.unlink(missing_ok=True)
    return target


def _download(repository: str) -> dict[str, Path]:
    try:
        return {name: Path(hf_hub_download(repository, name)) for name in SOURCE_FILES}
    except Exception as error:  # the hub's errors vary with its version and HTTP library
        raise DraftgateError(
            f"cannot download {repository} from Hugging Face: {error}\n"
            "Check the network and try again. HF_ENDPOINT selects a mirror."
        ) from error
