"""The demo from start to end: fetch, serve, tour, and stay up."""

import asyncio
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from rich.console import Console

from draftgate.config.schema import Config
from draftgate.demo.binary import DEFAULT_BUILD, install_llama_server, installed_path
from draftgate.demo.cache import cache_folder
from draftgate.demo.models import fetch_model
from draftgate.demo.settings import DRAFTER, MODEL_NAME, TARGET, demo_command, demo_config
from draftgate.demo.tour import Tour
from draftgate.engine.args.plain_command import quoted
from draftgate.errors import DraftgateError
from draftgate.service.console import FLUSH_EVERY
from draftgate.service.listener import listening
from draftgate.service.server import run_forever, serve
from draftgate.telemetry.requests import log as request_lines


def show_demo(listen: str | None, tour: bool) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    cache = cache_folder()
    own = shutil.which("llama-server")  # preferred, since it may have GPU support
    binary = Path(own).absolute() if own else installed_path(DEFAULT_BUILD, cache)
    with _run_folder() as folder:
        # Settings are checked first, so that a typo does not wait for a download.
        file = folder / "draftgate.yaml"
        command = demo_command(binary, cache)
        config = demo_config(file, command, listen)
        with listening(config.listen):
            pass
        if not own:
            install_llama_server(DEFAULT_BUILD, cache, console)
        for model in (TARGET, DRAFTER):
            fetch_model(model, cache, console)
        console.print(f"Say that this is your command:\n\n  {quoted(command)}\n")
        console.print(
            "`draftgate run` before it serves what follows, and finds an n-gram profile when "
            f"idle.\nHere that one is added at once. The config is {file}"
        )

        async def on_ready(url: str) -> None:
            await asyncio.sleep(2 * FLUSH_EVERY)  # the gateway's last lines go first
            if tour:
                await _take_tour(config, url, console)
            console.print(invitation(url, keyed=bool(config.api_keys)))

        run_forever(serve(config, on_ready=on_ready, purpose="demo"))


@contextmanager
def _run_folder() -> Iterator[Path]:
    """Holds this run's config and state. It stays only where an error points to its logs."""
    folder, keep = Path(tempfile.mkdtemp(prefix="draftgate-demo-")), False
    try:
        yield folder
    except DraftgateError as error:
        keep = str(folder) in str(error)
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


async def _take_tour(config: Config, url: str, console: Console) -> None:
    headers = {"Authorization": f"Bearer {config.api_keys[0]}"} if config.api_keys else {}
    # No time limit: the gateway has its own, and a slow machine should still get its figures.
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=None, trust_env=False
    ) as client:
        request_lines.disabled = True  # the tour prints its own
        try:
            await Tour(client, list(config.models[MODEL_NAME].profiles), console).run()
        finally:
            request_lines.disabled = False


def invitation(url: str, keyed: bool) -> str:
    message = {"role": "user", "content": "Name three colours."}
    body = json.dumps({"model": MODEL_NAME, "messages": [message], "max_tokens": 40})
    if sys.platform == "win32":  # for cmd.exe, which has no single quotes
        data = '"' + body.replace('"', '\\"') + '"'
    else:
        data = f"'{body}'"
    headers = '-H "Content-Type: application/json"'
    if keyed:
        headers += ' -H "Authorization: Bearer YOUR_KEY"'
    return (
        "\nThe gateway stays up until Ctrl+C. Try it; the X-Draftgate headers say what ran:\n\n"
        f"  curl -i {url}/v1/chat/completions {headers} -d {data}\n"
        f"\nStatus page: {url}/draftgate/"
    )
