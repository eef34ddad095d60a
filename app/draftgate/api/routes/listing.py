"""The list of models, with the fields that clients read from llama-server and from its router."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from draftgate import loose
from draftgate.api.client import Client
from draftgate.api.gateway import Gateway, status_of
from draftgate.api.wire import sse
from draftgate.engine.args import flags, router
from draftgate.engine.client.descriptions import inputs_of
from draftgate.errors import RequestError
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool

ONE_MODEL = "/v1/models/"  # and its name
_EVENTS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
_CREATED = int(time.time())


async def all_models(gateway: Gateway, client: Client) -> None:
    pool = gateway.pool
    if pool.config.router:
        entries = [_entry_of(pool, _id_of(model), model) for model in pool.models.values()]
        return await client.respond_json({"object": "list", "data": entries})
    for_ollama = [_as_ollama_lists_it(name, model) for name, model in pool.names.items()]
    entries = [_entry_of(pool, name, model) for name, model in pool.names.items()]
    await client.respond_json({"models": for_ollama, "object": "list", "data": entries})


async def one_model(gateway: Gateway, client: Client) -> None:
    pool, name = gateway.pool, client.path.removeprefix(ONE_MODEL)
    model, pin = pool.find(name)
    if pin is not None and pin not in model.plans:
        raise RequestError(404, "profile_not_found", f"{model.name} has no such profile.")
    name = name if pin or name in pool.names else model.name
    await client.respond_json(_entry_of(pool, name, model))


async def status_changes(gateway: Gateway, client: Client) -> None:
    """An event for each change of a model's status from now on. The chat page waits for these."""

    def statuses() -> dict[str, dict[str, Any]]:
        return {_id_of(m): status_of(gateway.pool, m) for m in gateway.pool.models.values()}

    known = statuses()
    await client.write(200, _EVENTS, b"", last=False)
    with suppress(RequestError):  # which says that the gateway is stopping
        async with client.watched():
            while not gateway.draining:
                await asyncio.sleep(0.1)
                before, known = known, statuses()
                for name, status in known.items():
                    if status != before.get(name):
                        await client.write(200, _EVENTS, _event(name, status), last=False)
    await client.write(200, _EVENTS, b"", last=True)


def _event(name: str, status: dict[str, Any]) -> bytes:
    data = {"status": status["value"], "exit_code": status.get("exit_code", 0)}
    return sse.data_frame({"model": name, "event": "status_change", "data": data})


def _id_of(model: ServedModel) -> str:
    """In a router's list."""
    listed = router.listed_name(model.name)
    return listed if listed in model.config.aliases else model.name


def _entry_of(pool: Pool, name: str, model: ServedModel) -> dict[str, Any]:
    own, names = model.facts.entry, {model.name, *model.config.aliases}
    launch = model.plans[model.command].launch
    tags = ",".join(launch.args.values("--tags")) if launch else ""
    status = status_of(pool, model)
    if pool.config.router and launch:
        # Clients look for a flag under its long name.
        options = launch.args.without(*flags.SECRET).options
        status["args"] = [*launch.program.argv, *(w for o in options for w in (o.name, *o.values))]
    entry = {
        "id": name,
        "aliases": sorted(names - {name} if pool.config.router else names),
        "tags": own.get("tags", sorted({tag.strip() for tag in tags.split(",")} - {""})),
        "object": "model",
        "created": _CREATED,
        "owned_by": own.get("owned_by", "llamacpp"),
        "status": status,
        "architecture": {
            "input_modalities": ["text", *_inputs(model)],
            "output_modalities": ["text"],
        },
    }
    stored = model.allocation.context if model.allocation else None
    if context := model.context or stored or model.preview.trained_context:
        # Clients look for the context length under any of these names.
        entry |= {"context_length": context, "max_model_len": context}
        entry["meta"] = loose.mapping(own.get("meta")) | {"n_ctx": context}
    return entry


def _inputs(model: ServedModel) -> list[str]:
    return inputs_of(model.facts.props) if model.facts.props else list(model.preview.inputs)


def _as_ollama_lists_it(name: str, model: ServedModel) -> dict[str, Any]:
    """llama-server leaves all but the name and the capabilities blank."""
    details = dict.fromkeys(("parent_model", "family", "parameter_size", "quantization_level"), "")
    return {
        "name": name,
        "model": name,
        "type": "model",
        "capabilities": ["completion", *["multimodal"] * bool(_inputs(model))],
        "tags": [""],
        "details": details | {"format": "gguf", "families": [""]},
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
    }
