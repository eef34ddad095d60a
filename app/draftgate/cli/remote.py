"""The running gateway, as other commands find it and call it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from pydantic import TypeAdapter, ValidationError

from draftgate import loose
from draftgate.config.environment import read_overrides
from draftgate.config.fields import ApiKeys, expand_home
from draftgate.config.load import DEFAULT_PATH, load_config
from draftgate.config.schema import Config
from draftgate.errors import ConfigError, DraftgateError
from draftgate.state.lock import RunningGateway, running_gateways

USUAL_URL = "http://127.0.0.1:8080"
TIMEOUT = 10  # seconds

Url = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The gateway's address. Default: the one that is running."),
]
Key = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="For a gateway that you did not start here."),
]


class Remote:
    """With no arguments, the gateway that this user runs. It needs no key from them."""

    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        running = find_gateways()
        self.address = _root(url or _the_one([gateway.url for gateway in running]))
        self.local = next((each for each in running if _is_at(each, self.address)), None)
        if self.local:  # its key goes to no address but the one that it holds
            self.address, key = _root(self.local.url), key or self.local.key
        self.key = (key or next(iter(_keys_in_environment()), "")).strip()
        if not self.key.isprintable():
            raise ConfigError("the API key holds a line break or another control character")

    @property
    def url(self) -> str:
        return str(self.address).rstrip("/")

    def status(self) -> dict[str, Any]:
        return self.call("status", expected="models")

    def call(self, route: str, expected: str, body: object = None) -> dict[str, Any]:
        """A POST where there is a body, with no limit on its time. `expected` is in the reply."""
        address = self.address.copy_with(path=f"{self.address.path.rstrip('/')}/draftgate/{route}")
        try:
            # The gateway is on this machine or its network, where a proxy would only see the key.
            response = httpx.request(
                "GET" if body is None else "POST",
                address,
                json=body,
                headers={b"Authorization": f"Bearer {self.key}".encode()} if self.key else {},
                timeout=httpx.Timeout(TIMEOUT, read=TIMEOUT if body is None else None),
                trust_env=False,
            )
        except httpx.HTTPError as error:
            fix = "Start the gateway, or give its address with --url."
            raise DraftgateError(f"no answer from {address}: {error}. {fix}") from error
        if response.status_code == httpx.codes.UNAUTHORIZED:
            problem = "refused the key" if self.key else "asks for a key"
            fix = "Set DRAFTGATE_API_KEYS, or give --api-key."
            raise DraftgateError(f"the gateway {problem}. {fix}")
        reply: dict[str, Any] = {}
        with suppress(ValueError):
            reply = loose.mapping(response.json())
        if expected not in reply:
            answered = f"{address} answered {response.status_code}"
            raise DraftgateError(f"{answered}, but not with a gateway's {route}. Check --url.")
        return reply


def find_gateways() -> list[RunningGateway]:
    """Those that this user runs."""
    return next(filter(None, map(running_gateways, state_dirs())), [])


def every_gateway(url: str | None, key: str | None) -> list[Remote]:
    running = [] if url else find_gateways()
    return [Remote(each.url, key) for each in running] or [Remote(url, key)]


def state_dirs() -> list[Path]:
    """That of this folder's config, if there is one, and then the usual one."""
    with suppress(DraftgateError):
        return [load_config(DEFAULT_PATH).state_dir, usual_state_dir()]
    return [usual_state_dir()]


def usual_state_dir() -> Path:
    written = read_overrides(os.environ, [Path.cwd()]).values.get("state_dir")
    usual: Path = Config.model_fields["state_dir"].get_default(call_default_factory=True)
    return Path(expand_home(written)) if written else usual


def serving(gateways: list[Remote], names: list[str]) -> list[tuple[Remote, str]]:
    """Each model that goes by one of the names, or every model, with its gateway."""
    served = [
        (gateway, name, {name, *model["aliases"]})
        for gateway in gateways
        for name, model in gateway.status()["models"].items()
    ]
    for name in names:
        if not any(name in known for _, _, known in served):
            listed = ", ".join(each for _, each, _ in served)
            raise ConfigError(f"There is no model {name!r}. The models are {listed}.")
    return [(gateway, name) for gateway, name, known in served if not names or known & {*names}]


def _the_one(urls: list[str]) -> str:
    if len(urls) > 1 and USUAL_URL not in urls:
        raise ConfigError(f"gateways run at {' and '.join(urls)}. Name one with --url.")
    return urls[0] if len(urls) == 1 else USUAL_URL


def _is_at(gateway: RunningGateway, address: httpx.URL) -> bool:
    own = _root(gateway.url)
    is_loopback = own.host in ("127.0.0.1", "::1")
    return address == own or (is_loopback and address == own.copy_with(host="localhost"))


def _root(url: str) -> httpx.URL:
    """Takes the address as clients are given it, too: with /v1, or without a scheme."""
    text = url.strip()
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ConfigError(f"--url {url!r} is not an address such as http://127.0.0.1:8080")
    root = parsed.path.rstrip("/")
    for ending in ("/v1", "/draftgate", "/draftgate/status"):
        root = root.removesuffix(ending)
    return parsed.copy_with(path=root or "/", userinfo=b"")


def _keys_in_environment() -> list[str]:
    written = read_overrides(os.environ, [Path.cwd()]).values.get("api_keys", [])
    try:
        keys: list[str] = TypeAdapter(ApiKeys).validate_python(written)
    except ValidationError:
        raise ConfigError("DRAFTGATE_API_KEYS: expected keys, separated by commas") from None
    return keys
