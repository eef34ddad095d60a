"""The types of the config's values: how each is read and what it refuses."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from draftgate.config import values
from draftgate.config.text import read_text
from draftgate.engine.args import flags
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.errors import ConfigError

MAX_NAME = 256
_PROFILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+-]{0,63}")
_KEY = re.compile(r"[!-~]([ -~]{0,1022}[!-~])?")
_TYPOGRAPHIC_DASH = re.compile(r"^[-‐‑‒–—―−]+(?=[A-Za-z][\w.‐‑-]*(=|$))")
LOOPBACK_ORIGINS = "localhost"  # in cors_origins, as in llama-server: any page on this machine


def _text(value: Any) -> str:
    if isinstance(value, dict | list) or value is None:
        raise ValueError("expected text. Put it in quotes if it holds ': ' or starts with { or [")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if "\0" in text:
        raise ValueError("holds a NUL character. Remove it")
    return text


def _line(value: Any) -> str:
    text = _text(value).strip()
    if not text or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise ValueError("expected one line of text. Put Windows paths in single quotes")
    return text


def as_list(value: Any) -> Any:
    """A list, or its items with commas between, as a variable holds them."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def expand_home(path: str) -> str:
    if not re.match(r"~([/\\]|$)", path):
        return path
    try:
        return str(Path.home()) + path[1:]
    except RuntimeError:
        return path


def plain_dashes(token: str) -> str:
    """Undo a word processor's dashes in a flag: it writes one long dash for two hyphens."""
    match = _TYPOGRAPHIC_DASH.match(token)
    if match is None:
        return token
    name, equals, value = token[match.end() :].partition("=")
    name = re.sub("[‐‑]", "-", name)
    dashes = match[0]
    if dashes.strip("-"):
        is_short = f"-{name}" in flags.spellings(f"-{name}") and name != "fit"
        dashes = "-" if is_short and flags.canonical(f"-{name}").startswith("--") else "--"
    return dashes + name + equals + value


def plain_args(tokens: Iterable[str]) -> LlamaArgs:
    return LlamaArgs(map(plain_dashes, tokens))


def read_args(value: Any) -> LlamaArgs:
    if isinstance(value, LlamaArgs):
        return _with_home(value)
    if isinstance(value, list | tuple):
        args = plain_args(token for item in value for token in _list_item(_text(item)))
    else:
        args = plain_args(values.split_arguments(_text(value)))
    if args and not args.options[0].flag:
        raise ValueError(
            "must start with a flag, such as -m. The binary goes in llama_server, "
            "and variables in env"
        )
    return _with_home(args)


def _list_item(item: str) -> list[str]:
    """An item is one argument, but `- -c 4096` can only mean two."""
    flag, _, rest = item.partition(" ")
    has_value = rest and flags.looks_like_flag(flag) and flags.canonical(flag).startswith("--")
    return values.split_arguments(item) if has_value else [item]


def _with_home(args: LlamaArgs) -> LlamaArgs:
    """Expand ~ in paths, as no shell will."""
    return LlamaArgs.of(
        Option(option.flag, tuple(map(expand_home, option.values)))
        if option.name in flags.PATHS
        else option
        for option in args.options
    )


def _model_name(value: Any) -> str:
    name = _line(value)
    if len(name) > MAX_NAME:
        raise ValueError(f"a name has at most {MAX_NAME} characters. Shorten it")
    return name


def _profile_name(value: Any) -> str:
    name = _text(value)
    if not _PROFILE_NAME.fullmatch(name):
        raise ValueError(
            "a profile's name goes into headers and MODEL@PROFILE pins. "
            "Use up to 64 ASCII letters, digits and . _ + -"
        )
    return name


def read_key(value: Any) -> str:
    key = _text(value).strip()
    if not _KEY.fullmatch(key):
        raise ValueError("a key is sent in a header. Use 1 to 1024 printable ASCII characters")
    return key


def read_key_file(path: Path) -> list[str]:
    keys = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # A comment taken for a key would be one that anyone can guess.
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                keys.append(read_key(line))
            except ValueError as error:
                raise ConfigError(f"{path}:{number}: {error}.") from None
    if not keys:
        raise ConfigError(f"{path} holds no key. Put one key on each line.")
    return keys


