import json
import sys

import httpx
import pytest

from benchmarks import faults


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_every_request_ends_well_while_backends_die(tmp_path):
    verdicts, done, left = faults.run(tmp_path, requests=320, seed=2)
    assert not faults.broken_promises(verdicts) and not left
    assert verdicts.total() % 320 == 0 and verdicts["whole"] > 0.875 * verdicts.total()
    assert [kind for kind in faults.COVERED if not done[kind]] == []


@pytest.mark.parametrize(
    ("text", "cause", "verdict"),
    [
        ("w0 w1", "m@off has failed: crash loop", "ended by an error"),
        ("w0 w1", "it cannot go on", "NOT CONTINUED"),
        ("w0 w2", "m@off has failed: crash loop", "TEXT LOST OR REPEATED"),
    ],
)
def test_a_stream_that_fails_is_excused_only_in_a_crash_loop(text, cause, verdict):
    failed = {"error": {"message": cause}, "tools": [faults.TOOLS["responses"]]}
    events = [
        {"type": "response.output_text.delta", "delta": text},
        {"type": "response.failed", "response": failed},
    ]
    body = "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)
    reply = httpx.Response(200, text=body)
    assert faults.judge("responses", reply, True, ["w0", "w1", "w2"], calls=True).startswith(
        verdict
    )
