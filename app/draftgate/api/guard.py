"""Who may use the gateway: keys, and without them only programs on this machine."""

import hashlib
import hmac
import ipaddress
import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from draftgate.api.errors import Headers
from draftgate.config.fields import LOOPBACK_ORIGINS
from draftgate.config.schema import Config
from draftgate.errors import RequestError
from draftgate.state.lock import OWNER_KEY

log = logging.getLogger(__name__)

LOGGED_OF_A_KIND = 8
# No public site can own such a name, so none can point it at this machine.
_PRIVATE_ENDINGS = (".local", ".lan", ".internal", ".home.arpa")
_FORWARDING = frozenset(
    {
        *("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
        *("x-forwarded-port", "x-forwarded-server", "x-forwarded-scheme", "x-original-host"),
        *("x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip", "cf-ray"),
        *("tailscale-user-login", "tailscale-funnel-request"),
    }
)
_PLAIN_ADDRESS = re.compile(r"[a-z0-9.:/_\[\]-]{1,253}")
_ANONYMOUS_SETTING = "DRAFTGATE_ALLOW_ANONYMOUS=true"
_ANONYMOUS = f"To allow it: {_ANONYMOUS_SETTING}"
_EXPOSED = b"x-draftgate-profile, x-draftgate-reason, x-request-id, retry-after"


class Guard:
    def __init__(self, config: Config) -> None:
        self.config = config
        # Digests have one length, so that a comparison takes one time.
        keys = [*config.api_keys, OWNER_KEY] if config.api_keys else []
        self._keys = [_digest(key.encode()) for key in keys]
        self._logged: dict[str, set[str]] = {}

    def admit(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError."""
        if not self._keys:
            self._admit_keyless(headers)
        elif not self.has_key(headers):
            message = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key`."
            raise self._refusal(401, "invalid_api_key", message, "Give it one of api_keys.")

    def admit_to_control(self, headers: Mapping[str, str]) -> None:
        """A page that may merely use the models may not stop them."""
        origin = headers.get("origin", "").lower()
        is_own = headers.get("sec-fetch-site") == "same-origin" or _is_own(origin, headers)
        if origin and not is_own and origin not in self.config.cors_origins:
            raise self._foreign_origin(origin)

    def admit_to_page(self, headers: Mapping[str, str]) -> None:
        """A browser cannot send a key for a page, and a page holds no data."""
        if not self._keys:
            self._admit_keyless(headers)

    def has_key(self, headers: Mapping[str, str]) -> bool:
        """True also where none is needed."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(key.encode("latin-1").strip()) for key in offered if key]
        matches = [hmac.compare_digest(given, key) for given in digests for key in self._keys]
        return any(matches) or not self._keys

    def cors_headers(self, headers: Mapping[str, str]) -> Headers:
        origin = headers.get("origin")
        if origin is None or not self._is_allowed(origin):
            return []
        return [
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]

    def preflight(self, headers: Mapping[str, str]) -> Headers:
        if not self._is_allowed(origin := headers.get("origin", "")):
            raise self._foreign_origin(origin)
        asked = headers.get("access-control-request-headers", "").encode("latin-1")
        return [
            (b"access-control-allow-methods", b"GET, POST"),
            (b"access-control-allow-headers", asked or b"authorization, content-type"),
            (b"access-control-max-age", b"600"),
        ]

    def _is_allowed(self, origin: str) -> bool:
        listed, (scheme, _, address) = self.config.cors_origins, origin.lower().partition("://")
        is_local = scheme in ("http", "https") and _read_host(address[:300]).is_local
        if is_local and (self.config.allow_anonymous or LOOPBACK_ORIGINS in listed):
            return True
        return (bool(origin) and "*" in listed) or (bool(address) and origin.lower() in listed)

    def _admit_keyless(self, headers: Mapping[str, str]) -> None:
        config, host = self.config, _read_host(headers.get("host", "localhost").lower()[:300])
        is_welcome = host.is_private and config.allow_anonymous
        is_proxied = not config.allow_anonymous and not _FORWARDING.isdisjoint(headers)
        if not (host.is_local or is_welcome or host.name in config.allowed_hosts):
            remedy = _setting("allowed_hosts", config.allowed_hosts, host.name)
            if is_proxied:
                remedy = _ANONYMOUS if host.is_private else f"{remedy} Also {_ANONYMOUS_SETTING}"
            raise self._refusal(
                403,
                "host_not_allowed",
                f"This gateway has no key, so it does not answer to the host {host.name!r}. "
                "Set api_keys, or add the name to allowed_hosts.",
                remedy,
            )
        if is_proxied:
            raise self._refusal(
                403,
                "forwarded_request",
                "This gateway has no key, so it does not answer through a proxy or a tunnel. "
                "Set api_keys, or allow_anonymous: true to serve anyone.",
                _ANONYMOUS,
            )
        origin = headers.get("origin")
        if origin is None:
            # A page can make a browser GET a URL without saying where it comes from.
            cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if cross_site and headers.get("sec-fetch-dest") != "document":
                raise self._foreign_origin("")
        elif not (_is_own(origin, headers) or self._is_allowed(origin)):
            raise self._foreign_origin(origin)

    def _foreign_origin(self, origin: str) -> RequestError:
        message = "A web page on another origin may not use this gateway. Add it to cors_origins."
        listed = self.config.cors_origins
        remedy = _setting("cors_origins", listed, origin.lower() if "://" in origin else "")
        return self._refusal(403, "origin_not_allowed", message, remedy)

    def _refusal(self, status: int, code: str, message: str, remedy: str) -> RequestError:
        """Many clients show no error, so the log says it too: once, and a flood not at all."""
        logged = self._logged.setdefault(code, set())
        if remedy not in logged and len(logged) < LOGGED_OF_A_KIND:
            logged.add(remedy)
            log.warning("A request was refused (%s). %s", code, remedy)
        return RequestError(status, code, message)


def _setting(key: str, listed: Sequence[str], value: str) -> str:
    """The value is a stranger's text, and the line is one that people paste into a shell."""
    if not _PLAIN_ADDRESS.fullmatch(value):
        return f"It names nothing that {key} could list."
    whole = shlex.quote(",".join([*listed, value]))  # the variable replaces the list
    return f"To allow it: DRAFTGATE_{key.upper()}={whole}, or {key} in the config."


def _is_own(origin: str, headers: Mapping[str, str]) -> bool:
    return origin.lower().partition("://")[2] == headers.get("host", "localhost").lower()


class _Host(NamedTuple):
    name: str
    is_private: bool
    is_local: bool


@lru_cache(maxsize=64)
def _read_host(address: str) -> _Host:
    written = (
        address[1:].partition("]")[0] if address.startswith("[") else address.partition(":")[0]
    )
    name = written.removesuffix(".")
    try:
        return _Host(name, True, ipaddress.ip_address(name).is_loopback)
    except ValueError:
        # With a final dot, one label is a top-level domain.
        is_private = bool(name) and ("." not in written or name.endswith(_PRIVATE_ENDINGS))
        return _Host(name, is_private, name == "localhost" or name.endswith(".localhost"))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
