"""How many values a flag takes, for when there is no binary to ask."""

from draftgate.engine.args import flags

_WITH_A_TWIN = """
--agent --cache-idle-slots --cache-prompt --cont-batching --context-shift --cors-credentials
--direct-io --escape --jinja --kv-offload --kv-unified --log-prefix --log-timestamps --mmap
--mmproj-auto --mmproj-offload --models-autoload --op-offload --perf --prefill-assistant
--reasoning-preserve --repack --skip-chat-parsing --slots --spec-draft-backend-sampling --warmup
--webui --webui-mcp-proxy
"""
_ALONE = """
--backend-sampling --cache-list --check-tensors --completion-bash --cpu-moe --cpu-moe-draft
--embeddings --fim-qwen-14b-spec --fim-qwen-7b-spec --help --ignore-eos --license --list-devices
--log-disable --lora-init-without-apply --metrics --mlock --no-host --offline --props --reranking
--reuse-port --special --spm-infill --swa-full --verbose --verbose-prompt --version
"""
TWO_WAY = frozenset(_WITH_A_TWIN.split())  # each has a `--no-` twin
_SWITCHES = TWO_WAY | frozenset(_ALONE.split())
ON_OFF_OR_AUTO = ("--flash-attn", "--reasoning", "--fit", "--log-colors")
_TAKE_TWO = (
    "--control-vector-layer-range",
    "--control-vector-scaled",
    "--lora-scaled",
    "--spec-replace",
)


def most_values(flag: str) -> int:
    name = flags.canonical(flag)
    if name in _SWITCHES or name.startswith("--no-") or name.endswith("-default"):
        return int(name == "--no-spec-type")
    return 2 if name in _TAKE_TWO else 1
