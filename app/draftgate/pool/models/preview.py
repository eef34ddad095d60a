"""What a model's arguments and files say of it before its first load."""

from collections.abc import Mapping
from dataclasses import dataclass

from draftgate.drafters.discovery import header_of
from draftgate.pool.models.plan import ProfilePlan

_ENCODERS = {"clip.has_vision_encoder": "image", "clip.has_audio_encoder": "audio"}


@dataclass(frozen=True, slots=True)
class Preview:
    trained_context: int = 0
    inputs: tuple[str, ...] = ()  # besides text


def preview_of(plans: Mapping[str, ProfilePlan]) -> Preview:
    """Blocks."""
    launch = next((plan.launch for plan in plans.values() if plan.launch), None)
    if launch is None:
        return Preview()
    model, projector = (header_of(launch, flag) for flag in ("--model", "--mmproj"))
    has = projector.metadata if projector and not launch.args.has("--no-mmproj") else {}
    inputs = tuple(name for key, name in _ENCODERS.items() if has.get(key))
    return Preview(model.number("context_length") if model else 0, inputs)
