"""The journal of a sweep, as release e158e6f wrote it."""

import json
from pathlib import Path

import pytest

from draftgate.bench.tune.cells import make_cells
from draftgate.bench.tune.samples import Journal

WRITTEN = (Path(__file__).parent / "data/journal-e158e6f.jsonl").read_text().splitlines()


def loaded(tmp_path, lines):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.path.write_text("\n".join(lines))
    journal.load(now=json.loads(WRITTEN[-1])["time"])
    return journal


def test_it_opens_whole(tmp_path):
    journal = loaded(tmp_path, WRITTEN)
    cells = make_cells("off", [run for run in journal.runs if run.key == journal.runs[0].key])
    assert [round(cell.decode) for cell in cells if cell.place.is_plain] == [41, 41]
    journal.forget([])
    rewritten = journal.path.read_text().splitlines()
    assert list(map(json.loads, rewritten)) == list(map(json.loads, WRITTEN))


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        ('"depth":1024', '"depth":0'),
        ('"streams":1', '"streams":0'),
        ('"content":"prose"', '"content":"poetry"'),
        ('"decode_seconds":', '"decode_seconds":-'),
        ('"seconds":', '"seconds":NaN,"was":'),
    ],
)
def test_a_damaged_run_is_left_out_and_the_others_stay(tmp_path, sound, damaged):
    journal = loaded(tmp_path, [WRITTEN[0].replace(sound, damaged), *WRITTEN[1:]])
    assert len(journal.runs) == len(WRITTEN) - 1
