"""The official SDKs and llama-server's chat page, on a real llama-server."""

import json

import anthropic
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import gateway, real
from tests.support.gateway import user, wait_until
from tests.support.tools import BROWSER_FLAGS, tool

pytestmark = pytest.mark.real

END_OF_TURN = "2"  # favoured, the answer ends as soon as its grammar lets it


@pytest.fixture(scope="module")
def gpt(real_gateway):
    with openai.OpenAI(base_url=f"{real_gateway.url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(real_gateway):
    with anthropic.Anthropic(base_url=real_gateway.url, api_key="-", max_retries=0) as client:
        yield client


def assert_measured(server, api, tokens):
    record = server.requests()[0]
    assert (record["api"], record["outcome"], record["generated_tokens"]) == (api, "ok", tokens)
    assert record["tokens_per_second"] > 0


def test_chat(gpt, real_gateway):
    asked = {"model": "smol", "messages": user("Hi"), "max_tokens": 4}
    raw = gpt.chat.completions.with_raw_response.create(**asked)
    assert raw.headers["x-draftgate-profile"] in ("ngram", "off")
    assert raw.headers["x-draftgate-reason"] in ("best", "explore")
    assert raw.headers["x-request-id"] == real_gateway.requests()[0]["id"]
    assert_measured(real_gateway, "chat", 4)
    with gpt.chat.completions.stream(**asked) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == raw.parse().choices[0].message.content != ""


def test_json_schema(gpt):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    form = {"name": "n", "schema": schema | {"additionalProperties": False}}
    reply = gpt.chat.completions.create(
        model="smol",
        messages=user("Hi"),
        response_format={"type": "json_schema", "json_schema": form},
    )
    assert json.loads(reply.choices[0].message.content) == {"a": 7}


def test_a_tool_call_and_its_result(gpt, real_gateway):
    parameters = {"type": "object", "properties": {"on": {"enum": [1]}}, "required": ["on"]}
    lamp = {"name": "lamp", "parameters": parameters | {"additionalProperties": False}}
    asked = {"model": "smol", "tools": [{"type": "function", "function": lamp}]}
    first = gpt.chat.completions.create(
        **asked, messages=user("Hi"), tool_choice="required", logit_bias={END_OF_TURN: 100}
    ).choices[0]
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "lamp")
    assert json.loads(call.function.arguments) == {"on": 1}
    result = {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    gpt.chat.completions.create(
        **asked, messages=[*user("Hi"), first.message, result], max_tokens=1
    )
    assert real_gateway.requests()[0]["turn"] == "follow-up"
    for pin in ("ngram", "off") if real.ERA == "ik" else ():  # its slots keep a logit_bias
        real_gateway.chat("Hi", pin=pin, max_tokens=1, logit_bias=[]).raise_for_status()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(gpt, real_gateway):
    asked = {"model": "smol@off", "prompt": "1, 2, 3, 4", "max_tokens": 3}
    assert gpt.completions.create(**asked).choices[0].text == ", 5"
    chunks = gpt.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == ", 5"
    assert_measured(real_gateway, "completions", 3)


def test_responses(gpt, real_gateway):
    asked = {"model": "smol", "input": "Hi", "max_output_tokens": 4}
    text = gpt.responses.create(**asked).output_text
    assert_measured(real_gateway, "responses", 4)
    with gpt.responses.stream(**asked) as stream:
        *_, last = stream
    assert last.response.output_text == text != "" and last.type == "response.incomplete"
    assert_measured(real_gateway, "responses", 4)


def test_embeddings_come_from_a_second_model(gpt):
    rows = gpt.embeddings.create(model="embedder", input=["a cat", "a dog"]).data
    assert [len(row.embedding) for row in rows] == [576, 576]
    assert rows[0].embedding != rows[1].embedding


def test_models_give_their_context_length(gpt, claude):
    lengths = {model.id: model.context_length for model in gpt.models.list()}
    assert lengths == {"smol": 512, "default": 512, "embedder": 256}
    assert gpt.models.retrieve("embedder").id == "embedder"
    assert [model.id for model in claude.models.list()] == list(lengths)


def test_messages(claude, real_gateway):
    asked = {"model": "a-claude-name", "messages": user("Hi"), "system": "Greet."}
    whole = claude.messages.create(**asked, max_tokens=4)
    assert_measured(real_gateway, "messages", 4)
    with claude.messages.stream(**asked, max_tokens=4) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text != ""
        assert stream.get_final_message().usage.output_tokens == 4
    assert_measured(real_gateway, "messages", 4)
    assert claude.messages.count_tokens(**asked).input_tokens == whole.usage.input_tokens


@pytest.fixture(scope="module")
def browser():
    program = tool("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


def chat_on_page(page, server):
    # The page shows its box before it has started, and then drops what was typed or sent.
    page.wait_for_load_state("networkidle")
    page.locator("textarea").fill("Say hello.", timeout=60_000)
    page.get_by_role("button", name="Send").click(timeout=60_000)
    expect(page.get_by_text("gateway works")).to_be_visible(timeout=60_000)
    record = wait_until(server.requests)[0]
    assert (record["api"], record["outcome"]) == ("chat", "ok")


@pytest.mark.parametrize("key", [None, "open-sesame"])
def test_the_chat_page(browser, tmp_path, key):
    command = [real.llama_server(), "-m", real.model("135m-q8"), "-t", "1", "-c", "512"]
    command += ["--grammar", 'root ::= "gateway works"', *(["--api-key", key] if key else [])]
    env = {"DRAFTGATE_PROBE": "false"}  # which would take longer than the chat
    with (
        gateway.run(tmp_path, *command, key=key, env=env) as server,
        browser.new_context() as context,
    ):
        page = context.new_page()
        if real.GIVEN and (not page.goto(server.url).ok or "/draftgate" in page.url):
            pytest.skip("this build has no chat page")
        page.goto(server.url)
        if key and real.ERA == "ik":
            pytest.skip("its page asks for the key in another way")
        if key:
            page.get_by_role("button", name="Settings").first.click()
            page.get_by_label("API Key").fill(key)
            page.get_by_role("button", name="Save settings").click()
            page.goto(server.url)
        chat_on_page(page, server)
