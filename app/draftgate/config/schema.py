"""The config: its keys, their defaults, and what must hold between them."""

from pathlib import Path
from typing import Any, Self

from platformdirs import user_state_path
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from draftgate.config import fields
from draftgate.config.values import Address
from draftgate.engine.args import answers, flags
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.variables import lift_variables
from draftgate.errors import ConfigError
from draftgate.notices import WARNING

__all__ = ["OFF", "Address", "Config", "Invalid", "ModelConfig", "ProfileConfig", "name_for"]

OFF = "off"
# The keys that only an attached profile has, and what a launched one uses instead.
_ATTACHED_ONLY = {
    "api_key": "use the top-level key api_keys",
    "model": "put -m in args",
    "slots": "put -np in args",
}


class Invalid(ValueError):
    """A fault that lies at a key below the section being checked."""

    def __init__(self, message: str, *at: str) -> None:
        super().__init__(message)
        self.at = at


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


class _Launch(_Section):
    """How to start llama-server. A profile's settings follow its model's."""

    args: fields.Args = LlamaArgs()
    env: fields.Variables = Field(default_factory=dict, repr=False)
    llama_server: fields.Line | None = None
    _notices: list[str] = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def _remove_the_gateways_flags(self) -> Self:
        self.args, self.env = lift_variables(self.args, self.env)
        for option in self.args.only(*flags.UNSUPPORTED).options:
            raise Invalid(f"{option.flag} cannot be used: {flags.UNSUPPORTED[option.name]}", "args")
        for option in self.args.only(*flags.GATEWAY_OWNED).options:
            instead = {"--slot-save-path": "state_dir"}.get(option.name, "listen")
            instead = "api_keys" if "key" in option.name else instead
            self._notices.append(
                f"{option.flag} is ignored, as the gateway sets it for each backend. "
                f"Use the top-level key {instead}."
            )
        self.args = self.args.without(*flags.GATEWAY_OWNED)
        return self


class ProfileConfig(_Launch):
    url: fields.ServerUrl | None = None  # attached, not launched
    api_key: fields.ApiKey | None = Field(default=None, repr=False)
    model: fields.Line | None = None  # the name to send to an attached server
    slots: int | None = Field(default=None, ge=1, le=4096)
    memory: fields.Memory | None = None
    enabled: bool = True
    max_context: fields.Context | None = None
    turns: fields.Turns = "any"
    min_acceptance: fields.Share | None = None

    @model_validator(mode="after")
    def _attached_or_launched(self) -> Self:
        for key in ("args", "env", "llama_server"):
            if self.url and getattr(self, key):
                raise Invalid("a profile with a url is not launched. Remove one of the two", key)
        for key, instead in _ATTACHED_ONLY.items():
            if not self.url and getattr(self, key):
                raise Invalid(f"this is for an attached server. Add its url, or {instead}", key)
        return self


def name_for(args: LlamaArgs) -> str:
    """A name for the profile that these arguments make."""
    kinds = [kind.removeprefix("draft-") for kind in args.draft_kinds()]
    names = ["draft" if kind == "simple" else kind.partition("-")[0] for kind in kinds]
    if args.has(*flags.DRAFTER_SOURCES) and set(names) <= {"ngram"}:
        names.insert(0, "draft")
    name = "-".join(dict.fromkeys(n for n in names if n.isascii() and n.isalnum() and n != OFF))
    return name[:48] or "ngram"


