import csv
import io
import json
from html.parser import HTMLParser
from itertools import product
from pathlib import Path

import pytest
from rich.console import Console

from draftgate.bench.tune.advice import advise, best_single
from draftgate.bench.tune.cells import Cell, Place
from draftgate.bench.tune.formats import as_csv, as_json, as_markdown, print_report
from draftgate.bench.tune.grid import CONTENTS, Settings
from draftgate.bench.tune.page import as_html
from draftgate.bench.tune.report import ModelResult, ProfileResult, Report
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.plain_command import plain_command
from draftgate.engine.process.binary import Program

DEPTHS = (2048, 4096, 8192, 16384)
PLACES = [Place(*p, 1, None) for p in product(DEPTHS, CONTENTS, ("first", "follow-up"))]
PLACES += [Place(2048, content, "first", 4, None) for content in CONTENTS]


def cells_of(name, speed, prefill=1000, spread=0.01, flaw=None):
    cells = []
    for place in PLACES:
        decode, cold = speed(place), place.turn == "first" and place.streams == 1
        speeds = (decode, decode * (1 - spread), decode * (1 + spread))
        reading = (prefill, place.depth / prefill) if cold else (None, 0.1)
        cells.append(Cell(name, place, 3, place.depth, 128, *speeds, *reading, None, flaw))
    return cells


OFF = cells_of("off", lambda _: 40)


@pytest.mark.parametrize(
    ("speed", "expected"),
    [
        (
            lambda p: 72 if p.depth <= 4096 else 20,
            ["d wins up to 4k (1.8× the speed of off); past it, off is 2.0× faster."],
        ),
        (lambda p: 80, ["d wins at every depth up to 16k (2.0× the speed of off)."]),
        (lambda p: 41, ["nothing clearly beats off at every depth up to 16k."]),
        (
            lambda p: 160 if p.turn == "first" and p.streams == 1 else 32,
            [
                "d wins at every depth up to 16k (1.8× the speed of off).",
                "On follow-ups, off wins at every depth up to 16k "
                "(1.25× the speed of the next best).",
                "With 4 requests at once, off wins at 2k (1.25× the speed of the next best).",
            ],
        ),
    ],
)
def test_advice(speed, expected):
    assert advise(OFF + cells_of("d", speed), "off") == expected


def test_a_lead_within_the_noise_or_on_looping_text_is_none():
    assert advise(OFF + cells_of("d", lambda _: 44, spread=0.4), "off")[0].startswith("nothing")
    assert advise(OFF + cells_of("d", lambda _: 400, flaw="looping"), "off") == []


def test_a_drafter_that_slows_prefill_can_lose_although_it_decodes_faster():
    cells = OFF + cells_of("d", lambda _: 44, prefill=500)
    assert "0.5× the speed of off, so it needs 440 tokens of answer" in advise(cells, "off")[-1]
    assert best_single(cells, ["off", "d"]).profile == "off"


def test_the_best_single_profile_is_one_that_never_collapses():
    steady = cells_of("steady", lambda _: 60)
    flashy = cells_of("flashy", lambda p: 2 if p.depth > 8192 else 100)
    choice = best_single(OFF + flashy + steady, ["off", "flashy", "steady"])
    assert (choice.profile, choice.loss > 0.2) == ("steady", True)
    assert best_single(OFF + cells_of("d", lambda _: 40.5), ["off", "d"]).profile == "off"


def test_the_plain_command_is_quoted_and_holds_no_secret():
    args = LlamaArgs(["-m", "my model.gguf", "--hf-token", "hush"])
    env = {"CUDA_VISIBLE_DEVICES": "1", "HF_TOKEN": "hush"}
    assert plain_command(
        Launch(Program(Path("/bin/llama-server")), args, env, Path("/models"), None)
    ) == (
        "cd /models && CUDA_VISIBLE_DEVICES=1 HF_TOKEN='***' "
        "/bin/llama-server -m 'my model.gguf' --hf-token '***'"
    )


def test_a_users_text_stays_text_in_every_format():
    odd = '=1+1 <script>x</script> [red]|"*,'
    profiles = [ProfileResult("off", "", 1.0, None), ProfileResult("d", odd, None, None)]
    cells = OFF + cells_of("d", lambda _: 80)
    model = ModelResult(odd, "off", profiles, cells, [odd], [odd], "d", f"``` {odd}")
    report = Report(odd, Settings(), [model], True, False, True)

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(as_html(report))
    assert [tag for tag, _ in tags].count("svg") == 8
    assert not any(tag == "script" or {"src", "href"} & set(found) for tag, found in tags)

    assert len(json.loads(as_json(report))["models"][odd]["cells"]) == len(cells)
    rows = list(csv.DictReader(io.StringIO(as_csv(report))))
    assert (len(rows), rows[0]["model"], rows[0]["tokens_per_second"]) == (54, f"'{odd}", "40")
    prose, _, command = as_markdown(report).partition("````\n")
    assert "<script>" not in prose
    assert "| prose | 2k | first | 40.0 | **80.0** |" in prose
    assert command.startswith(f"``` {odd}\n````")
    print_report(report, Console(file=(shown := io.StringIO()), width=200))
    assert shown.getvalue().count(odd) == 5
