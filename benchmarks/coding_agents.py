"""Real coding agents work on a strict template, and while their backend is killed in mid-answer.

python -m benchmarks.coding_agents [claude] [codex] [opencode] [pi] [--only WORD] [--template FILE]

Each must be on PATH. It runs in an empty home folder, and is pointed only at the gateway.
The fake llama-server thinks, speaks and calls the agent's shell tool, which no small model would.
The real one runs a tiny model whose every token is a word, so lost or repeated ones can be counted.
On the strict template it runs one that recites a tool call.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.support import real, reciting_model
from tests.support.fake_llama import answer
from tests.support.gateway import serve, wait_until
from tests.support.scenes import scene

WORDS, PATIENCE = 200, 300
PROMPT = reciting_model.ASK
STRICT = Path(__file__).parents[1] / "tests/api/strict.jinja"
TURNS = 3
COMMAND = "echo tool-$((6 * 7))"
CALLS = {
    "claude": ("Bash", {"command": COMMAND}),
    "codex": ("exec_command", {"cmd": COMMAND}),
    "opencode": ("bash", {"command": COMMAND, "description": "Multiply"}),
    "pi": ("bash", {"command": COMMAND}),
}
CODEX = """model = "m"
model_provider = "draftgate"
model_context_window = 65536
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.draftgate]
name = "draftgate"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""


