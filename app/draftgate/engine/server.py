"""A running server, launched or attached, and what it says about itself."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from draftgate import loose
from draftgate.engine.llama_args import LlamaArgs
from draftgate.engine.process import STOP_GRACE, Child
from draftgate.engine.upstream import Upstream, UpstreamError
from draftgate.errors import DraftgateError

FOREIGN_SLOTS = 1024  # such a server batches and queues by itself


class LoadError(DraftgateError):
    """A server did not come up. The message is the line that says why."""

    def __init__(
        self,
        cause: str,
        lines: list[str] | None = None,
        *,
        out_of_memory: bool = False,
        killed: bool = False,
    ) -> None:
        super().__init__(cause)
        self.lines = lines or []
        self.out_of_memory = out_of_memory
        self.killed = killed


@dataclass(slots=True)
class Facts:
    is_llama: bool = False
    slots: int = FOREIGN_SLOTS
    context: int | None = None  # tokens that one request may use
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # its /v1/models, by id
    health_path: str = "/health"

    @property
    def meta(self) -> dict[str, Any]:
        """What llama-server lists of its model."""
        return loose.mapping(next(iter(self.models.values()), {}).get("meta"))


@dataclass(eq=False)
class Server:
    upstream: Upstream
    facts: Facts
    child: Child | None = None  # None: attached
    args: LlamaArgs = field(default_factory=LlamaArgs)  # as launched
    load_seconds: float = 0.0

    @property
    def batch(self) -> int:
        return self.args.integer("-b") or 2048

    @property
    def keeps_prompts(self) -> bool:
        """Whether a conversation's cache outlives its slot."""
        return self.args.integer("--cache-ram") != 0

    @cached_property
    def warning(self) -> str | None:
        return self.child.log.warning() if self.child else None

    async def health(self, timeout: float) -> int | None:
        """None where nothing listens. Raises TimeoutError where something does but is silent."""
        return await self.upstream.status_of(self.facts.health_path, timeout)

    def resolved_defaults(self) -> LlamaArgs:
        """What the user left to llama-server, spelled out for this model's other profiles."""
        found: list[str] = []
        if self.facts.context and not self.args.has("-c"):
            unified = (self.args.integer("-np") or -1) < 0 or self.args.switch("--kv-unified")
            found += ["-c", str(self.facts.context * (1 if unified else self.facts.slots))]
        if self.child and not self.args.has("-fa") and (mode := self.child.log.flash_attention()):
            found += ["-fa", mode]
        return LlamaArgs(found)

    async def stop(self, grace: float = STOP_GRACE) -> None:
        if self.child:
            await self.child.stop(grace)


async def read_facts(upstream: Upstream) -> Facts:
    facts = Facts()
    props = await _ask(upstream, "/props")
    if slots := loose.count(props.get("total_slots")):
        settings = loose.mapping(props.get("default_generation_settings"))
        facts = Facts(True, slots, loose.count(settings.get("n_ctx")) or None)
    listed = loose.mappings((await _ask(upstream, "/v1/models")).get("data"))
    facts.models = {name: entry for entry in listed if (name := loose.text(entry.get("id")))}
    if listed and not facts.context:
        sizes = (listed[0].get(key) for key in ("max_model_len", "context_length"))
        facts.context = next(filter(None, map(loose.count, sizes)), None)
    return facts


async def _ask(upstream: Upstream, path: str) -> dict[str, Any]:
    try:
        return loose.mapping(await upstream.get(path))
    except UpstreamError as error:
        if error.status == 401:
            raise LoadError("the server refuses the key. Set this profile's api_key") from None
        return {}
