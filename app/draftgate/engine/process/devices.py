"""The devices that a llama-server binary can offload to, those of RPC servers included."""

import asyncio
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import psutil

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.binary import Program, run_binary
from draftgate.errors import DraftgateError

# Seconds. An RPC server that has a client answers no other until that one has gone.
PEER_TIMEOUT = 10
CONNECT_TIMEOUT = 3
REMOTE = "rpc:"

_LISTED = re.compile(r"^ *(?:.*- )?(\w+) *: (.*) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)\s*$")
_INVALID = re.compile(r"invalid device: (\w+)")
_UNREACHABLE = re.compile(r"Failed to connect to (\S+:\d{1,5})\s*$")


@dataclass(frozen=True, slots=True)
class ListedDevice:
    label: str  # as `--device` takes it, such as `CUDA0` or `RPC1`
    description: str
    total: int  # bytes
    free: int

    @property
    def peer(self) -> str:
        """The address of its RPC server, or "" for a device of this machine."""
        return self.description if is_remote(self.label) else ""


def is_remote(label: str) -> bool:
    return label.upper().startswith("RPC")


def peers_of(args: LlamaArgs) -> tuple[str, ...]:
    """The addresses of the RPC servers that a process connects to, whether it uses them or not."""
    return tuple(dict.fromkeys(filter(None, ",".join(args.values("--rpc")).split(","))))


def list_devices(
    program: Program, env: Mapping[str, str], peers: Sequence[str] = ()
) -> list[ListedDevice]:
    """Blocks. Empty where the binary gives no answer, as when one of `peers` has a client."""
    tokens = ["--rpc", ",".join(peers)] * bool(peers) + ["--list-devices"]
    try:
        _, output = run_binary(program, tokens, env, timeout=PEER_TIMEOUT if peers else None)
    except DraftgateError:
        return []
    return listed_devices(output.splitlines())


def listed_devices(lines: Iterable[str]) -> list[ListedDevice]:
    """From `--list-devices`, or from the same list at the top of a load's log."""
    matches = (_LISTED.match(line) for line in lines if "MiB free)" in line)
    devices = (ListedDevice(m[1], m[2], int(m[3]) << 20, int(m[4]) << 20) for m in matches if m)
    return [device for device in devices if device.total and device.label != "CPU"]


async def silent_peers(peers: Sequence[str]) -> list[str]:
    """The RPC servers that take no connection. One that has a client still queues another."""

    async def is_silent(peer: str) -> bool:
        host, _, port = peer.rpartition(":")
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                _, writer = await asyncio.open_connection(host, int(port))
        except (OSError, ValueError, OverflowError):
            return True
        writer.close()
        return False

    return list(compress(peers, await asyncio.gather(*map(is_silent, peers))))


def unreachable_peers(lines: Iterable[str]) -> list[str]:
    """The RPC servers that a load went on without."""
    return list(dict.fromkeys(m[1] for line in lines if (m := _UNREACHABLE.search(line))))


def absent_devices(lines: Sequence[str], known: Container[str]) -> list[str]:
    """The devices that a load's log misses. A name that is not `known` may just be misspelt."""
    refused = [m[1] for line in lines if (m := _INVALID.search(line)) and m[1] in known]
    return [REMOTE + peer for peer in unreachable_peers(lines)] or refused


def family_of(pid: int) -> list[psutil.Process]:
    """A process and its descendants, as the binary may be a script that starts the real server."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except (psutil.Error, OSError):
        return []


def departed_peers(pid: int, peers: Sequence[str]) -> list[str]:
    """The RPC servers that have hung up, which llama-server notices only at a request. Blocks."""
    closed = set()
    with suppress(psutil.Error):
        for member in family_of(pid):
            links = member.net_connections("tcp")
            closed |= {c.raddr for c in links if c.raddr and c.status == psutil.CONN_CLOSE_WAIT}
    ports = {peer.rpartition(":")[2] for peer in peers}
    return [f"{host}:{port}" for host, port in sorted(closed) if str(port) in ports]
