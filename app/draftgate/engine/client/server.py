"""A running server, launched or attached, and what it says about itself."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from draftgate import loose
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.draft_counters import DraftCounters
from draftgate.engine.client.prompt_cache import PromptCache, clears_idle_slots, limit_of
from draftgate.engine.client.upstream import NoSocket, Upstream, UpstreamError
from draftgate.engine.dialects import FOREIGN, Dialect, dialect_of_server
from draftgate.engine.process.buffers import LoadedModel, device_lines, loaded_models
from draftgate.engine.process.child import STOP_GRACE, Child
from draftgate.engine.process.child_log import ChildLog
from draftgate.errors import DraftgateError

FOREIGN_SLOTS = 1024  # such a server batches and queues by itself


class LoadError(DraftgateError):
    """A server did not come up. The message is the line that says why."""

    def __init__(
        self,
        cause: str,
        log: ChildLog | None = None,
        *,
        out_of_memory: bool = False,
        killed: bool = False,
    ) -> None:
        super().__init__(cause)
        self.log = log or ChildLog()
        self.out_of_memory = out_of_memory
        self.killed = killed


@dataclass(slots=True)
class Facts:
    dialect: Dialect = FOREIGN
    slots: int = FOREIGN_SLOTS
    context: int | None = None  # tokens that one request may use
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # its /v1/models, by id
    weights: str = ""  # the path of the model's file
    build: str | None = None
    can_sleep: bool = False
    health_path: str = "/health"
    props: dict[str, Any] = field(default_factory=dict)  # llama-server's, as it came up

    @property
    def entry(self) -> dict[str, Any]:
        """What it lists of its model."""
        return next(iter(self.models.values()), {})


@dataclass(eq=False)
class Server:
    upstream: Upstream
    facts: Facts
    child: Child | None = None  # None: attached
    args: LlamaArgs = field(default_factory=LlamaArgs)  # as launched
    load_seconds: float = 0.0
    batch: int | None = None  # tokens between its reports of a prefill; None where unknown

    @property
    def dialect(self) -> Dialect:
        return self.facts.dialect

    @cached_property
    def shares_context(self) -> bool:
        """Whether its slots draw on one KV cache."""
        args = self.dialect.with_implied(self.args)
        unified = (args.integer("-np") or -1) < 0 or args.switch("--kv-unified")
        return self.dialect.has_native_routes and bool(unified)

    @cached_property
    def shared_tokens(self) -> int | None:
        """The size of the KV cache that its slots share, where that is known."""
        if not (self.child and self.shares_context and self.facts.context):
            return None
        slots = self.facts.slots if self.args.has("--kv-unified-per-slot") else 1
        return max(self.facts.context, self.args.integer("-c") or self.facts.context * slots)

    @cached_property
    def models(self) -> list[LoadedModel]:
        """The target, then any drafter. Empty where there is no log, or it gives no sizes."""
        return loaded_models(self.child.log.startup) if self.child else []

    @cached_property
    def device_lines(self) -> list[str]:
        return device_lines(self.child.log.startup) if self.child else []

    @cached_property
    def prompt_cache(self) -> PromptCache:
        if self.child is None:
            return PromptCache()
        log, slots = self.child.log, self.facts.slots
        kv_bytes = sum(model.kv.total() for model in self.models)
        tokens = self.shared_tokens or (self.facts.context or 0) * slots
        return PromptCache(
            limit=limit_of(self.args, kv_bytes),
            in_slots=1 if self.shares_context and clears_idle_slots(self.args) else slots,
            makes_room_first=self.dialect.makes_room_first,
            bytes_per_token=kv_bytes / tokens if tokens else 0.0,
            measured=log.cached_prompts,
        )

    @cached_property
    def sleeps_after(self) -> int | None:
        """Idle seconds after which it drops its model and its caches, where that is known."""
        seconds = self.args.integer("--sleep-idle-seconds") or 0
        return seconds if seconds > 0 else None

    @cached_property
    def draft_counters(self) -> DraftCounters:
        return DraftCounters(self.upstream)

    @cached_property
    def warning(self) -> str | None:
        return self.child.log.warning() if self.child else None

    async def health(self, timeout: float) -> int | None:
        """None where nothing listens. Raises TimeoutError where it is silent, and NoSocket."""
        return await self.upstream.status_of(self.facts.health_path, timeout)

    async def wake(self, timeout: float) -> bool:
        """Returns once it is awake, with whether it had been asleep. Raises UpstreamError."""
        if not loose.mapping(await self.upstream.get("/props")).get("is_sleeping"):
            return False
        await self.upstream.post("/tokenize", {"content": ""}, timeout)
        return True

    def resolved_defaults(self) -> LlamaArgs:
        """What the user left to llama-server, spelled out for this model's other profiles."""
        found: list[str] = []
        if self.facts.context and not self.args.has("-c"):
            caches = 1 if self.shares_context else self.facts.slots
            found += ["-c", str(self.facts.context * caches)]
        if self.child and not self.args.has("-fa") and (mode := self.child.log.flash_attention()):
            found += ["-fa", mode]
        return LlamaArgs(found)

    async def stop(self, grace: float = STOP_GRACE) -> None:
        if self.child:
            await self.child.stop(grace)


async def read_facts(upstream: Upstream) -> Facts:
    """Raises LoadError and NoSocket."""
    facts = Facts()
    props = await _ask(upstream, "/props")
    if slots := loose.count(props.get("total_slots")):
        settings = loose.mapping(props.get("default_generation_settings"))
        facts = Facts(dialect_of_server(props), slots, loose.count(settings.get("n_ctx")) or None)
        facts.weights, facts.can_sleep = loose.text(props.get("model_path")), "is_sleeping" in props
        facts.build, facts.props = loose.text(props.get("build_info")) or None, props
    listed = loose.mappings((await _ask(upstream, "/v1/models")).get("data"))
    facts.models = {name: entry for entry in listed if (name := loose.text(entry.get("id")))}
    if listed and not facts.context:
        sizes = (listed[0].get(key) for key in ("max_model_len", "context_length"))
        facts.context = next(filter(None, map(loose.count, sizes)), None)
    return facts


async def _ask(upstream: Upstream, path: str) -> dict[str, Any]:
    try:
        return loose.mapping(await upstream.get(path))
    except NoSocket:
        raise
    except UpstreamError as error:
        if error.status == 401:
            raise LoadError("the server refuses the key. Set this profile's api_key") from None
        return {}
