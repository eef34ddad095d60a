"""What only the fake does: chosen speeds, faults, tool calls and the vLLM mode."""

import time

import anthropic
import httpx
import openai
import pytest

from tests.support.fake_llama import answer, fake_binary, fake_server, launches
from tests.support.real import launched

CHAT = "/v1/chat/completions"
NGRAM = ("--spec-type", "ngram-simple")


def chat(server, prompt="hello", history=(), **body):
    body["messages"] = [*history, {"role": "user", "content": prompt}]
    return httpx.post(server.url + CHAT, json=body, verify=False)


@pytest.fixture(scope="module")
def server():
    speeds = ["--fake-speed", 41, "--fake-draft-speed", 71, "--fake-follow-up-speed", 55]
    with fake_server(*NGRAM, *speeds, "--fake-cliff", 4096, "--fake-time-scale", 0, era="old") as s:
        yield s


def test_speed_follows_depth_turn_and_toggle(server):
    def speed(*args, **body):
        timings = chat(server, *args, **body).json()["timings"]
        return round((timings["predicted_n"] - 1) / timings["predicted_ms"] * 1000)

    history = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    assert speed() == 71
    assert speed("x " * 5000) == 20
    assert speed("x " * 5000, **{"speculative.n_max": 0}) == 41
    assert speed(history=history) == 55
    assert speed("[fake draft-speed=300]") == 300


def test_official_clients_read_reasoning_and_tool_calls(server):
    messages = [{"role": "user", "content": "[fake tokens=3 reasoning=2 tool]"}]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with client.chat.completions.stream(model="m", messages=messages) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("r0 r1", answer(3))
    assert message.tool_calls[0].function.arguments == '{"city":"Paris"}'

    *_, completed = client.responses.create(model="m", input=messages, stream=True)
    kinds = [item.type for item in completed.response.output]
    assert kinds == ["reasoning", "message", "function_call"]

    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    with client.messages.stream(model="m", max_tokens=99, messages=messages) as stream:
        thinking, text, call = stream.get_final_message().content
    assert (thinking.thinking, text.text, call.input) == ("r0 r1", answer(3), {"city": "Paris"})


def test_faults_strike_after_the_given_token(server):
    failed = chat(server, "[fake error-on=* fault-after=2]", stream=True).text
    assert '" w1"' in failed and '" w2"' not in failed
    assert failed.splitlines()[-2].startswith('data: {"error":')
    assert chat(server, "[fake error-on=*]", stream=True).status_code == 500
    assert b"\xff" in chat(server, "[fake garbage-on=*]", stream=True).content
    with pytest.raises(httpx.RemoteProtocolError):
        chat(server, "[fake drop-on=* fault-after=2]", stream=True)
    outcomes = [request["outcome"] for request in server.received(CHAT)[-4:]]
    assert outcomes == ["error", "error", "done", "dropped"]


def test_a_hung_slot_stays_busy_and_healthy():
    with fake_server("-np", 1, "--fake-hang-on", "STUCK", "--fake-fault-after", 1) as server:
        body = {"prompt": "STUCK", "stream": True}
        with httpx.stream("POST", f"{server.url}/completion", json=body) as response:
            next(response.iter_lines())
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert httpx.get(f"{server.url}/slots").json()[0]["is_processing"]


def test_only_the_faulty_launch_crashes(tmp_path):
    binary = fake_binary(tmp_path, "--fake-crash-on", "BOOM", "--fake-faulty-launches", 1)
    with launched([binary]) as first:
        with pytest.raises(httpx.TransportError):
            chat(first, "BOOM")
        assert first.process.wait() == 134
    with launched([binary]) as second:
        assert chat(second, "BOOM").json()["choices"][0]["message"]["content"] == answer()
    assert [launch.requests[0]["outcome"] for launch in launches(binary)] == [None, "done"]


def test_a_load_fails_only_when_its_word_is_given(tmp_path):
    binary = fake_binary(tmp_path, when={"ngram-simple": ["--fake-fail", "unable to allocate"]})
    with pytest.raises(RuntimeError, match="unable to allocate"), launched([binary, *NGRAM]):
        pass
    with launched([binary]) as server:
        assert chat(server).status_code == 200


def test_a_cancelled_request_is_noted(server):
    body = {"prompt": "[fake time-scale=1 tokens=9999]", "stream": True}
    with httpx.stream("POST", f"{server.url}/completion", json=body) as response:
        next(response.iter_lines())
    while (outcome := server.received("/completion")[-1]["outcome"]) is None:
        time.sleep(0.01)
    assert outcome == "cancelled"


def test_a_hybrid_model_reads_a_restored_slot_again(tmp_path):
    with fake_server("-np", 1, "--slot-save-path", tmp_path, "--fake-hybrid") as server:
        chat(server)
        assert chat(server).json()["timings"]["cache_n"] > 0
        for action in ("save", "restore"):
            reply = httpx.post(f"{server.url}/slots/0?action={action}", json={"filename": "x"})
            assert reply.status_code == 200
        assert chat(server).json()["timings"]["cache_n"] == 0


def test_vllm_gives_usage_only_when_asked():
    with fake_server("--fake-vllm", "--fake-draft-speed", 3000) as server:
        plain = chat(server, stream=True).text
        assert "usage" not in plain and "timings" not in plain
        assert plain.count('"content"') < 32  # chunks are not tokens
        asked = chat(server, stream=True, stream_options={"include_usage": True}).text
        assert '"completion_tokens":33' in asked
        assert httpx.get(f"{server.url}/props").status_code == 404
        assert "spec_decode_num_accepted_tokens_total" in httpx.get(f"{server.url}/metrics").text


def test_instant_mode_answers_in_full():
    with fake_server("--fake-instant") as server:
        reply = chat(server, "x " * 200_000).json()
        assert reply["choices"][0]["message"]["content"] == answer()
