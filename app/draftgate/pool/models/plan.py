"""The config, resolved against the binaries and files that it names."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from draftgate.config.files import binary_of, check_files
from draftgate.config.schema import OFF, Config, ProfileConfig
from draftgate.drafters.discovery import header_of
from draftgate.engine.args import flags
from draftgate.engine.args.launch import CACHE_LAYOUT, Launch, kept_from_backends
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import BinaryInfo, inspect_binary
from draftgate.errors import DraftgateError
from draftgate.memory import Devices, device_fingerprint
from draftgate.policy.types import Profile

_ENCODERS = {"clip.has_vision_encoder": "image", "clip.has_audio_encoder": "audio"}


@dataclass(frozen=True, slots=True)
class ProfilePlan:
    model: str
    name: str
    config: ProfileConfig
    launch: Launch | None  # None: attached
    key: str  # names its stored speeds; changes with the binary, files, arguments or device
    binary_key: str = ""
    fault: str | None = None  # why its binary cannot run
    parent: str | None = None  # the profile that the search derived it from
    key_without_gpus: str = ""  # what `key` would be if this machine had lost them

    @property
    def label(self) -> str:
        return f"{self.model}@{self.name}"

    @property
    def baseline(self) -> bool:
        return not self.launch.args.drafts() if self.launch else self.name == OFF

    @property
    def profile(self) -> Profile:
        rules = self.config
        return Profile(
            self.name, self.baseline, rules.max_context, rules.turns, rules.min_acceptance
        )

    def foreseen_failure(self) -> str | None:
        """Why it cannot start, as far as that shows without a load. Blocks."""
        launch = self.launch
        if launch is None or self.fault:
            return self.fault
        if unknown := launch.unknown_flags():
            return f"{launch.program} does not know {', '.join(unknown)}."
        return None if launch.dialect.lists_every_flag else launch.refusal()

    def runs_like(self, other: "ProfilePlan") -> bool:
        """Whether a server started for one of the two serves the other as it is."""
        attached = ("config.url", "config.api_key", "config.model", "config.slots")
        server_of = attrgetter("key", "launch", *attached)
        return server_of(self) == server_of(other)


Plans = dict[str, dict[str, ProfilePlan]]


def make_plans(config: Config, devices: Devices) -> tuple[Plans, list[str]]:
    """Each model's enabled profiles, and notices for the user. Blocks; raises ConfigError."""
    notices = check_files(config)
    plans: Plans = {model: {} for model in config.models}
    for model, settings in config.models.items():
        for name, profile in settings.profiles.items():
            if not profile.enabled:
                continue
            if profile.url:
                key = digest(model, name, profile.url, profile.model)
                plans[model][name] = ProfilePlan(model, name, profile, None, key)
                continue
            binary, env, fault = binary_of(config, model, name), config.env_of(model, name), None
            try:
                info = inspect_binary(binary, env)
            except DraftgateError as error:
                info, fault = BinaryInfo(), str(error)
            args, translated = config.args_of(model, name), list[str]()
            if not fault:
                args, translated = translate(args, info, config.base_dir, env)
            notices += [f"{model}: {notice}" for notice in translated + kept_from_backends(args)]
            binary_key = binary_key_of(binary.path)
            layout = cache_layout_of(args, config.base_dir, binary_key)
            launch = Launch(
                binary, args, env, config.base_dir, info, layout, config.for_clients(model)
            )
            key = _key(launch, binary_key, devices)
            if any(key == other.key for other in plans[model].values()):
                key = digest(key, name)
            without_gpus = _key(launch, binary_key, replace(devices, gpus=()))
            plans[model][name] = ProfilePlan(
                model, name, profile, launch, key, binary_key, fault, key_without_gpus=without_gpus
            )
    return plans, list(dict.fromkeys(notices))


@dataclass(frozen=True, slots=True)
class Preview:
    """What a model's arguments and files say of it before its first load."""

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


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:20]


def cache_layout_of(args: LlamaArgs, cwd: Path, binary_key: str = "") -> str:
    """llama-server would restore a cache into other weights without a word."""
    relevant = args.only(*CACHE_LAYOUT)
    files = [_identity(cwd / name) for name in relevant.files()]
    return digest(binary_key, files, sorted(relevant.as_dict().items()))


def _key(launch: Launch, binary_key: str, devices: Devices) -> str:
    return digest(
        binary_key,
        [_identity(launch.cwd / name) for name in launch.args.files()],
        sorted(launch.args.without("--alias").as_dict(flags.stored_name).items()),
        sorted(launch.env.items()),
        device_fingerprint(devices, {**os.environ, **launch.env}),
    )


def binary_key_of(binary: Path) -> str:
    # The executable is a thin shell: a rebuild may change only the libraries beside it.
    folder = Path(os.path.realpath(binary)).parent  # resolve() raises at a loop of links
    libraries = [*folder.glob("*llama*.so*"), *folder.glob("*llama*.d[ly]l*")]
    return digest([_identity(path) for path in (binary, *sorted(libraries))])


def _identity(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:
        return str(path), 0, 0
    return str(path.resolve()), status.st_size, status.st_mtime_ns
