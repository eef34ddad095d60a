"""Which untried candidates are worth measuring, given how the tried ones did."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from draftgate.search.candidates import OFF, Candidate, Source
from draftgate.search.lengths import Curve

TELLING_LENGTH = 3  # tokens; from a shorter draft, longer ones are predicted badly
FORMULA_ERROR = 1.06  # a length predicted within this factor of the best may be the best
MOST_LENGTHS = 5  # that are tried of one drafter
P_MINS = (0.3, 0.5, 0.7, 0.85)
P_MIN_HARMS = 1.1  # times as slow as without, after which no higher one is tried


def openers(given: Sequence[Candidate], sources: Mapping[str, Source]) -> list[Candidate]:
    """The user's own, and one of each source from which its other lengths follow.

    A pause may end at any time, so those that gain least come last: `off`, and then n-grams.
    """
    found = list(given)
    for source in sources.values():
        length = source.default_length
        if source.predictable:
            length = max(length or 0, TELLING_LENGTH)
            length = min(length, source.max_length or length)
            own = [c.length or 0 for c in given if c.source == source.key and c.is_plain]
            if max(own, default=0) >= TELLING_LENGTH:
                continue
        found.append(Candidate(source.key, length))
    ngrams = {key for key, source in sources.items() if source.ngram}
    return sorted(dict.fromkeys(found), key=lambda c: (c.source in ngrams, c == OFF))


def belongs(
    candidate: Candidate, sources: Mapping[str, Source], openers: Sequence[Candidate]
) -> bool:
    """Whether one that was stored still belongs to these sources."""
    if candidate in openers:
        return True
    source = sources.get(candidate.source)
    if source is None or (candidate.chained and not source.chains):
        return False
    lengths = [source.max_length, *(c.length for c in openers if c.source == source.key)]
    short = (candidate.length or 0) <= max(length or 0 for length in lengths)
    return short and (source.takes_p_min or not candidate.p_min)


def follow_ups(
    sources: Mapping[str, Source],
    curve_of: Callable[[Candidate], Curve | None],
    times: Mapping[Candidate, float],
    refused: Collection[Candidate],
) -> Iterator[Candidate]:
    """Most promising first. `times` holds the tried ones' total times, in any one unit."""
    if not times:
        return
    leader = min(times, key=times.__getitem__)
    for source in sources.values():
        plain = [c for c in times if c.source == source.key and c.is_plain]
        failed = [c.length or 0 for c in refused if c.source == source.key and c.is_plain]
        if not plain:
            # A shorter draft needs less memory.
            if source.predictable and min(failed, default=0) > 1:
                yield Candidate(source.key, min(min(failed) - 1, TELLING_LENGTH))
            continue
        best = min(plain, key=times.__getitem__)
        if len(plain) < MOST_LENGTHS and (fits := best.length):
            halfway = [(fits + length) // 2 for length in failed if length > fits]
            longest = min([source.max_length or 0, *halfway])
            if source.predictable:
                lead = times[best] / min(t for c, t in times.items() if c.is_plain)
                yield from _predicted_lengths(curve_of(best), best, longest, lead, len(plain) == 1)
            elif leader == best:
                others = (2 * fits, fits // 2)
                yield from (replace(best, length=n) for n in others if 1 <= n <= longest)
        if leader.source == source.key:
            yield from _measured_only(source, best, leader, times)


def _predicted_lengths(
    curve: Curve | None, best: Candidate, longest: int, needed: float, unchecked: bool
) -> Iterator[Candidate]:
    """Those that may be `needed` times as fast as `best`.

    While one length is all that was measured, the likeliest other is tried whatever its forecast.
    """
    if curve and best.length:
        least = curve.speed(best.length) * needed / FORMULA_ERROR
        others = [length for length in range(1, longest + 1) if length != best.length]
        for place, length in enumerate(sorted(others, key=curve.speed, reverse=True)):
            if curve.speed(length) >= least or (unchecked and not place):
                yield replace(best, length=length)


def _measured_only(
    source: Source, best: Candidate, leader: Candidate, times: Mapping[Candidate, float]
) -> Iterator[Candidate]:
    """Whether p-min or a chain helps differs between machines, so each is tried once."""
    own = [candidate for candidate in times if candidate.source == source.key]
    yield replace(leader, length=best.length)
    for p_min in P_MINS if source.takes_p_min else ():
        tried = [times[candidate] for candidate in own if candidate.p_min == p_min]
        if not tried:
            yield replace(best, p_min=p_min)
        elif min(tried) > P_MIN_HARMS * times[best]:
            break
    if source.chains and not any(candidate.chained for candidate in own):
        yield replace(leader, chained=True)
