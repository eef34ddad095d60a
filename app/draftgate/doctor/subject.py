"""One launched profile, with all that can be learned of it without starting it."""

from dataclasses import dataclass, field
from pathlib import Path

from draftgate.config.files import binary_of, missing_files
from draftgate.config.schema import Config, ProfileConfig
from draftgate.doctor.findings import Finding, error, from_message, note
from draftgate.engine.args.launch import Launch, kept_from_backends
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.translation import translate
from draftgate.engine.dialects import Dialect, dialect_of_binary
from draftgate.engine.files.gguf import Gguf, GgufError, read_gguf
from draftgate.engine.files.hub import with_cached_files
from draftgate.engine.process.binary import BinaryInfo, Program, inspect_binary
from draftgate.errors import ConfigError, DraftgateError

MISSING = ("missing-binary", "missing-file")
_DONE_AT_LAUNCH = "None is needed: draftgate does it at launch."


@dataclass
class Subject:
    model: str
    name: str
    settings: ProfileConfig
    cwd: Path
    env: dict[str, str] = field(repr=False)
    written: LlamaArgs
    args: LlamaArgs  # translated for the binary
    binary: Program | None = None  # None: missing, or it cannot run
    info: BinaryInfo = field(default_factory=BinaryInfo)
    target: Gguf | None = None
    drafter: Gguf | None = None
    findings: list[Finding] = field(default_factory=list)  # made while gathering the rest

    @property
    def label(self) -> str:
        return f"{self.model}@{self.name}"

    @property
    def dialect(self) -> Dialect:
        return dialect_of_binary(self.info)

    @property
    def launch(self) -> Launch | None:
        if self.binary is None:
            return None
        return Launch(self.binary, self.args, self.env, self.cwd, self.info)

    @property
    def is_complete(self) -> bool:
        return not any(finding.code in MISSING for finding in self.findings)


def gather(config: Config, model: str, name: str) -> Subject:
    args, settings = config.args_of(model, name), config.models[model].profiles[name]
    env = config.env_of(model, name)
    subject = Subject(model, name, settings, config.base_dir, env, written=args, args=args)
    try:
        binary = binary_of(config, model, name)
        subject.info, subject.binary = inspect_binary(binary, subject.env), binary
    except DraftgateError as fault:
        code = "missing-binary" if isinstance(fault, ConfigError) else "broken-binary"
        subject.findings.append(from_message(code, str(fault), "Set llama_server to another."))
    subject.args, notices = translate(args, subject.info, config.base_dir, subject.env)
    subject.findings += [
        *(error("missing-file", cause, fix) for cause, fix in missing_files(config, model, name)),
        *(note("translated-flag", notice, _DONE_AT_LAUNCH) for notice in notices),
        *(note("notice", notice) for notice in kept_from_backends(subject.args)),
    ]
    subject.target, subject.drafter = _header(subject, "--model"), _header(subject, "--model-draft")
    _header(subject, "--mmproj")
    return subject


def _header(subject: Subject, flag: str) -> Gguf | None:
    for _, name in with_cached_files(subject.args, subject.env).inputs(flag):
        try:
            is_there = (subject.cwd / name).is_file()
            return read_gguf(subject.cwd / name) if is_there else None
        except GgufError as fault:
            subject.findings.append(from_message("damaged-file", str(fault), "Download it again."))
        except OSError:
            break  # already reported as missing
    return None
