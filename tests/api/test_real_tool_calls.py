"""A real server is killed while it writes a tool call, and the client gets a whole one."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import real, reciting_model
from tests.support.apis import MESSAGES, arguments_in, request_for, said_in
from tests.support.gateway import serve

pytestmark = pytest.mark.real

TEXT = "Let me see.\n\n"
PIECES = [TEXT, "<tool_call>", '{"name": "save", "arguments": {"text": "', "x+y", '"}}</tool_call>']
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@pytest.mark.parametrize("era", real.among("new", "current"))
def test_the_call_is_written_anew_after_the_text(tmp_path, era):
    model = reciting_model.write(tmp_path / "m.gguf", PIECES, stuck_at=3)
    args = ["-m", model, "-t", "1", "-c", "32768", "-np", "1", "--jinja"]
    args += ["--chat-template-file", Path(__file__).with_name("strict.jinja")]
    config = {"llama_server": real.llama_server(era), "models": {"m": {"args": args}}}
    tools = [{"name": "save", "input_schema": SCHEMA}]
    body = request_for(MESSAGES, reciting_model.ASK, 30_000, tools=tools, stream=True)
    with serve(tmp_path, config | {"probe": False, "heartbeat": 0.1}) as gateway:
        # The process that follows loads this one, which gets to the end of its call.
        reciting_model.write(tmp_path / "next.gguf", PIECES).replace(model)
        pid, received = gateway.profiles()["off"]["pid"], ""
        with gateway.http.stream("POST", MESSAGES, json=body) as reply:
            for text in reply.iter_text():
                received += text
                if pid and "event: ping" in received.partition("text_delta")[2]:
                    pid = os.kill(pid, signal.SIGKILL)
        first, second = gateway.requests()[0]["attempts"]
    assert first["generated_tokens"] > 3 and second["cause"] == "failover"
    assert said_in(received)[1].strip() == TEXT.strip()
    assert arguments_in(received).replace(" ", "") == '{"text":"x+y"}'
