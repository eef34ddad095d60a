"""Keep one request from killing every backend, without failing those that merely stood by."""

from collections import OrderedDict

from draftgate.errors import RequestError
from draftgate.pool.queue.lease import Fault, Lease, Ticket

# What each fault says against a request that it met. At 1, the request has had its last try.
BLAME = {Fault.CRASH: 1 / 2, Fault.BROKEN_REPLY: 1 / 3, Fault.KILLED: 1 / 7, Fault.HANDOFF: 0}
WARY_SECONDS = 20.0
QUARANTINE_SECONDS = 600.0
QUARANTINED = 1000


class Suspects:
    def __init__(self) -> None:
        self._quarantine: OrderedDict[int, float] = OrderedDict()

    def admit(self, ticket: Ticket, now: float) -> None:
        """Clients retry a failed request by themselves, and each try would cost two backends."""
        if self._quarantine and self._quarantine.get(_fingerprint(ticket), 0) > now:
            raise _harmful()

    def blame(self, lease: Lease, symptom: str, now: float) -> None:
        """Ready the ticket for another try, or raise RequestError if it has had its last."""
        ticket, death = lease.ticket, lease.death
        fault = death.fault if death else Fault.BROKEN_REPLY
        crashed = fault is Fault.CRASH
        ticket.fail_over_from(lease.backend)
        ticket.blame += BLAME[fault]
        is_first_crash = crashed and not ticket.suspect
        if round(ticket.blame, 6) >= 1 and not is_first_crash:
            if not crashed:
                cause = death.cause if death else symptom
                raise RequestError(502, "backend_failed", f"{lease.backend.label} failed: {cause}.")
            if ticket.match:
                self._quarantine[_fingerprint(ticket)] = now + QUARANTINE_SECONDS
                if len(self._quarantine) > QUARANTINED:
                    self._quarantine.popitem(last=False)
            raise _harmful()
        if crashed:
            ticket.suspect, ticket.wary_until = True, now + WARY_SECONDS

    def clear(self) -> None:
        self._quarantine.clear()


def _fingerprint(ticket: Ticket) -> int:
    marks = ticket.match.marks[:1] if ticket.match else None
    return hash((ticket.model.name, ticket.situation.pin, marks))


def _harmful() -> RequestError:
    return RequestError(
        422,
        "request_crashes_backend",
        "A backend crashed or hung twice while it ran this request, so it is refused for "
        "10 minutes. Change the request; `draftgate status` gives the backends' last errors.",
    )
