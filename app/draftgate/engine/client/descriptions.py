"""What llama-server says of itself at /props and /slots, as the gateway's clients get it."""

from collections.abc import Mapping
from typing import Any

from draftgate import loose
from draftgate.engine.client.server import Facts

# Any other text or list may hold a client's words: a prompt, a prefill, stop strings, a grammar.
_NAMES = frozenset({"chat_format", "reasoning_format", "speculative.type", "speculative.types"})
_LISTS = frozenset({"next_token", "lora", "samplers"})


def public_slots(reply: object, *, in_use: bool) -> list[dict[str, Any]]:
    """The slots without any client's text. Unless `in_use`, they show as idle, hiding replays."""
    slots = [_without_text(slot) for slot in loose.mappings(reply)]
    idle = {} if in_use else {"is_processing": False, "state": 0}
    return [slot | {key: idle[key] for key in idle.keys() & slot.keys()} for slot in slots]


def _without_text(fields: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            kept[key] = _without_text(value)
        elif isinstance(value, list) and key in _LISTS:
            kept[key] = [_without_text(item) if isinstance(item, dict) else item for item in value]
        elif key in _NAMES or not isinstance(value, str | list):
            kept[key] = value
    return kept


def empty_slots(facts: Facts, *, drafts: bool) -> list[dict[str, Any]]:
    slot = {"n_ctx": facts.context, "speculative": drafts, "is_processing": False}
    return [{"id": number, **slot} for number in range(facts.slots)]


def asleep(props: Mapping[str, Any]) -> dict[str, Any]:
    return {**props, "is_sleeping": True}


def inputs_of(props: Mapping[str, Any]) -> list[str]:
    """What the model takes besides text, in the words of the router's list."""
    modalities = loose.mapping(props.get("modalities"))
    return [name for key, name in (("vision", "image"), ("audio", "audio")) if modalities.get(key)]


def router_props(known: Mapping[str, Any], models_max: int, *, autoload: bool) -> dict[str, Any]:
    """`known` are the props of any of its models."""
    return {
        "role": "router",
        "max_instances": models_max,
        "models_autoload": autoload,
        "model_alias": "llama-server",
        "model_path": "none",
        "default_generation_settings": {"params": None, "n_ctx": 0},
        "ui_settings": known.get("ui_settings", {}),
        "webui_settings": known.get("webui_settings", {}),
        "build_info": known.get("build_info", ""),
        "cors_proxy_enabled": False,
    }
