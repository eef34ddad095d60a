"""Who may use the gateway: keys, and without them only programs on this machine."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from draftgate.api.errors import Headers
from draftgate.config.schema import Config
from draftgate.errors import RequestError

_FORWARDING = frozenset(
    {
        *("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
        *("x-forwarded-port", "x-forwarded-server", "x-forwarded-scheme", "x-original-host"),
        *("x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip", "cf-ray"),
        *("tailscale-user-login", "tailscale-funnel-request"),
    }
)
_EXPOSED = b"x-draftgate-profile, x-draftgate-reason, x-request-id, retry-after"


class Guard:
    def __init__(self, config: Config) -> None:
        self.config = config
        # Digests have one length, so that a comparison takes one time.
        self._keys = [_digest(key.encode()) for key in config.api_keys]

    def admit(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError."""
        if not self._keys:
            self._admit_keyless(headers)
        elif not self.has_key(headers):
            message = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key`."
            raise RequestError(401, "invalid_api_key", message)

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
        if origin is None or not self._is_listed(origin):
            return []
        return [
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]

    def preflight(self, headers: Mapping[str, str]) -> Headers:
        if not self._is_listed(headers.get("origin", "")):
            raise _foreign_origin()
        asked = headers.get("access-control-request-headers", "").encode("latin-1")
        return [
            (b"access-control-allow-methods", b"GET, POST"),
            (b"access-control-allow-headers", asked or b"authorization, content-type"),
            (b"access-control-max-age", b"600"),
        ]

    def _is_listed(self, origin: str) -> bool:
        listed = self.config.cors_origins
        return bool(origin) and ("*" in listed or origin.lower() in listed)

    def _admit_keyless(self, headers: Mapping[str, str]) -> None:
        config, address = self.config, headers.get("host", "localhost").lower()
        host, is_address, is_local = _read_host(address[:300])
        if not (
            is_local or host in config.allowed_hosts or (is_address and config.allow_anonymous)
        ):
            raise RequestError(
                403,
                "host_not_allowed",
                f"This gateway has no key, so it does not answer to the host {host!r}. "
                "Set api_keys, or add the name to allowed_hosts.",
            )
        if not config.allow_anonymous and not _FORWARDING.isdisjoint(headers):
            raise RequestError(
                403,
                "forwarded_request",
                "This gateway has no key, so it does not answer through a proxy or a tunnel. "
                "Set api_keys, or allow_anonymous: true to serve anyone.",
            )
        origin = headers.get("origin")
        if origin is None:
            # A page can make a browser GET a URL without saying where it comes from.
            cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if cross_site and headers.get("sec-fetch-dest") != "document":
                raise _foreign_origin()
        elif origin.lower().partition("://")[2] != address and not self._is_listed(origin):
            raise _foreign_origin()


@lru_cache(maxsize=64)
def _read_host(address: str) -> tuple[str, bool, bool]:
    """The name in a Host header, whether it is an IP address, and whether it is this machine."""
    host = address[1:].partition("]")[0] if address.startswith("[") else address.partition(":")[0]
    host = host.removesuffix(".")
    try:
        return host, True, ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host, False, host == "localhost" or host.endswith(".localhost")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _foreign_origin() -> RequestError:
    message = "A web page on another origin may not use this gateway. Add it to cors_origins."
    return RequestError(403, "origin_not_allowed", message)
