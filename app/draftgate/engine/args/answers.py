"""Which of a command's settings bear on what the model answers."""

from collections.abc import Mapping, Sequence

from draftgate.engine.args import flags, variables
from draftgate.engine.args.llama_args import LlamaArgs

# These change speed, memory or logging, and an answer by rounding at most. Any other flag counts
# as changing the answer, since a new one is as likely to be a sampler as not.
_LEAVE_IT_ALONE = """
--threads --threads-batch --threads-http --prio --prio-batch --poll --poll-batch --numa --rpc
--batch-size --ubatch-size --flash-attn --parallel --cont-batching --kv-unified --swa-full
--device --n-gpu-layers --split-mode --tensor-split --main-gpu --override-tensor --n-cpu-moe
--n-cpu-ffn --moe-cache-mib --fit --fit-target --kv-offload --op-offload --mmproj-offload
--mmap --mlock --direct-io --load-mode --repack --warmup --check-tensors --defrag-thold
--cache-ram --cache-prompt --cache-reuse --cache-idle-slots --slot-prompt-similarity
--ctx-checkpoints --checkpoint-every-n-tokens --checkpoint-min-step --backend-sampling
--verbose --verbosity --perf --metrics --props --slots --webui --webui-config --webui-config-file
--path --timeout --sse-ping-interval --sleep-idle-seconds --offline --hf-token --alias --tags
--run-time-repack -rtr --fused-moe -fmoe --attention-max-batch -amb --mla-use -mla
"""
_NEUTRAL = {*_LEAVE_IT_ALONE.split(), *flags.GATEWAY_OWNED, *flags.KEPT_FROM_BACKENDS}
_NEUTRAL_FAMILIES = ("--cpu-", "--log-", "--no-log-", "--cors-", "--no-cors-")
CONTEXT = "--ctx-size"


def answer_settings(args: LlamaArgs, env: Mapping[str, str]) -> dict[str, object]:
    """The settings by flag or variable. Two commands with equal settings answer alike."""
    settings: dict[str, object] = {
        flag: tuple(map(_number_or_text, values))
        for flag, values in args.where(lambda o: _bears(o.name)).as_dict().items()
    }
    # A smaller context refuses a prompt, or ends an answer, that a larger one would not.
    if (context := args.integer(CONTEXT)) is not None:
        settings[CONTEXT] = args.context_per_request(context)
    named = {name: variables.flag_for(name) for name in env}
    return settings | {name: env[name] for name, flag in named.items() if flag and _bears(flag)}


def differing(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """The flags and variables on which these settings disagree."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def _bears(flag: str) -> bool:
    is_listed = flag in _NEUTRAL or flags.negation(flag) in _NEUTRAL
    return not (is_listed or flag.startswith(_NEUTRAL_FAMILIES) or flags.is_speculative(flag))


def _number_or_text(value: str) -> str:
    try:
        return repr(float(value))
    except ValueError:
        return value
