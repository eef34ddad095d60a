"""What the fake pretends to be. Every field is a flag: `draft_speed` is `--fake-draft-speed`."""

import re
from dataclasses import dataclass, fields, replace

_DIRECTIVE = re.compile(r"\[fake ([^\]]*)\]")


@dataclass(frozen=True)
class Settings:
    era: str = "new"  # "old" is b8646, "new" b9222, "current" b10470 and "ik" ik_llama.cpp
    vllm: bool = False  # no timings, usage only on request, none of llama.cpp's own routes
    instant: bool = False  # no waiting, tokenizing, cache, slots or journal

    # The answer.
    tokens: int = 32  # words; as on the real server, the end-of-text token counts as one more
    word: str = "w"
    reasoning: int = 0  # words of reasoning before the answer
    tool: bool = False  # a call of the request's first tool follows the words
    call: str = ""  # NAME:JSON, called after the words where it is offered and not yet answered

    # Tokens a second, as `timings` reports them. A draft speed of 0 does not apply.
    speed: float = 2000.0
    draft_speed: float = 0.0
    follow_up_speed: float = 0.0  # of the drafter, once the history holds an answer
    busy_speed: float = 0.0  # of the drafter, while another slot works too
    cliff: int = 0  # past this depth of context the drafter runs at cliff_speed
    cliff_speed: float = 20.0
    prefill_speed: float = 200_000.0
    draft_prefill_speed: float = 0.0
    acceptance: float = 0.7
    draft_cost: float = 0.0  # of a step, for each drafted token; the speed then follows the length
    time_scale: float = 1.0  # multiplies real waits and leaves `timings` as they are
    until: str = ""  # a file in its working folder: after one token, it waits until that exists
    slot_seconds: float = 0.0  # to save or restore a slot

    # Quirks of builds and models.
    toggle: bool = False  # honour "speculative.n_max" in the new era too
    never_drafts: bool = False  # the drafter's set-up fails, which is only logged
    needs_spec_type: bool = False  # -md alone does not draft
    hybrid: bool = False  # a restored slot is read again anyway
    spoils_restored: bool = False  # a restored slot is used, and changes the answer
    drafts_unasked: bool = False  # as with ngram-mod on by default
    near_ties: int = 0  # every so many words, the drafter picks a word that is as likely
    slashes_from: int = 0  # from this word on, the drafter writes nonsense
    breaks_calls: bool = False  # the drafter leaves a chat's tool call unclosed
    usual_port: int = 8080
    no_continuation: bool = False  # a trailing assistant message gets 400
    strict_template: bool = False  # a system or developer message that is not first gets 500
    memory: float = 16.0  # MiB of weights in the load log
    token_bytes: int = 64  # in the prompt cache
    device: str = "CPU"
    gpu_layers: int = 31  # of 31
    free_file: str = ""  # holds the MiB that are free on the device; 0 where it has gone

    # Faults. One that ends in `_on` strikes prompts that hold its text; "*" is every prompt.
    fail: str = ""  # log this line and exit while loading
    log: str = ""  # log this line and carry on
    load_seconds: float = 0.0
    ignore_sigterm: bool = False
    restore_fails: bool = False
    slot_fault: str = ""  # "crash-save", "hang-restore" and so on; a hang spares only /health
    crash_on: str = ""
    hang_on: str = ""  # the slot stays busy for ever, while /health stays 200
    error_on: str = ""
    drop_on: str = ""  # cut the connection
    garbage_on: str = ""
    fault_after: int = 0  # tokens generated before the fault strikes
    fault_when_drafting: bool = False
    faulty_launches: int = 0  # later launches with the same settings have no fault

    def changed(self, values):
        """Takes {"draft-speed": "20"}: names and values as a command line has them."""
        named = {name.replace("-", "_"): value for name, value in values.items()}
        return replace(self, **{name: _TYPES[name](value) for name, value in named.items()})

    def for_prompt(self, prompt):
        """The last `[fake tokens=5 tool]` in a prompt sets those fields for its request."""
        match = _DIRECTIVE.match(prompt, max(prompt.rfind("[fake "), 0))
        pairs = [word.partition("=") for word in match[1].split()] if match else []
        return self.changed({name: value or True for name, _, value in pairs}) if pairs else self

    def healed(self):
        faults = {name: "" for name in _TYPES if name.endswith("_on")}
        return replace(
            self, fail="", load_seconds=0.0, restore_fails=False, slot_fault="", **faults
        )


_TYPES = {field.name: field.type for field in fields(Settings)}
# Flag -> number of values.
FAKE_FLAGS = {f"--fake-{name.replace('_', '-')}": int(t is not bool) for name, t in _TYPES.items()}
