"""/v1/responses as OpenAI's SDK defines it, whether it reaches the server as chat or as it is."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.apis import RESPONSES, events, said_in
from tests.support.fake_llama import answer
from tests.support.gateway import serve
from tests.support.scenes import scene
from tests.support.virtual import gateway as virtual

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": "f", "parameters": {}, "strict": False}]
EVERYTHING = "[fake reasoning=2 tokens=2 tool]"  # 8 tokens, with the call and the end
EACH_ROUTE = pytest.mark.parametrize("fields", [{}, {"n": 1}], ids=["as chat", "as it is"])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    with serve(folder, scene(folder, probe=False).config) as running:
        yield running


@EACH_ROUTE
@pytest.mark.parametrize("limit", [1, 3, 6, 99])
def test_every_field_is_there_and_a_cut_answer_is_incomplete(gateway, fields, limit):
    body = {"input": EVERYTHING, "tools": TOOLS, "max_output_tokens": limit, **fields}
    stream = gateway.http.post(RESPONSES, json=body | {"stream": True}).text
    *_, last = map(EVENT.validate_python, events(stream))
    whole = Response.model_validate(gateway.http.post(RESPONSES, json=body).json())
    status, reason = ("completed", None) if limit == 99 else ("incomplete", "max_output_tokens")
    assert last.type == f"response.{status}"
    for response in (last.response, whole):
        assert response.status == status and response.tools[0].name == "f"
        assert getattr(response.incomplete_details, "reason", None) == reason
    assert last.response.usage.output_tokens_details.reasoning_tokens == min(limit, 2)


def test_an_answer_that_ends_with_its_last_allowed_token_is_complete(gateway):
    reply = gateway.http.post(RESPONSES, json={"input": EVERYTHING, "max_output_tokens": 8}).json()
    assert (reply["status"], reply["usage"]["output_tokens"]) == ("completed", 8)


@EACH_ROUTE
def test_the_sdks_stream_helper_follows_it(gateway, fields):
    with (
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0) as client,
        client.responses.stream(model="m", input=EVERYTHING, extra_body=fields) as stream,
    ):
        snapshots = {event.type: getattr(event, "snapshot", None) for event in stream}
        response = stream.get_final_response()
    assert snapshots["response.output_text.delta"] == response.output_text == answer(2)
    assert snapshots["response.function_call_arguments.delta"] == response.output[2].arguments


def test_heartbeats_are_numbered_with_the_rest(tmp_path):
    body = {"input": "[fake tokens=2 prefill-speed=15]", "stream": True, "cache_prompt": False}
    with virtual.serve(tmp_path, scene(tmp_path, probe=False, heartbeat=0.1).config) as gateway:
        stream = gateway.http.post(RESPONSES, json=body).text
    kinds = [EVENT.validate_python(event).type for event in events(stream)]
    assert kinds.count("response.in_progress") > 1 and said_in(stream) == ("", answer(2))
