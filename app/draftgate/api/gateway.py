"""What every route shares."""

from dataclasses import dataclass, field

from draftgate import clock
from draftgate.api.client import Client
from draftgate.idle.worker import IdleWork
from draftgate.pool.pool import Pool
from draftgate.telemetry.metrics import Metrics
from draftgate.telemetry.requests import RequestLog


@dataclass(slots=True)
class Gateway:
    pool: Pool
    idle: IdleWork
    metrics: Metrics
    requests: RequestLog
    clients: set[Client] = field(default_factory=set)  # whose requests are under way
    draining: bool = False
    started: float = field(default_factory=clock.now)
