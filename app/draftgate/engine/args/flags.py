"""What is known of llama-server's flags without asking a binary."""

import re
from functools import lru_cache

# A flag's spellings. The first is the one that the most builds accept.
_SPELLINGS = """
--help -h --usage
--threads -t
--threads-batch -tb
--cpu-mask -C
--cpu-range -Cr
--cpu-mask-batch -Cb
--cpu-range-batch -Crb
--ctx-size -c
--n-predict -n --predict
--batch-size -b
--ubatch-size -ub
--flash-attn -fa
--kv-offload -kvo
--no-kv-offload -nkvo
--no-repack -nr
--cache-type-k -ctk
--cache-type-v -ctv
--defrag-thold -dt
--direct-io -dio
--no-direct-io -ndio
--device -dev
--override-tensor -ot
--cpu-moe -cmoe
--n-cpu-moe -ncmoe
--n-gpu-layers -ngl --gpu-layers
--split-mode -sm
--tensor-split -ts
--main-gpu -mg
--fit -fit
--fit-target -fitt
--fit-ctx -fitc
--model -m
--model-url -mu
--docker-repo -dr
--hf-repo -hf -hfr
--hf-file -hff
--hf-repo-v -hfv -hfrv
--hf-file-v -hffv
--hf-token -hft
--verbose -v --log-verbose
--verbosity -lv --log-verbosity
--escape -e
--seed -s
--sampling-seq --sampler-seq
--temp --temperature
--top-nsigma --top-n-sigma
--typical --typical-p
--logit-bias -l
--json-schema -j
--json-schema-file -jf
--backend-sampling -bs
--ctx-checkpoints -ctxcp --swa-checkpoints
--checkpoint-every-n-tokens -cpent
--cache-ram -cram
--kv-unified -kvu
--no-kv-unified -no-kvu
--reverse-prompt -r
--special -sp
--parallel -np
--cont-batching -cb
--no-cont-batching -nocb
--mmproj -mm
--mmproj-url -mmu
--no-mmproj --no-mmproj-auto
--alias -a
--webui --ui
--no-webui --no-ui
--webui-config --ui-config
--webui-config-file --ui-config-file
--webui-mcp-proxy --ui-mcp-proxy
--no-webui-mcp-proxy --no-ui-mcp-proxy
--embeddings --embedding
--reranking --rerank
--timeout -to
--reasoning -rea
--slot-prompt-similarity -sps
--model-vocoder -mv
--cache-list -cl
--lookup-cache-static -lcs
--lookup-cache-dynamic -lcd
--model-draft -md --spec-draft-model
--hf-repo-draft -hfd -hfrd --spec-draft-hf
--n-gpu-layers-draft -ngld --gpu-layers-draft --spec-draft-ngl
--device-draft -devd --spec-draft-device
--ctx-size-draft -cd
--cache-type-k-draft -ctkd --spec-draft-type-k
--cache-type-v-draft -ctvd --spec-draft-type-v
--threads-draft -td --spec-draft-threads
--threads-batch-draft -tbd --spec-draft-threads-batch
--cpu-mask-draft -Cd --spec-draft-cpu-mask
--cpu-range-draft -Crd --spec-draft-cpu-range
--cpu-mask-batch-draft -Cbd --spec-draft-cpu-mask-batch
--cpu-strict-draft --spec-draft-cpu-strict
--cpu-strict-batch-draft --spec-draft-cpu-strict-batch
--prio-draft --spec-draft-prio
--prio-batch-draft --spec-draft-prio-batch
--poll-draft --spec-draft-poll
--poll-batch-draft --spec-draft-poll-batch
--override-tensor-draft -otd --spec-draft-override-tensor
--cpu-moe-draft -cmoed --spec-draft-cpu-moe
--n-cpu-moe-draft -ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe
--draft-p-min --spec-draft-p-min
--draft-p-split --spec-draft-p-split
--draft-max --draft --draft-n
--draft-min --draft-n-min
"""
# Earlier releases did not know these spellings, so the keys of stored speeds keep them as written.
_LATER_SPELLINGS = """
--load-mode -lm
--checkpoint-min-step -cms
--agent -ag
--no-agent -no-ag
"""
_GROUPS = [tuple(line.split()) for line in (_SPELLINGS + _LATER_SPELLINGS).splitlines() if line]
_GROUP_OF = {spelling: group for group in _GROUPS for spelling in group}
ALL_SPELLINGS = tuple(_GROUP_OF)

FLAG = re.compile(r"--?[A-Za-z][\w.-]*")

