"""llama-server's LLAMA_* variables, as the flags that they stand for."""

from collections.abc import Mapping

from draftgate.engine.args import flags
from draftgate.engine.args.llama_args import LlamaArgs, Option

# Only those that the gateway reads or must keep from `off`. The binary reads the others itself.
_NAMED_AS_FLAGS = """
--model --model-url --docker-repo --hf-repo --hf-file --mmproj --mmproj-url --alias --host --port
--api-key-file --api-prefix --ssl-key-file --ssl-cert-file --models-dir --models-preset --tools
--ctx-size --flash-attn --cache-type-k --cache-type-v --cache-ram --n-gpu-layers --device --threads
--split-mode --tensor-split --main-gpu --n-cpu-moe --override-tensor --fit --fit-target --fit-ctx
--pooling --chat-template-file --timeout --load-mode --slot-save-path --log-verbosity
--log-file --models-max --rpc
--spec-type --model-draft --spec-draft-model --spec-draft-n-max --spec-draft-n-min --draft-max
--draft-min --draft-p-min --spec-draft-p-min --draft-p-split --spec-draft-p-split
--n-gpu-layers-draft --ctx-size-draft --cache-type-k-draft --cache-type-v-draft --n-cpu-moe-draft
--spec-draft-n-cpu-moe --mcp-servers-config --mcp-servers-json --tools-runtime
"""
_SWITCHES_NAMED_AS_FLAGS = """
--kv-unified --cache-idle-slots --mmap --repack --kv-offload --cache-prompt --webui --ui --agent
--spec-draft-backend-sampling --models-autoload
"""
# These have no `--no-` twin.
_ONE_WAY_SWITCHES = """
--swa-full --mlock --cpu-moe --embeddings --reranking --cpu-moe-draft --spec-draft-cpu-moe
--webui-mcp-proxy --ui-mcp-proxy --reuse-port
"""


def _by_variable(listed: str) -> dict[str, str]:
    return {"LLAMA_ARG_" + flag[2:].upper().replace("-", "_"): flag for flag in listed.split()}


VALUED = _by_variable(_NAMED_AS_FLAGS) | {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_LOG_VERBOSITY": "--log-verbosity",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_N_PREDICT": "--n-predict",
    "LLAMA_ARG_HFD_REPO": "--hf-repo-draft",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--hf-repo-draft",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--cache-type-k-draft",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--cache-type-v-draft",
}
TWO_WAY = _by_variable(_SWITCHES_NAMED_AS_FLAGS) | {"LLAMA_ARG_ENDPOINT_SLOTS": "--slots"}
ONE_WAY = _by_variable(_ONE_WAY_SWITCHES)
TRUE = ("1", "true", "on", "enabled")
FALSE = ("0", "false", "off", "disabled")
_NAMED_OTHERWISE = {
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_DIO": "--direct-io",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
}


def flag_for(variable: str) -> str | None:
    """The usual name of the flag that a variable stands for, if it stands for one."""
    flag = VALUED.get(variable) or TWO_WAY.get(variable) or _NAMED_OTHERWISE.get(variable)
    if flag is None and variable.startswith("LLAMA_ARG_"):
        flag = variable.replace("LLAMA_ARG_", "--").lower()
    return flag and flags.canonical(flag)


def is_speculative(variable: str) -> bool:
    return variable.startswith("LLAMA_ARG_") and bool({"SPEC", "DRAFT"} & {*variable.split("_")})


def lift_variables(args: LlamaArgs, env: Mapping[str, str]) -> tuple[LlamaArgs, dict[str, str]]:
    """Turn variables into flags, and return the variables that are left. A written flag wins."""
    lifted: list[Option] = []
    rest: dict[str, str] = {}
    for name, value in env.items():
        option = _option(name, value)
        if option is None:
            rest[name] = value
        elif option.flag and (option.name in flags.REPEATABLE or args.switch(option.flag) is None):
            lifted.append(option)
    lifted.sort(key=lambda option: option.name != "--rpc")  # it makes the devices that others name
    return LlamaArgs.of(lifted) + args, rest


def _option(name: str, value: str) -> Option | None:
    """None for a variable that is not ours to read; no flag for one that sets nothing."""
    is_on = value.strip().lower() in TRUE
    if name in VALUED:
        return Option(VALUED[name], (value,)) if value else Option("")
    if name in ONE_WAY:
        return Option(ONE_WAY[name] if is_on else "")
    if name in TWO_WAY:
        return Option(TWO_WAY[name] if is_on else flags.negation(TWO_WAY[name]))
    if (positive := name.replace("LLAMA_ARG_NO_", "LLAMA_ARG_")) in TWO_WAY:
        return Option(flags.negation(TWO_WAY[positive]))  # whatever its value, as in llama.cpp
    return None
