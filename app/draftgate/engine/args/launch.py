"""How one server process is started, and which other profiles it can stand in for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.engine.args import flags
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.dialects import Dialect, dialect_of_binary
from draftgate.engine.process.binary import BinaryInfo, Program, refusal

# Two processes can exchange a slot file only where they agree on all of these.
CACHE_LAYOUT = (
    *("-m", "-hf", "-hff", "-mu", "--mmproj", "--lora", "--lora-scaled", "--control-vector"),
    *("-ctk", "-ctv", "-fa", "-np", "--kv-unified", "--no-kv-unified", "--swa-full"),
    *("--rope-scaling", "--rope-scale", "--rope-freq-base", "--rope-freq-scale"),
)
NO_DRAFTING = {"speculative.n_max": 0}
SPARE_HTTP_THREADS = 64
_NOT_INHERITED = ("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_LOG_", "DRAFTGATE_", "AIP_")
_VERBOSITY = ("-lv", "--verbose", "--log-disable")
# llama-server acts on these while it parses them, so a check of the arguments leaves them out.
_ACTED_ON = ("--log-file", "--rpc", *flags.SECRET)
_NAME_DEVICES = ("--device", "--device-draft", "--override-tensor", "--override-tensor-draft")
_ON_THE_CPU = """
-c 256 -np 1 -ngl 0 -ngld 0 --device none --fit off --no-repack --no-warmup --no-mmproj --offline
"""


@dataclass(frozen=True, slots=True)
class Launch:
    """How to start one process. `completed` adds the gateway's own flags."""

    program: Program
    args: LlamaArgs
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    info: BinaryInfo = field(compare=False, repr=False)
    cache_layout: str = ""  # equal for processes that can exchange slot files
    # What the gateway takes over, and a server with no gateway would need for the same clients.
    for_clients: LlamaArgs = field(default_factory=LlamaArgs, compare=False)

    @property
    def dialect(self) -> Dialect:
        return dialect_of_binary(self.info)

    @property
    def slots(self) -> int:
        """The number of slots, as far as the arguments tell before a load."""
        return max(1, self.args.integer("-np") or 1)

    @property
    def context(self) -> int | None:
        """Tokens that one request may use, where the arguments state them."""
        return self.args.context_per_request(max(0, self.args.integer("-c") or 0)) or None

    @property
    def saves_slots(self) -> bool:
        return self.info.knows("--slot-save-path")

    @property
    def logs_prompts(self) -> bool:
        return self.args.has("--log-prompts-dir")

    @property
    def log_file(self) -> Path | None:
        name = self.args.value("--log-file")
        return self.cwd / name if name else None

    @property
    def generates(self) -> bool:
        return self.args.generates()

    def is_like(self, other: "Launch") -> bool:
        """Whether the two differ in nothing but their speculation."""
        own, theirs = (each.args.non_speculative().as_dict() for each in (self, other))
        return (self.program, self.env, own) == (other.program, other.env, theirs)

    def takes(self, flag: str) -> bool:
        return self.info.knows(flag) or flag in self.dialect.unlisted_flags

    def unknown_flags(self) -> list[str]:
        """The flags that its help lacks. Where the help is not complete, ask `refusal` instead."""
        is_told = self.info.placeholders and self.dialect.lists_every_flag
        options = self.args.without(*flags.KEPT_FROM_BACKENDS).options if is_told else ()
        return [o.flag for o in options if o.flag and not self.info.accepts(o.flag)]

    def refusal(self) -> str | None:
        """What the binary has against the arguments, without a load. Blocks."""
        asked = self.args.without(*_ACTED_ON, *flags.KEPT_FROM_BACKENDS)
        if self.args.has("--rpc"):  # its devices exist only once it has connected
            asked = asked.without(*_NAME_DEVICES)
        return refusal(self.program, asked.tokens, self.env, self.cwd)

    def completed(self, alias: str, defaults: LlamaArgs, slot_folder: Path) -> LlamaArgs:
        """The arguments with all that the gateway adds, except the address and the key."""
        args = self.args.without("--log-file", *flags.KEPT_FROM_BACKENDS)
        for option in (*defaults.options, Option("--alias", (alias,))):
            if self.takes(option.flag):
                args = args.with_default(option.flag, *option.values)
        if self.info.trace_level and not args.has(*_VERBOSITY):
            args += LlamaArgs(["-lv", "4"])  # or the memory lines stay hidden
        if self.dialect.loses_slot_replies:
            args = args.with_default("--threads-http", str(self.slots + SPARE_HTTP_THREADS))
        if self.saves_slots:
            args += LlamaArgs(["--slot-save-path", f"{slot_folder}{os.sep}"])
        return args

    def smallest(self) -> "Launch":
        """A launch that only shows whether the binary reads these files, with no GPU."""
        sources = (*flags.MODEL_SOURCES, *flags.DRAFTER_SOURCES, "--hf-file", "--spec-type")
        mapped = ["--load-mode", "mmap"] if self.takes("--load-mode") else ["--mmap"]
        small = LlamaArgs(_ON_THE_CPU.split() + mapped).where(lambda o: self.takes(o.flag))
        env = {**self.env, "CUDA_VISIBLE_DEVICES": ""}
        return replace(self, args=self.args.only(*sources, "--embeddings") + small, env=env)

    def environment(self, key: str, empty_folder: Path) -> dict[str, str]:
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith(_NOT_INHERITED)}
        # The user's config.ini is hidden, since it could make `off` draft.
        env["XDG_CONFIG_HOME"] = str(empty_folder)
        return {**env, **self.env, "LLAMA_API_KEY": key}

    def toggle_for(self, guest: "Launch") -> dict[str, float] | None:
        """Request fields that make this process run as `guest`; None where none would."""
        if (self.program, self.env, self.cwd) != (guest.program, guest.env, guest.cwd):
            return None
        dialect = self.dialect
        fixed, own = dialect.per_request_settings(self.args)
        needed, asked = dialect.per_request_settings(guest.args)
        if not guest.args.drafts():
            fixed, needed, asked = fixed.non_speculative(), needed.non_speculative(), {"n_max": "0"}
        elif own.keys() - asked.keys():  # the default that it would need is not known
            return None
        try:
            settings = {k: float(v) if k == "p_min" else int(v) for k, v in asked.items()}
        except ValueError:
            return None
        if fixed.as_dict() != needed.as_dict() or not dialect.obeys(self.args, own, settings):
            return None
        return {f"speculative.{name}": value for name, value in settings.items()}


def kept_from_backends(args: LlamaArgs) -> list[str]:
    """Notices of what `Launch.completed` leaves out."""
    return [
        f"{option.flag} is kept from the backends: it opens tools or a tunnel that would bypass "
        "the gateway. Run those in a llama-server of their own."
        for option in args.only(*flags.KEPT_FROM_BACKENDS).options
    ]


def default_port(args: LlamaArgs, info: BinaryInfo) -> tuple[int, str] | None:
    """The port that the bare server would take with no --port, and whose default that is."""
    for preset in reversed(args.presets()):
        for start, port in flags.PRESET_PORTS.items():
            if preset.startswith(start):
                return port, preset
    stated = info.default_number("--port")
    return (stated, "this llama-server") if stated and stated < 2**16 else None
