"""The llama-server flags that decide memory. A value that the server would reject is ignored."""

from draftgate.engine.args.llama_args import LlamaArgs


def whole_number(args: LlamaArgs, flag: str, default: int = 0, *, least: int = 0) -> int:
    number = args.integer(flag)
    return default if number is None else max(min(number, 2**31), least)


def is_off(args: LlamaArgs, flag: str) -> bool:
    return (args.value(flag) or "").lower() in ("off", "0", "false", "disabled")


def fits_layers(args: LlamaArgs) -> bool:
    """Whether `--fit` may move layers to the CPU. `-ngl auto` and `-ngl -1` are its default."""
    return not is_off(args, "--fit") and args.value("-ngl") in (None, "auto", "-1")


def maps_weights(args: LlamaArgs) -> bool:
    mode = args.value("--load-mode") or "mmap"
    copies = args.switch("--direct-io") or args.has("-rtr", "--run-time-repack")
    return ("mmap" in mode or mode == "auto") and args.switch("--mmap") is not False and not copies