class ModelConfig(_Launch):
    aliases: fields.Aliases = Field(default_factory=list)
    ttl: fields.Ttl = None
    preload: bool = True
    group: fields.Line | None = None  # of the models of a group, one is loaded at a time
    search: bool = False
    profiles: dict[fields.ProfileName, ProfileConfig] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _complete_the_profiles(self) -> Self:
        for name in self.profiles:
            if name != OFF and name.lower() == OFF:
                raise Invalid("write off in lower case", "profiles", name)
        if not self.args and not self.profiles:
            raise Invalid("has nothing to serve. Add args: -m FILE.gguf, or a profile with a url")
        if self.args.drafts():
            self._move_speculation_to_profiles()
        if self._needs_off():
            self.profiles[OFF] = ProfileConfig()
        if OFF in self.profiles and self.profiles[OFF].args.drafts():
            raise Invalid("off runs without speculation. Rename this profile", "profiles", OFF)
        if not any(profile.enabled for profile in self.profiles.values()):
            raise Invalid("every profile is disabled. Enable one, or remove the model", "profiles")
        return self

    def _needs_off(self) -> bool:
        if OFF in self.profiles:
            return False
        launched = [profile for profile in self.profiles.values() if not profile.url]
        if self.args.names_a_model() or not self.profiles:
            return True
        # Where each profile names its own weights, the model's arguments alone cannot run.
        return any(not profile.args.names_a_model() for profile in launched)

    def _move_speculation_to_profiles(self) -> None:
        """Otherwise `off`, the model's arguments alone, would draft."""
        shared, self.args = self.args.speculative(), self.args.non_speculative()
        drafting = [name for name, p in self.profiles.items() if name != OFF and not p.url]
        for name in drafting:
            inherited = {"args": shared + self.profiles[name].args}
            self.profiles[name] = self.profiles[name].model_copy(update=inherited)
        if not drafting:
            name = name_for(shared)
            drafting = [f"{name}-launched" if name in self.profiles else name]
            self.profiles = {drafting[0]: ProfileConfig(args=shared), **self.profiles}
        self._notices.append(
            f"the speculative flags in args apply to {', '.join(drafting)}, and not to off."
        )


