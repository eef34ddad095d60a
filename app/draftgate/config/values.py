"""Sizes, times, addresses and argument strings, as people write them. Bad ones raise ValueError."""

import ipaddress
import math
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

_QUANTITY = re.compile(r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,19}(?:\.\d{1,20})?|\.\d{1,20})\s*([a-z]*)")
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TOKENS = {"": 1, "k": 1024, "m": 1024**2}
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for unit in units.split()
} | {"": 1}
_HOST_NAME = re.compile(r"[\w]([\w.-]{0,251}[\w.])?", re.ASCII)


def _quantity(value: Any, units: dict[str, int] | dict[str, float], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if math.isfinite(value) and value >= 0:
            return value
    elif isinstance(value, str):
        match = _QUANTITY.fullmatch(value.strip().lower())
        # 1,500 GB is 1500 to some and 1.5 to others.
        if match and match[2] in units and not ("," in match[1] and match[2]):
            digits = re.sub("[,_]", "", match[1])
            return (float(digits) if "." in digits else int(digits)) * units[match[2]]
    raise ValueError(f"expected {expected}")


def parse_size(value: Any) -> int:
    """Bytes. GB counts in thousands; GiB and a bare G count in 1024s."""
    return round(_quantity(value, _BYTES, "a size such as 24GiB, 24 GB or 512M"))


def parse_context(value: Any) -> int:
    expected = "a number of tokens such as 4096 or 4k"
    tokens = _quantity(value, _TOKENS, expected)
    if tokens < 1 or tokens != int(tokens):
        raise ValueError(f"expected {expected}")
    return int(tokens)


def parse_seconds(value: Any) -> float:
    compound = isinstance(value, str) and re.fullmatch(r"(\d{1,9} ?[dhms] ?){2,4}", value)
    parts = re.findall(r"\d+ ?[dhms]", value) if compound else [value]
    expected = "a time such as 90, 90s, 5m or 1h30m"
    return float(sum(_quantity(part, _SECONDS, expected) for part in parts))


def parse_share(value: Any) -> float:
    expected = "a share from 0 to 1, such as 0.4 or 40%"
    percent = isinstance(value, str) and value.strip().endswith("%")
    share = _quantity(value.strip()[:-1] if percent else value, {"": 1}, expected)
    if share > (100 if percent else 1):
        raise ValueError(f"expected {expected}")
    return share / (100 if percent else 1)


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"  # or several, with commas between
    port: int = 8080

    @property
    def hosts(self) -> list[str]:
        return self.host.split(",")

    @property
    def is_loopback(self) -> bool:
        return all(map(_is_loopback, self.hosts))

    def __str__(self) -> str:
        hosts = (f"[{host}]" if ":" in host else host for host in self.hosts)
        return f"{','.join(hosts)}:{self.port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_hosts(text: str) -> str:
    return ",".join(dict.fromkeys(map(parse_host, text.split(","))))


def parse_host(text: str) -> str:
    host = text.strip().lower().removeprefix("[").removesuffix("]")
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        if _HOST_NAME.fullmatch(host) and not host.replace(".", "").isdigit():
            return host
    raise ValueError("expected a host name or an IP address")


def parse_port(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,5}", text.strip()) and int(text) <= 65535:
        return int(text)
    raise ValueError("expected a port from 0 to 65535")


def parse_address(value: Any) -> Address:
    """HOST:PORT, or a port alone, which is on loopback."""
    if isinstance(value, Address):
        return value
    text = str(value).strip().removeprefix("http://").removesuffix("/")
    host, colon, port = text.rpartition(":")
    try:
        if any(":" in one and not one.strip().startswith("[") for one in host.split(",")):
            raise ValueError
        return Address(parse_hosts(host) if colon else Address().host, parse_port(port))
    except ValueError:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080") from None


def parse_server_url(text: str) -> str:
    """A server's root. Its OpenAI base URL, which ends in /v1, means the same."""
    try:
        parts = urlsplit(text.strip())
        parse_host(parts.hostname or "")
        sound = parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        sound = False
    if not sound or parts.query or parts.fragment or " " in parts.path:
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise ValueError("a URL is shown in logs, so it holds no password. Use api_key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


_PIECE = re.compile(
    r"""(?P<gap>(?:\s|(?<!\S)[\\`^](?=\s|\Z))+)
      | '(?P<single>[^']*)'
      | "(?P<double>(?:\\"|[^"])*)"
      | \\(?P<escaped>["' ])
      | (?P<plain>[^\s"'\\]+|\\)""",
    re.VERBOSE,
)


def split_arguments(text: str) -> list[str]:
    """Split at spaces, with quotes as in a shell, but keep the backslashes of Windows paths."""
    words: list[str] = []
    word: list[str] = []
    position, windows_path = 0, False
    while position < len(text):
        if text[position] == "#" and not word:
            position = (text + "\n").index("\n", position)
            continue
        piece = _PIECE.match(text, position)
        if piece is None:
            raise ValueError("a quote is never closed. Close it, or write args as a list")
        position, kind = piece.end(), piece.lastgroup or ""
        ends_a_folder = piece[0] == "\\ " and windows_path
        if ends_a_folder:
            word.append("\\")
        if kind == "gap" or ends_a_folder:
            words += ["".join(word)] if word else []
            word, windows_path = [], False
        else:
            word.append(piece[kind].replace('\\"', '"') if kind == "double" else piece[kind])
            windows_path |= piece[0] == "\\"
    return [*words, "".join(word)] if word else words
