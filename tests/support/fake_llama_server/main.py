"""Start-up: the command line, the load log and the journal that tests read."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from .options import Options

_NOTED_VARIABLES = ("LLAMA_", "CUDA_", "GGML_", "XDG_", "AIP_", "DRAFTGATE_", "FAKE_")


def main(folder):
    """`folder` holds the flags built into this binary, and gets one journal per process."""
    built_in = json.loads(Path(folder, "flags.json").read_text())
    if built_in["subcommand"]:
        if sys.argv[1:2] != ["serve"]:
            return print("Available commands:\n  serve           HTTP API server")
        del sys.argv[1]
    argv = built_in["always"] + sys.argv[1:]
    for word, flags in built_in["when"].items():
        argv += flags if word in sys.argv else []
    options = Options(argv)
    own = Path(os.environ.get("XDG_CONFIG_HOME", "none"), "llama.cpp", "config.ini")
    if options.era == "current" and own.exists():
        log(f"using config file: {own}")
    if options.get("--help"):
        print(options.help())
        sys.exit(options.era == "ik")
    if options.get("--version"):
        return log("version: 1 (fake)\nbuilt with Python")
    if options.get("--list-devices"):
        device, free = _gpu(options.settings)
        listed = f"\n  {device}: Fake GPU (32768 MiB, {free} MiB free)" if free else ""
        return print(f"Available devices:{listed}")

    import asyncio  # most of the start-up time, which --help need not pay

    return asyncio.run(_serve(options, Path(folder, "journal")))


def log(text):
    print(text, file=sys.stderr, flush=True)


def _open_journal(folder):
    journal = (folder / f"{time.time_ns()}-{os.getpid()}.jsonl").open("a", buffering=1)
    return lambda kind, fields: journal.write(json.dumps([kind, time.time(), fields]) + "\n")


def _launches_like(settings, folder):
    firsts = (path.read_text().partition("\n")[0] for path in folder.iterdir())
    return sum(json.loads(line)[2]["settings"] == repr(settings) for line in firsts if line)


async def _serve(options, journals):
    import asyncio

    from .server import Server
    from .web import Connection

    settings = options.settings
    if settings.faulty_launches and _launches_like(settings, journals) >= settings.faulty_launches:
        settings = settings.healed()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if settings.ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    host, port = options.get("--host", "127.0.0.1"), options.number("--port", 8080)
    url = f"http://{host}:{port}"
    record = _open_journal(journals)
    env = {name: value for name, value in os.environ.items() if name.startswith(_NOTED_VARIABLES)}
    launch = {"pid": os.getpid(), "url": url, "argv": sys.argv[1:], "env": env}
    record("launch", launch | {"cwd": str(Path.cwd()), "settings": repr(options.settings)})
    server = Server(options, settings, record)
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(server.handle), host, port, backlog=2048
        )
    except OSError:
        sys.exit(f"srv start: couldn't bind HTTP server socket, hostname: {host}, port: {port}")
    log(f"srv    load_model: loading model '{server.model_path}'")
    await asyncio.sleep(settings.load_seconds)
    _load(options, settings, server)
    server.loading = False
    log(f"main: model loaded\nmain: server is listening on {url}")
    await listener.serve_forever()


def _load(options, settings, server):
    failure = settings.fail
    for flag, what in (("-md", "draft model"), ("-m", "model")):
        if (path := options.get(flag)) and not Path(path).exists():
            failure = (
                "llama_model_load: error loading model: "
                f"llama_model_loader: failed to load model from {path}\n"
                f"srv    load_model: failed to load {what}, '{path}'"
            )
    if failure:
        sys.exit(f"{failure}\nmain: exiting due to model loading error")
    if settings.log:
        log(settings.log)
    if options.era in ("old", "ik") or options.number("-lv", 3) >= 4:
        _log_buffers(options, "-m", settings.memory, server.slots)
        if options.era != "ik":
            log(f"Flash Attention {'' if options.era == 'current' else 'was auto, set to '}enabled")
        if options.get("-md"):
            _log_buffers(options, "-md", settings.memory / 4, server.slots)
    if settings.never_drafts:
        log("srv    load_model: speculative decoding not supported by this context")
    elif server.draft_length:
        log("srv    load_model: speculative decoding context initialized")


def _gpu(settings):
    """Its name and the MiB that are free on it now. With none, "CPU" and 0."""
    free = int(Path(settings.free_file).read_text()) if settings.free_file else 32000
    return (settings.device, free) if free and settings.device != "CPU" else ("CPU", 0)


def _log_buffers(options, flag, weights, slots):
    settings = options.settings
    (device, free), offloaded = _gpu(settings), 0
    if free:
        layers = min(settings.gpu_layers, int(31 * free / weights))  # as --fit decides
        offloaded = weights * layers / 31
        log(
            "llama_model_loader: loaded meta data with 24 key-value pairs and 51 tensors from "
            f"{options.get(flag)} (version GGUF V3 (latest))\n"
            f"print_info: file size   = {weights:.2f} MiB (8.50 BPW)\n"
            f"llama_prepare_model_devices: using device {device} (Fake GPU) (unknown id) "
            f"- {free} MiB free\n"
            f"load_tensors: offloaded {layers}/31 layers to GPU\n"
            f"load_tensors: {device:>12} model buffer size = {offloaded:8.2f} MiB"
        )
    log(
        f"load_tensors:   CPU_Mapped model buffer size = {weights - offloaded:8.2f} MiB\n"
        f"llama_context: n_seq_max     = {len(slots.all)}\n"
        f"llama_context: n_ctx         = {slots.total_context}\n"
        f"llama_context: n_ctx_seq     = {slots.context}\n"
        f"llama_context: kv_unified    = {str(slots.unified).lower()}\n"
        "llama_context:        CPU  output buffer size =     0.19 MiB\n"
        f"llama_kv_cache: {device:>10} KV buffer size =     2.00 MiB\n"
        f"sched_reserve: {device:>10} compute buffer size =     1.00 MiB"
    )