def launch(agent, url, home, follows):
    """The command for one turn, and its variables."""
    again = ["--continue"] * follows
    if agent == "claude":
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "-", "ANTHROPIC_MODEL": "m"}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        env |= {"CLAUDE_CODE_MAX_RETRIES": "0"}
        return ["claude", *again, "-p", PROMPT, "--allowedTools", "Bash"], env
    if agent == "codex":
        (home / ".codex").mkdir(exist_ok=True)
        (home / ".codex" / "config.toml").write_text(CODEX.format(url=url))
        return [
            "codex",
            "exec",
            "--skip-git-repo-check",
            *["resume", "--last"] * follows,
            PROMPT,
        ], {}
    if agent == "pi":
        provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "-"}
        config = {"providers": {"draftgate": provider | {"models": [{"id": "m"}]}}}
        (home / ".pi/agent").mkdir(parents=True, exist_ok=True)
        (home / ".pi/agent/models.json").write_text(json.dumps(config))
        return ["pi", *again, "--model", "draftgate/m", "-p", PROMPT], {"PI_OFFLINE": "1"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    config = {"model": "draftgate/m", "provider": {"draftgate": provider | {"models": {"m": {}}}}}
    config |= {"autoupdate": False, "share": "disabled", "enabled_providers": ["draftgate"]}
    (home / "opencode.json").write_text(json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"npm_config_offline": "true"}
    return ["opencode", "run", *again, "--title", "A turn", PROMPT], env


@contextmanager
def turn(agent, gateway, follows=False):
    """Yields a function that waits for what the agent prints."""
    home = gateway.folder / "home"
    home.mkdir(exist_ok=True)
    command, env = launch(agent, gateway.url, home, follows)
    env |= {"HOME": str(home), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=home, env=env, text=True, **pipes) as process:

        def printed():
            output, errors = process.communicate(timeout=PATIENCE)
            assert process.returncode == 0, output + errors
            return output

        try:
            yield printed
        finally:
            process.kill()


def kill_after(gateway, tokens):
    """Kill the backend that has generated that many, as its /slots tell."""

    def writer():
        for backend in gateway.model()["backends"].values():
            if backend["running"] and decoded(backend["pid"]) >= tokens:
                return backend["pid"]
        return None

    os.kill(wait_until(writer, PATIENCE, gateway.output), signal.SIGKILL)


def decoded(pid):
    process = psutil.Process(pid)
    port = process.cmdline()[process.cmdline().index("--port") + 1]
    headers = {"x-api-key": process.environ()["LLAMA_API_KEY"]}
    reply = httpx.get(
        f"http://127.0.0.1:{port}/slots", headers=headers, timeout=60, trust_env=False
    )
    busy = [slot for slot in reply.json() if slot["is_processing"]]
    return max((slot["next_token"][0]["n_decoded"] for slot in busy), default=0)


def was_continued(gateway):
    """And so not asked for again by the agent."""
    records = gateway.requests()
    moved = [r["attempts"] for r in records if len(r["attempts"]) == 2]
    all_ok = all(record["outcome"] == "ok" for record in records)
    return all_ok and len(moved) == 1 and all(each["generated_tokens"] for each in moved[0])


def on_the_fake(agent, folder, killed_after):
    name, arguments = CALLS[agent]
    # A long call, so that a kill can strike inside it.
    arguments = {k: f"{v} # {'x' * 8 * WORDS}" if v == COMMAND else v for k, v in arguments.items()}
    flags = ("--fake-speed", 100, "--fake-reasoning", WORDS, "--fake-tokens", WORDS)
    flags += ("--fake-call", f"{name}:{json.dumps(arguments)}")
    setup = scene(folder, *flags, args="-c 65536", explore=False, rescue=False, probe=False)
    with serve(folder, setup.config) as gateway, turn(agent, gateway) as printed:
        kill_after(gateway, killed_after)
        output = printed()
        *_, said, result = [m for m in setup.received()[-1]["body"]["messages"] if is_new(m)]
        return {
            "continued": was_continued(gateway),
            "tool ran": "tool-42" in json.dumps(result),
            "history whole": said.get("reasoning_content") == answer(WORDS, "r")
            and f'"{answer(WORDS)}"' in json.dumps(said),
            "turn finished": answer(WORDS) in output,
        }


def is_new(message):
    return message["role"] in ("assistant", "tool")


def on_a_real_server(agent, folder):
    """The tiny model never stops, so it draws words by lot until it draws a stop string."""
    model = real.tiny_model("hybrid", real.WHOLE_VOCABULARY)
    args = ["-m", model, "-t", "1", "-c", "32768", "-np", "1", "--jinja"]
    args += ["--reasoning", "off", "--temp", "99", "--top-k", "150", "--top-p", "1", "--min-p", "0"]
    args += ["--seed", "1", "-r", " people"]
    served = {"args": args, "profiles": {"first": {"args": "--seed 2"}}}
    config = {"llama_server": real.llama_server(), "models": {"m": served}}
    config |= {"explore": False, "rescue": False, "probe": False}
    with serve(folder, config) as gateway, turn(agent, gateway) as printed:
        kill_after(gateway, 10)
        words = len(printed().split())
        generated = gateway.requests()[0]["generated_tokens"] - 1  # the stop string
        return {"continued": was_continued(gateway), f"all {generated} words": words == generated}


def on_a_strict_template(agent, folder, template):
    """Each turn is two requests: one that gets a tool call, and one with its result."""
    name, arguments = CALLS[agent]
    call = json.dumps({"name": name, "arguments": arguments})
    if "<parameter=" in template.read_text():  # as Qwen3.5 writes a call
        given = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        call = f"\n<function={name}>\n{given}</function>\n"
    model = reciting_model.write(folder / "m.gguf", ["<tool_call>", call, "</tool_call>"])
    args = ["-m", model, "-t", "1", "-c", "65536", "-np", "1", "--jinja", "--reasoning", "off"]
    served = {"args": [*args, "--chat-template-file", template]}
    config = {"llama_server": real.llama_server(), "models": {"m": served}, "probe": False}
    with serve(folder, config) as gateway:
        outputs = []
        for number in range(TURNS):
            with turn(agent, gateway, follows=number > 0) as printed:
                outputs.append(printed())
        records = gateway.requests()[::-1]
    read = [record["context"] - record["cached_tokens"] for record in records]
    return {
        f"{TURNS} turns finished": all(reciting_model.DONE in output for output in outputs),
        "a call in each": [record["outcome"] for record in records] == ["ok"] * 2 * TURNS,
        f"later requests over 95% cached (tokens read: {read})": all(
            record["cached_tokens"] > 0.95 * record["context"] for record in records[1:]
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(CALLS))
    parser.add_argument("--only", default="", help="a word of the runs' names")
    parser.add_argument("--template", type=Path, default=STRICT)
    options = parser.parse_args()
    runs = {
        "fake, killed in its thinking": lambda *on: on_the_fake(*on, WORDS // 4),
        "fake, killed in its text": lambda *on: on_the_fake(*on, WORDS + WORDS // 4),
        "fake, killed in its call": lambda *on: on_the_fake(*on, 2 * WORDS + WORDS // 4),
        "real, killed in its text": on_a_real_server,
        "real, strict template": lambda *on: on_a_strict_template(*on, options.template.absolute()),
    }
    failed = False
    for agent in options.agents:
        for name, run in runs.items():
            if options.only not in name:
                continue
            with tempfile.TemporaryDirectory() as folder:
                checks = run(agent, Path(folder))
            failed |= not all(checks.values())
            verdicts = (f"{check} {'yes' if holds else 'NO'}" for check, holds in checks.items())
            print(f"{agent}, {name}: {', '.join(verdicts)}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
