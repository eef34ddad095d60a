"""One record for each kind of server. The rest of the gateway asks it, and tests no name.

What a probe or `--help` can show is not here: the toggle, hand-off, defaults, and most flags.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from draftgate.engine.args import eras, stages
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.conversion import Conversion
from draftgate.engine.process.binary import BinaryInfo


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    # How it is recognised: launched, by its help; attached, by its /props.
    help_shows: Callable[[BinaryInfo], bool] = lambda _: False
    props_show: Callable[[Mapping[str, Any]], bool] = lambda _: False

    # Its command line.
    respell: eras.Rule = eras.to_new_era  # rewrites speculation written for another dialect
    with_type: Callable[[LlamaArgs, str], LlamaArgs] = eras.with_type
    type_names: Mapping[str, str] = field(default_factory=dict)  # where they are not mainline's
    finds_drafters: bool = False  # in a repository, and reads their types from their headers
    lists_every_flag: bool = True
    unlisted_flags: tuple[str, ...] = ()  # that the gateway adds, and that its help leaves out
    implied: LlamaArgs = field(default_factory=LlamaArgs)  # defaults that are not mainline's
    reads_key_variable: bool = True

    # Its memory.
    loads_an_idle_head: bool = True  # a built-in MTP head, even where nothing drafts with it
    reserves_all_logits: bool = True  # for a whole batch, and not only for the tokens it samples

    # The toggle, where a probe finds it.
    per_request_settings: Callable[[LlamaArgs], tuple[LlamaArgs, dict[str, str]]] = (
        eras.per_request_settings
    )
    obeys: Callable[[LlamaArgs, dict[str, str], dict[str, float]], bool] = lambda *_: True

    # Its HTTP.
    has_native_routes: bool = True  # slots, templates, a tokenizer, timings and a chat page
    liveness_path: str = "/health"  # answers even in the middle of a batch
    reports_progress: bool = True
    is_busy: Callable[[Mapping[str, Any]], bool] = lambda slot: bool(slot.get("is_processing"))
    erases_before_a_restore: bool = True  # or a draft model keeps its old cache, and may abort
    # A quick slot action can end before its handler listens, which then holds a thread for good.
    loses_slot_replies: bool = False
    makes_room_first: bool = False  # in its prompt cache, and so may drop what it then looks for
    conversion: Conversion = field(default_factory=Conversion)
    # Without these, newer builds begin a continuation by repeating what they were given.
    continuing: Mapping[str, bool] = field(
        default_factory=lambda: {"continue_final_message": True, "add_generation_prompt": False}
    )

    def with_implied(self, args: LlamaArgs) -> LlamaArgs:
        """The arguments with this build's own defaults spelled out. For reading, not launching."""
        return self.implied + args


B8646 = Dialect("llama.cpp before b9109", respell=eras.to_old_era)
B9222 = Dialect(
    "llama.cpp from b9109",
    help_shows=lambda info: info.knows("--spec-draft-n-max"),
    conversion=Conversion(passes_template_settings=True),
)
B10470 = replace(
    B9222,
    name="current llama.cpp",
    help_shows=lambda info: "draft-dflash" in info.spec_types,
    props_show=lambda props: "total_slots" in props,
    finds_drafters=True,
    loads_an_idle_head=False,
    reserves_all_logits=False,
    makes_room_first=True,
    conversion=replace(
        B9222.conversion,
        passes_result_images=True,
        passes_effort=True,
        gives_calls_an_item_id=True,
        times_streams=True,
    ),
)
IK = Dialect(
    "ik_llama.cpp",
    help_shows=lambda info: info.placeholders.get("--spec-type", "").startswith("SPEC["),
    props_show=lambda props: {"total_slots", "system_prompt", "model_name"} <= props.keys(),
    respell=stages.to_stages,
    with_type=stages.with_type,
    type_names=stages.TYPE_NAMES,
    lists_every_flag=False,
    unlisted_flags=("--alias",),
    implied=LlamaArgs(["-np", "1", "--fit", "off"]),
    reads_key_variable=False,
    per_request_settings=stages.per_request_settings,
    obeys=stages.obeys,
    liveness_path="/v1/models",
    reports_progress=False,
    is_busy=lambda slot: bool(slot.get("state")),
    erases_before_a_restore=False,
    loses_slot_replies=True,
    conversion=Conversion(names_stop_strings=False, joins_answer_items=False),
    continuing={},
)
FOREIGN = Dialect("another server", has_native_routes=False, reports_progress=False)
# The first whose sign shows is taken.
DIALECTS = (IK, B10470, B9222, B8646)


def dialect_of_binary(info: BinaryInfo) -> Dialect:
    return next((dialect for dialect in DIALECTS if dialect.help_shows(info)), B8646)


def dialect_of_server(props: Mapping[str, Any]) -> Dialect:
    return next((dialect for dialect in DIALECTS if dialect.props_show(props)), FOREIGN)