def _variable_name(value: Any) -> str:
    name = _line(value)
    if "=" in name:
        raise ValueError("a variable's name holds no =. Write NAME: value")
    return name


def _variables(value: Any) -> Any:
    """A mapping, or Compose's list of NAME=value."""
    if isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value):
        return dict(item.split("=", 1) for item in value)
    if isinstance(value, dict):
        return {name: "" if item is None else item for name, item in value.items()}
    return value


def _allowed_host(value: Any) -> str:
    text = _line(value)
    if "*" in text:
        raise ValueError("wildcards are not supported. List each host name, or set api_keys")
    bare_ipv6 = text.count(":") > 1 and "[" not in text and "//" not in text
    try:
        host = text if bare_ipv6 else urlsplit(text if "//" in text else f"//{text}").hostname
    except ValueError:
        host = None
    return values.parse_host(host or "")


def read_origin(value: Any) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    text = _line(value).lower().removesuffix("/")
    is_origin = re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*@?#]+", text)
    if not is_origin and text not in ("*", LOOPBACK_ORIGINS):
        raise ValueError("expected an origin such as https://chat.example.com, with no path")
    return text.removesuffix(":443" if text.startswith("https:") else ":80")


def _memory_size(value: Any) -> int:
    size = values.parse_size(value)
    if 0 < size < 1024 and not str(value).rstrip()[-1].isalpha():
        raise ValueError(f"a number alone counts bytes. Add a unit, as in {value}GiB")
    return size


def _memory(value: Any) -> int | dict[str, int]:
    if not isinstance(value, dict):
        return _memory_size(value)
    return {_line(device): _memory_size(size) for device, size in value.items()}


def _budget(value: Any) -> int | dict[str, int] | Literal["auto"]:
    return "auto" if str(value).strip().lower() == "auto" else _memory(value)


def _positive(number: float) -> float:
    if number <= 0:
        raise ValueError("must be above zero")
    return number


def _ttl(value: Any) -> float | None:
    if value is None or str(value).strip().lower() == "never":
        return None
    if (seconds := values.parse_seconds(value)) == 0:
        raise ValueError("0 could mean at once or never. Write a time such as 1s, or never")
    return seconds


def _turns(value: Any) -> str:
    word = re.sub("^follow[ _]?up$", "follow-up", str(value).strip().lower())
    if word not in ("first", "follow-up", "any"):
        raise ValueError("expected first, follow-up or any")
    return word


Line = Annotated[str, PlainValidator(_line)]
FilePath = Annotated[Path, PlainValidator(lambda value: Path(expand_home(_line(value))))]
Args = Annotated[LlamaArgs, PlainValidator(read_args)]
Variables = Annotated[
    dict[Annotated[str, PlainValidator(_variable_name)], Annotated[str, PlainValidator(_text)]],
    BeforeValidator(_variables),
]
ModelName = Annotated[str, PlainValidator(_model_name)]
ProfileName = Annotated[str, PlainValidator(_profile_name)]
Aliases = Annotated[list[ModelName], BeforeValidator(as_list)]
ApiKey = Annotated[str, PlainValidator(read_key)]
ApiKeys = Annotated[list[ApiKey], BeforeValidator(as_list)]
Hosts = Annotated[list[Annotated[str, PlainValidator(_allowed_host)]], BeforeValidator(as_list)]
Origins = Annotated[list[Annotated[str, PlainValidator(read_origin)]], BeforeValidator(as_list)]
Listen = Annotated[values.Address, PlainValidator(values.parse_address)]
ServerUrl = Annotated[str, PlainValidator(lambda value: values.parse_server_url(_line(value)))]
Size = Annotated[int, PlainValidator(values.parse_size)]
PositiveSize = Annotated[Size, AfterValidator(_positive)]
Memory = Annotated[int | dict[str, int], PlainValidator(_memory)]
Budget = Annotated[Literal["auto"] | int | dict[str, int], PlainValidator(_budget)]
Context = Annotated[int, PlainValidator(values.parse_context)]
Seconds = Annotated[float, PlainValidator(values.parse_seconds)]
PositiveSeconds = Annotated[Seconds, AfterValidator(_positive)]
Ttl = Annotated[float | None, PlainValidator(_ttl)]
Share = Annotated[float, PlainValidator(values.parse_share)]
Turns = Annotated[Literal["first", "follow-up", "any"], PlainValidator(_turns)]
