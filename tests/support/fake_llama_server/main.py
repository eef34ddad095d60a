"""Start-up: the command line, the load log and the journal that tests read."""

import json
import sys
import time
from pathlib import Path

from . import process
from .options import Options

_NOTED_VARIABLES = ("LLAMA_", "CUDA_", "GGML_", "XDG_", "AIP_", "DRAFTGATE_", "FAKE_")


def main(folder):
    """`folder` holds the flags built into this binary, and gets one journal per process."""
    process.current.set(process.OwnProcess())
    if options := read_command(folder):
        import asyncio  # most of the start-up time, which --help need not pay

        asyncio.run(serve(options, folder))


def read_command(folder):
    """The options to serve with. None for a command that has printed all that it had to."""
    own = process.current.get()
    built_in = json.loads(Path(folder, "flags.json").read_text())
    if built_in["subcommand"]:
        if own.args[:1] != ["serve"]:
            return own.print("Available commands:\n  serve           HTTP API server")
        del own.args[0]
    argv = built_in["always"] + own.args
    for word, flags in built_in["when"].items():
        argv += flags if word in own.args else []
    options = Options(argv, own.env)
    config = Path(own.env.get("XDG_CONFIG_HOME", "none"), "llama.cpp", "config.ini")
    if options.era == "current" and config.exists():
        log(f"using config file: {config}")
    if options.get("--help"):
        own.print(options.help())
        sys.exit(options.era == "ik")
    if options.get("--version"):
        return log("version: 1 (fake)\nbuilt with Python")
    if options.get("--list-devices"):
        device, free = _gpu(options.settings)
        listed = f"\n  {device}: Fake GPU (32768 MiB, {free} MiB free)" if free else ""
        return own.print(f"Available devices:{listed}")
    return options


def log(text):
    process.current.get().log(text)


def _open_journal(folder, own):
    journal = (folder / f"{time.time_ns()}-{own.pid}.jsonl").open("a", buffering=1)

    def record(kind, fields):
        if own.is_alive:
            journal.write(json.dumps([kind, time.time(), fields]) + "\n")

    return record


def _launches_like(settings, folder):
    firsts = (path.read_text().partition("\n")[0] for path in folder.iterdir())
    return sum(json.loads(line)[2]["settings"] == repr(settings) for line in firsts if line)


async def serve(options, folder):
    import asyncio

    from .server import Server
    from .web import Connection

    own, settings, journals = process.current.get(), options.settings, Path(folder, "journal")
    if settings.faulty_launches and _launches_like(settings, journals) >= settings.faulty_launches:
        settings = settings.healed()
    own.set_signals(ignores_sigterm=settings.ignore_sigterm)
    host, port = options.get("--host", "127.0.0.1"), options.number("--port", 8080)
    url = f"http://{host}:{port}"
    record = _open_journal(journals, own)
    env = {name: value for name, value in own.env.items() if name.startswith(_NOTED_VARIABLES)}
    launch = {"pid": own.pid, "url": url, "argv": own.args, "env": env}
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