SECRET = frozenset({"--api-key", "--hf-token", "--mcp-servers-json", "--connect-code"})
# Free text, which may itself look like a flag.
TAKES_ANY_TEXT = SECRET | {
    "--reverse-prompt",
    "--dry-sequence-breaker",
    "--reasoning-budget-message",
}
# Repeats add up, where other flags keep their last value.
REPEATABLE = frozenset(
    {
        "--alias",
        "--api-key",
        "--api-key-file",
        "--control-vector",
        "--control-vector-scaled",
        "--dry-sequence-breaker",
        "--logit-bias",
        "--lora",
        "--lora-scaled",
        "--override-kv",
        "--override-tensor",
        "--override-tensor-draft",
        "--reverse-prompt",
        "--spec-replace",
        "--spec-type",
    }
)
# Flags that name one file, and those that name a comma-separated list of them.
WEIGHTS = ("--model", "--model-draft", "--mmproj", "--model-vocoder")
ADAPTERS = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")
OTHER_INPUTS = (
    "--chat-template-file",
    "--grammar-file",
    "--json-schema-file",
    "--lookup-cache-static",
    "--webui-config-file",
)
OTHER_PATHS = ("--api-key-file", "--log-file", "--lookup-cache-dynamic", "--media-path", "--path")
PATHS = frozenset(WEIGHTS + ADAPTERS + OTHER_INPUTS + OTHER_PATHS)
MODEL_SOURCES = ("--model", "--hf-repo", "--model-url", "--docker-repo")
DRAFTER_SOURCES = ("--model-draft", "--hf-repo-draft")
GATEWAY_OWNED = (
    "--host",
    "--port",
    "--reuse-port",
    "--api-key",
    "--api-key-file",
    "--slot-save-path",
)

# These open routes or tunnels that would bypass the gateway's keys, so no backend gets them.
KEPT_FROM_BACKENDS = (
    *("--agent", "--mcp-servers-config", "--mcp-servers-json", "--tools-runtime"),
    *("--connect", "--connect-code"),
)
# The default port of a preset, by how its name starts. The binary's help does not state these.
PRESET_PORTS = {"--embd-": 8011, "--fim-": 8012, "--gpt-oss-": 8013, "--vision-": 8014}

_TLS = "draftgate serves plain HTTP. Remove it, and put a TLS proxy such as Caddy in front"
_ROUTER = "it is for a router, which names no model. Remove it, or `draftgate import` the router"
_PRESET = "its drafter cannot be switched off. Name the two models with -hf and -hfd instead"
_BUILT_IN = "it opens llama-server routes that draftgate keeps closed. Remove it"
_NO_SERVER = "it makes llama-server print and exit. Run that without draftgate"
# Flag -> why the gateway cannot honour it, and what to do.
UNSUPPORTED = {
    "--ssl-key-file": _TLS,
    "--ssl-cert-file": _TLS,
    "--api-prefix": "draftgate serves at the root. Remove it, or add the prefix in a proxy",
    "--models-dir": _ROUTER,
    "--models-preset": _ROUTER,
    "--fim-qwen-7b-spec": _PRESET,
    "--fim-qwen-14b-spec": _PRESET,
    "--tools": _BUILT_IN,
    "--webui-mcp-proxy": _BUILT_IN,
    "--help": _NO_SERVER,
    "--version": _NO_SERVER,
    "--list-devices": _NO_SERVER,
    "--cache-list": _NO_SERVER,
}


def looks_like_flag(token: str) -> bool:
    return FLAG.fullmatch(token) is not None


@lru_cache(maxsize=4096)
def canonical(flag: str) -> str:
    """One name for all of a flag's spellings, and for slips in its dashes such as `--np`."""
    if flag in _GROUP_OF:
        return _GROUP_OF[flag][0]
    name = flag.lstrip("-").replace("_", "-")  # llama-server reads _ as - too
    for spelling in (f"--{name}", f"-{name}"):
        if spelling in _GROUP_OF:
            return _GROUP_OF[spelling][0]
    return f"--{name}" if flag.startswith("--") or len(name) > 6 else flag


def stored_name(flag: str) -> str:
    """The flag's name in the keys of stored speeds, which must never change."""
    return flag if flag in _LATER_SPELLINGS.split() else canonical(flag)


def spellings(flag: str) -> tuple[str, ...]:
    name = canonical(flag)
    return _GROUP_OF.get(name, (name,))


def negation(flag: str) -> str:
    name = canonical(flag)
    return canonical(f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}")


def is_speculative(flag: str) -> bool:
    name = canonical(flag)
    is_for_the_drafter = "draft" in name.split("-")
    return is_for_the_drafter or name.startswith(("--spec-", "--no-spec-", "--lookup-cache-"))
