"""What a step will cost, and which steps are not worth their time."""

from collections.abc import Sequence
from statistics import median

from draftgate.bench.tune.client import Patience
from draftgate.bench.tune.grid import Step
from draftgate.bench.tune.samples import Run, decode_speeds, runs_of_cell, samples_of

HOPELESS = 3.0  # times slower than with speculation off
LEAST_PATIENCE = 5.0  # seconds; a shorter run is cheap, and a hiccup could explain it
PREFILL_GROWTH = 1.3  # prefill time grows as this power of the depth


def expected_seconds(step: Step, runs: Sequence[Run]) -> float:
    """From the most similar of `runs`. With none to go by it is 0, so that the step is tried."""
    if not runs:
        return 0.0

    def distance(run: Run) -> tuple[float, bool, bool]:
        ratio = max(run.step.depth / step.depth, step.depth / run.step.depth)
        return ratio, run.step.streams != step.streams, run.step.content != step.content

    least = min(map(distance, runs))
    return median(_scaled(run, step) for run in runs if distance(run) == least)


def _scaled(run: Run, step: Step) -> float:
    decoding = sum(sample.observation.decode_seconds for sample in run.samples) / run.step.streams
    decoding = min(decoding, run.seconds)
    growth = (step.depth / run.step.depth) ** PREFILL_GROWTH * step.streams / run.step.streams
    return float((run.seconds - decoding) * growth + decoding)


def patience_for(step: Step, baseline: Sequence[Run], tokens: int) -> Patience:
    if step.edge:
        deeper = (run.step.depth for run in baseline if run.step.depth >= step.depth)
        step = Step(min(deeper, default=step.depth), step.content)
    runs = runs_of_cell(baseline, step)
    if not (speeds := decode_speeds(samples_of(runs))):
        return Patience()
    if step.streams == 1:
        prefill = max(sample.observation.prefill_seconds for sample in samples_of(runs))
    else:  # their prompts are read beforehand, which their own timings leave out
        prefill = max(run.seconds for run in runs)
    return Patience(
        prefill=HOPELESS * prefill + 2 * LEAST_PATIENCE,
        decode=max(HOPELESS * tokens / median(speeds), LEAST_PATIENCE),
    )


def is_hopeless(step: Step, runs: Sequence[Run], baseline: Sequence[Run]) -> bool:
    """Whether an earlier run makes this one pointless.

    A cell far behind the baseline is not repeated, and no prompt is tried that is as long as one
    that could not be read in time.
    """
    stuck = (run.step for run in runs if _stuck_in_prefill(run))
    if any(step.depth >= other.depth and step.streams >= other.streams for other in stuck):
        return True
    ours = decode_speeds(samples_of(runs_of_cell(runs, step)))
    theirs = decode_speeds(samples_of(runs_of_cell(baseline, step)))
    return bool(ours and theirs) and max(ours) * HOPELESS < median(theirs)


def _stuck_in_prefill(run: Run) -> bool:
    return any(s.flaw == "cut" and not s.observation.generated for s in run.samples)
