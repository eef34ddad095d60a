"""What is measured, with which prompts, and what is not worth measuring."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.bench.tune import pacing
from draftgate.bench.tune.cells import make_cells
from draftgate.bench.tune.cliffs import find_cliff
from draftgate.bench.tune.grid import CONTENTS, Limits, Settings, Step, plan_steps
from draftgate.bench.tune.prompts import Writer
from draftgate.bench.tune.runs import is_looping
from draftgate.bench.tune.samples import MAX_AGE, Journal, Run, Sample
from draftgate.bench.tune.variants import with_draft_lengths
from draftgate.config.load import validate
from draftgate.errors import ConfigError
from draftgate.policy.types import Content, Observation
from draftgate.prompts.filler import Filler, passage

PROSE = Content.PROSE


def run(step, speed, flaw=None, generated=101, prefill=2.0):
    decode = max(generated - 1, 0) / speed
    sample = Sample("first", Observation(step.depth, 0, prefill, generated, decode), flaw)
    return Run("key", step, [sample], prefill + decode, 1000.0)


@pytest.fixture(scope="module")
def filler():
    return Filler.load()


@pytest.mark.parametrize(
    ("context", "depths"), [(8192, [2048, 4096, 8192]), (5000, [2048, 4096, 5000]), (1024, [1024])]
)
def test_depths_double_up_to_the_limit(context, depths):
    steps, _ = plan_steps(Settings(), Limits(context, 1, True))
    assert sorted({step.depth for step in steps}) == depths
    assert len(set(steps)) == len(steps) == len(depths) * 3 * 3


def test_every_cell_has_one_run_before_any_has_two():
    steps, _ = plan_steps(Settings(temperatures=(0.0,)), Limits(32768, 4, True))
    assert [step.run for step in steps] == sorted(step.run for step in steps)
    assert {(s.streams, s.temperature) for s in steps} == {(1, None), (2, None), (4, None), (1, 0)}


def test_what_cannot_be_measured_is_named():
    settings = Settings(depths=(2048, 8192), concurrency=(2, 4, 8))
    steps, notes = plan_steps(settings, Limits(4096, 4, True))
    assert {(step.depth, step.streams) for step in steps} == {(2048, 1), (2048, 2)}
    assert [note.split()[0] for note in notes] == ["8k", "4", "8"]
    assert 4 in {step.streams for step in plan_steps(settings, Limits(4096, 4, False))[0]}
    with pytest.raises(ConfigError, match="Lower --tokens"):
        plan_steps(Settings(), Limits(512, 1, True))


def writer(filler, characters_a_token=4.0, tokens=128):
    async def count(text):
        return int(len(text) / characters_a_token)

    return Writer(filler, count, 30, tokens)


@given(st.sampled_from(CONTENTS), st.integers(2048, 131072), st.floats(1.5, 7))
async def test_a_conversation_ends_just_short_of_its_depth(filler, content, depth, density):
    author = writer(filler, density)
    talk = await author.conversation(Step(depth, content), 0)
    used = await author.count(talk.opening + talk.follow_up) + 30 + 2 * 128
    assert 0.95 * depth <= used < depth


async def test_profiles_get_the_same_prompts_but_for_the_nonce_and_runs_get_others(filler):
    steps = [Step(2048, PROSE), Step(2048, PROSE), Step(2048, PROSE, run=1)]
    first, again, other = [(await writer(filler).conversation(s, 0)).opening for s in steps]
    assert first[:12] != again[:12]
    assert first[12:] == again[12:]
    assert first[-150:] != other[-150:]
    assert len(set(first.split("\n\n")) & set(other.split("\n\n"))) < 8


def test_filler_does_not_repeat_itself_in_a_deep_context(filler):
    paragraphs = passage(filler.prose, 4 * 65536, "seed").split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs)
    assert sum(map(len, filler.code)) > 4 * 262144


def test_a_users_own_filler(tmp_path):
    (path := tmp_path / "notes.txt").write_text("one\r\nline " * 3000, encoding="utf-16")
    assert "".join(Filler.load(path).prose) == "one\nline " * 3000
    path.write_text("short")
    with pytest.raises(ConfigError, match="too short"):
        Filler.load(path)


def test_text_that_loops_is_told_from_text_that_does_not(filler):
    assert is_looping("It was late. " + "And then she went to the door again. " * 8)
    assert not is_looping(passage(filler.prose, 600, "seed"))
    assert not is_looping("")


def test_a_cell_is_the_median_of_its_sound_runs():
    speeds = [(10, None), (50, None), (20, None), (900, "looping")]
    runs = [run(Step(2048, PROSE, run=n), *case) for n, case in enumerate(speeds)]
    (cell,) = make_cells("p", runs)
    assert (cell.decode, cell.decode_low, cell.decode_high) == (20, 10, 50)
    assert (cell.runs, cell.prefill, cell.flaw) == (3, 1024, None)
    assert make_cells("p", runs[3:])[0].flaw == "looping"


def test_a_hopeless_cell_is_not_repeated_and_an_unread_prompt_ends_the_deeper_ones():
    step, again, deeper = Step(4096, PROSE), Step(4096, PROSE, run=1), Step(8192, PROSE)
    baseline = [run(step, 30)]
    assert pacing.is_hopeless(again, [run(step, 9)], baseline)
    assert not pacing.is_hopeless(again, [run(step, 11)], baseline)
    assert not pacing.is_hopeless(deeper, [run(step, 9)], baseline)
    stuck = [run(step, 1, "cut", generated=0)]
    assert pacing.is_hopeless(deeper, stuck, baseline)
    assert not pacing.is_hopeless(Step(2048, PROSE), stuck, baseline)


def at_depth(step, edge):
    return run(replace(step, depth=step.depth - 400), 70 if step.depth - 350 < edge else 20)


@given(st.integers(4096, 7500))
def test_a_cliff_is_narrowed_down_in_a_few_steps(edge):
    grid = [Step(depth, PROSE) for depth in (2048, 4096, 8192, 16384)]
    baseline = [run(step, 40) for step in grid]
    runs = [replace(at_depth(step, edge), step=step) for step in grid]
    while step := (cliff := find_cliff(runs, baseline)).next_step(128):
        runs.append(replace(at_depth(step, edge), step=step))
    assert cliff.below < edge <= cliff.above <= 1.15 * cliff.below
    assert (len(runs) <= 8, len(make_cells("p", runs))) == (True, 4)


def test_slowing_with_depth_as_the_baseline_does_is_no_cliff():
    baseline = [run(Step(depth, PROSE), 80_000 / depth) for depth in (2048, 4096)]
    assert find_cliff([run(r.step, 160_000 / r.step.depth) for r in baseline], baseline) is None


def test_a_deeper_step_is_expected_to_spend_more_on_prefill_alone():
    runs = [run(Step(2048, PROSE), 10)]
    assert pacing.expected_seconds(Step(2048, PROSE, run=1), runs) == 12
    assert 10 + 4 <= pacing.expected_seconds(Step(4096, PROSE), runs) <= 10 + 8
    assert pacing.expected_seconds(Step(2048, PROSE), []) == 0


def test_the_journal_survives_a_torn_line_and_drops_old_runs(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.add(written := run(Step(2048, PROSE, temperature=0.5), 10))
    with journal.path.open("ab") as file:
        file.write(b'\xff\n{"key": "k", "st')
    (again := Journal(journal.path)).load(now=2000)
    (later := Journal(journal.path)).load(now=2000 + MAX_AGE)
    assert (again.runs, later.runs) == ([written], [])


@pytest.mark.parametrize(
    ("args", "variant"),
    [
        ("-md d --draft-max 16 --draft-min 8", "-md d --spec-draft-n-max 4 --spec-draft-n-min 4"),
        ("--spec-type draft-mtp", "--spec-type draft-mtp --spec-draft-n-max 4"),
        ("--spec-type ngram-simple", "--spec-type ngram-simple --spec-ngram-simple-size-m 4"),
        (
            "--spec-type ngram-mod",
            "--spec-type ngram-mod --spec-ngram-mod-n-max 4 --spec-ngram-mod-n-min 4",
        ),
        ("-md d --spec-draft-n-max 4", None),
        ("--spec-type ngram-cache", None),
    ],
)
def test_other_draft_lengths(args, variant):
    config = validate({"models": {"m": {"args": "-m m", "profiles": {"p": {"args": args}}}}})
    profiles = with_draft_lengths(config, [4]).models["m"].profiles
    added = {n: str(p.args) for n, p in profiles.items() if n not in config.models["m"].profiles}
    assert added == ({"p-n4": variant} if variant else {})
