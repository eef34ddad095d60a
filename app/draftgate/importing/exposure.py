"""Keeps an import from being more open than its source."""

import ipaddress
from collections.abc import Sequence
from dataclasses import replace

from draftgate.config.schema import Address
from draftgate.config.server_command import ServerCommand


def no_more_open(
    commands: Sequence[ServerCommand], *, is_certain: bool
) -> tuple[list[ServerCommand], list[str]]:
    """One address and one set of keys serve every model, so the narrowest address is taken."""
    hosts = [command.host or Address().host for command in commands]
    keys = {frozenset((*c.keys, *c.key_files)) for c in commands} - {frozenset()}
    open_hosts = [host for host in dict.fromkeys(hosts) if not Address(host).is_loopback]
    notices = []
    if len(keys) > 1:
        notices.append("warning: the commands have different keys. Each now opens every model.")
    elif keys and not all(command.keys or command.key_files for command in commands):
        notices.append("only some commands have a key. Every model now needs it.")
    if not open_hosts:
        return list(commands), notices
    shared = next((h for h in open_hosts if all(_covers(host, h) for host in hosts)), None)
    if not is_certain:
        shared, cause = None, "what could not be read may hold a key or an address"
    elif len(keys) > 1:
        shared, cause = None, "each key was for some models only"
    else:
        cause = "not every command listened there"
    host = shared or Address().host
    if wider := [other for other in open_hosts if other != host]:
        notices.append(
            f"warning: it listens on {host}, not on {wider[0]}, since {cause}. "
            "To open it, check api_keys and change listen."
        )
    return [replace(c, host=host) if c.host in wider else c for c in commands], notices


def _covers(host: str, other: str) -> bool:
    """Whether a server on `host` could be reached wherever one on `other` can."""
    hosts = Address(host).hosts
    return all(one in hosts or _wildcard_of(one) in hosts for one in Address(other).hosts)


def _wildcard_of(host: str) -> str | None:
    try:
        return "::" if ipaddress.ip_address(host).version == 6 else "0.0.0.0"
    except ValueError:
        return None
