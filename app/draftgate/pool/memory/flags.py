"""The llama-server flags that decide memory. A value that the server would reject is ignored."""

from draftgate.config.llama_args import LlamaArgs


def whole_number(args: LlamaArgs, flag: str, default: int) -> int:
    try:
        return max(min(int(args.value(flag) or ""), 2**31), -1)
    except ValueError:
        return default


def is_off(args: LlamaArgs, flag: str) -> bool:
    return (args.value(flag) or "").lower() in ("off", "0", "false", "disabled")


def maps_weights(args: LlamaArgs) -> bool:
    mode = args.value("--load-mode") or "mmap"
    return ("mmap" in mode or mode == "auto") and not _written(args, "--no-mmap")


def repacks_weights(args: LlamaArgs) -> bool:
    return not _written(args, "--no-repack", "-nr")


def offloads_cache(args: LlamaArgs) -> bool:
    return not _written(args, "--no-kv-offload", "-nkvo")


def offloads_projector(args: LlamaArgs) -> bool:
    return not _written(args, "--no-mmproj-offload")


def _written(args: LlamaArgs, *spellings: str) -> bool:
    return any(spelling in args.tokens for spelling in spellings)
