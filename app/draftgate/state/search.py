"""What the search and the audit keep across a restart: numbers, and candidates' keys."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from draftgate.state.base import Amount, Count, Positive, Stored

Kind = tuple[Count, Count, Count]  # of a request: its band of context, content, band of streams


class Side(Stored):
    """How one config did in a comparison: the mean of its two passes."""

    paces: list[Positive]  # seconds a token, for each request
    read_pace: Amount  # seconds a prompt token
    seconds: Amount  # of decode; this and the next are sums over the requests
    steps: Amount
    drafted: Amount
    accepted: Amount


class Comparison(Stored):
    """One candidate beside the user's command, on the same requests in one idle spell."""

    candidate: str
    round: Count  # comparisons of one round share their requests
    held_out: bool  # its requests played no part in choosing the candidate
    places: list[Count] = Field(min_length=1)  # of each request in the round
    conversations: list[int]
    tokens: list[Positive]  # of each live answer
    own: Side
    command: Side
    drift: Amount  # in the log of time: how far a side's two passes were apart

    @model_validator(mode="after")
    def _has_every_request_once(self) -> Self:
        lists = (self.conversations, self.tokens, self.own.paces, self.command.paces)
        if any(len(each) != len(self.places) for each in lists):
            raise ValueError("its lists differ in length")
        return self


class SearchState(Stored):
    winner: str
    has_measured: bool = True
    comparisons: list[Comparison] = Field(default=[], max_length=1000)
    kinds: set[Kind] = set()  # that have been replayed
    dropped: dict[str, str] = {}  # with the reason; only what a restart would not mend
    checked: dict[str, str | None] = {}  # what is wrong with each one's answers, if anything
    reading: Amount = 0.0  # prompt tokens that the traffic reads for each token generated
    on_stand_ins: bool = False
    estimates: dict[str, Positive] = {}  # speed-ups over the command, from `EstimatedSearch`


class EstimatedSearch(Stored):
    """The field `search` of release e158e6f, whose figures were chained across idle spells."""

    winner: str
    times: dict[str, tuple[tuple[Positive]]]

    def migrated(self, command: str) -> SearchState:
        """Its winner serves on until it has been measured again, unless it was behind."""
        times = {key: time for key, ((time,),) in self.times.items()}
        ratios = {key: times[command] / time for key, time in times.items() if command in times}
        winner = self.winner if ratios.get(self.winner, 1) >= 1 else command
        return SearchState(winner=winner, estimates=ratios)


class GainState(Stored):
    """Sums over the requests in the verdict. Times are seconds."""

    served: Amount = 0.0  # without the waits
    reference: Amount = 0.0  # what the user's command would have taken
    variance: Amount = 0.0  # of `reference`, from sampling
    elsewhere: Amount = 0.0  # the part of `reference` that audits gave
    waited: Amount = 0.0  # because of the gateway; pending requests' waits included
    requests: Count = 0
    has_compared: bool = False  # anything with the command; until then there is no ratio
    audited: Count = 0
    estimated: Count = 0
    # For the budget of idle work. These include pending requests.
    busy: Amount = 0.0
    idle_waits: Amount = 0.0
    held_up: Count = 0  # requests that idle work made wait


class EstimatedGain(Stored):
    """The field `gain` of release e158e6f. It was never measured, so it is only shown."""

    command: Annotated[list[tuple[Amount, Amount, Count, Count]], Field(min_length=1, max_length=1)]

    def describe(self) -> dict[str, Any]:
        ((served, reference, requests, _),) = self.command
        return {"ratio": round(reference / served, 3) if served else None, "requests": requests}
