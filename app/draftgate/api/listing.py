"""The list of models, with the fields that clients read from llama-server and from its router."""

import time
from typing import Any

from draftgate import clock, loose
from draftgate.engine.args import flags, router
from draftgate.engine.client.descriptions import inputs_of
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool

_CREATED = int(time.time())


def list_models(pool: Pool) -> dict[str, Any]:
    if pool.config.router:
        entries = [entry_of(pool, id_of(model), model) for model in pool.models.values()]
        return {"object": "list", "data": entries}
    return {
        "models": [_as_ollama_lists_it(name, model) for name, model in pool.names.items()],
        "object": "list",
        "data": [entry_of(pool, name, model) for name, model in pool.names.items()],
    }


def id_of(model: ServedModel) -> str:
    """In a router's list."""
    listed = router.listed_name(model.name)
    return listed if listed in model.config.aliases else model.name


def entry_of(pool: Pool, name: str, model: ServedModel) -> dict[str, Any]:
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


def status_of(pool: Pool, model: ServedModel) -> dict[str, Any]:
    """A change of profile is the gateway's own business, so the model stays loaded during one."""
    backends, now = model.backends.values(), clock.now()
    if up := [backend for backend in backends if backend.state in (State.READY, State.STOPPING)]:
        return {"value": "sleeping" if all(b.is_asleep(now) for b in up) else "loaded"}
    if model.waiting or not set(pool.placement.holders()).isdisjoint(backends):
        return {"value": "loading" if model.is_cold else "loaded"}
    if model.is_put_to_sleep:
        return {"value": "sleeping"}
    return {"value": "unloaded"} | ({} if model.can_serve else {"failed": True, "exit_code": 1})


def is_running(pool: Pool, model: ServedModel) -> bool:
    return bool(status_of(pool, model)["value"] != "unloaded")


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