class Config(_Section):
    listen: fields.Listen = Address()
    api_keys: fields.ApiKeys = Field(default_factory=list, repr=False)
    api_key_file: fields.FilePath | None = None  # its keys are added to api_keys
    allow_anonymous: bool = False
    allowed_hosts: fields.Hosts = Field(default_factory=list)
    cors_origins: fields.Origins = Field(default_factory=list)
    state_dir: fields.FilePath = Field(
        default_factory=lambda: user_state_path("draftgate", appauthor=False)
    )
    llama_server: fields.Line = "llama-server"
    memory: fields.Budget = "auto"
    models_max: int = Field(default=0, ge=0)  # loaded at once; 0 leaves it to `memory`
    router: bool = False  # every request must name a model, as with llama-server's router
    autoload: bool = True
    rescue: bool = True
    handoff: bool = True
    explore: bool = True
    probe: bool = True
    idle_after: fields.Ttl = 120.0
    max_body_size: fields.PositiveSize = 64 * 2**20
    max_queue: int = Field(default=512, ge=0)
    upload_timeout: fields.PositiveSeconds = 30.0
    heartbeat: fields.PositiveSeconds = 15.0
    tool_call_hold: fields.Seconds = 120.0
    load_timeout: fields.PositiveSeconds = 900.0
    stall_timeout: fields.PositiveSeconds = 60.0
    prefill_timeout: fields.PositiveSeconds = 1800.0
    drain_timeout: fields.Seconds = 30.0
    slot_files_size: fields.Size = 16 * 2**30
    models: dict[fields.ModelName, ModelConfig] = Field(default_factory=dict)
    # Where relative paths start, and where children run. Set by the loader, not by users.
    base_dir: Path = Field(default_factory=Path.cwd)
    _typed: LlamaArgs = PrivateAttr(default_factory=LlamaArgs)
    _notices: list[str] = PrivateAttr(default_factory=list)

    @property
    def notices(self) -> list[str]:
        """What was accepted but is not served quite as written."""
        found = list(self._notices)
        for name, model in self.models.items():
            found += [f"{name}: {notice}" for notice in model._notices]
            if differing := self.answer_differences(name):
                found.append(
                    f"{WARNING}the profiles of {name} differ in {', '.join(differing)}, so an "
                    "answer depends on where it is routed. Give each setting a model of its own."
                )
            for profile, settings in model.profiles.items():
                found += [f"{name}@{profile}: {notice}" for notice in settings._notices]
        return found

    def add_notices(self, notices: list[str]) -> None:
        self._notices += notices

    def note_typed(self, taken_over: LlamaArgs) -> None:
        """Keep the command's own address and key flags, which `for_clients` gives back."""
        self._typed = taken_over

    def only(self, names: list[str]) -> "Config":
        """With just the models that `--model` names, or with all where it names none."""
        owners = {alias: name for name, m in self.models.items() for alias in (name, *m.aliases)}
        for name in names:
            if name not in owners:
                raise ConfigError(f"--model {name}: the models are {', '.join(self.models)}.")
        chosen = {owners[name]: self.models[owners[name]] for name in names or owners}
        return self.model_copy(update={"models": chosen})

    def for_clients(self, model: str) -> LlamaArgs:
        """The flags with which a plain server has this model's names, address and keys."""
        args, own = self._typed, self.models[model].args
        unnamed = own.value("--hf-repo") or Path(own.value("--model") or "").name
        if (names := [model, *self.models[model].aliases]) != [unnamed]:
            args = LlamaArgs(["--alias", ",".join(names)]) + args
        if self.listen.host != Address().host:
            args = args.with_default("--host", self.listen.host)
        if "listen" in self.model_fields_set:
            args = args.with_default("--port", str(self.listen.port))
        if self.api_keys and not args.has("--api-key-file"):
            args = args.with_default("--api-key", ",".join(self.api_keys))
        return args

    def answer_differences(self, model: str) -> list[str]:
        """The flags and variables in which its profiles differ, of those that change answers."""
        profiles = self.models[model].profiles
        names = [name for name, each in profiles.items() if each.enabled and not each.url]
        differing = answers.differing(
            [answers.answer_settings(self.args_of(model, n), self.env_of(model, n)) for n in names]
        )
        has_limit = any(profiles[name].max_context for name in names)
        return [flag for flag in differing if not (has_limit and flag == answers.CONTEXT)]

    def idle_after_of(self, model: str) -> float | None:
        """None where the model gets no idle work."""
        asked = self.models[model].search or "idle_after" in self.model_fields_set
        return self.idle_after if asked and self.explore else None

    def launched(self) -> list[tuple[str, str]]:
        """Model and profile names of each enabled profile that the gateway starts itself."""
        return [
            (name, profile)
            for name, model in self.models.items()
            for profile, settings in model.profiles.items()
            if settings.enabled and not settings.url
        ]

    def args_of(self, model: str, profile: str) -> LlamaArgs:
        return self.models[model].args + self.models[model].profiles[profile].args

    def env_of(self, model: str, profile: str) -> dict[str, str]:
        return self.models[model].env | self.models[model].profiles[profile].env

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.models:
            raise Invalid("name at least one model. `draftgate import` writes a config", "models")
        if self.api_key_file:
            try:
                self.api_keys += fields.read_key_file(self.base_dir / self.api_key_file)
            except ConfigError as error:
                raise Invalid(str(error).removesuffix("."), "api_key_file") from None
        if not (self.listen.is_loopback or self.api_keys or self.allow_anonymous):
            raise Invalid(
                f"{self.listen} is open to the network and there is no key. Set api_keys "
                "(DRAFTGATE_API_KEYS), or allow_anonymous: true to serve anyone",
                "listen",
            )
        self._check_names()
        self.state_dir = self.base_dir / self.state_dir
        return self

    def _check_names(self) -> None:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for alias in model.aliases:
                if owners.setdefault(alias, name) != name:
                    message = f"{alias} already names the model {owners[alias]}. Keep one"
                    raise Invalid(message, "models", name, "aliases")
        for name, owner in owners.items():
            start, _, end = name.rpartition("@")
            if start in owners and end in self.models[owners[start]].profiles:
                raise Invalid(f"{name} reads as a pin of {start}. Rename it", "models", owner)
