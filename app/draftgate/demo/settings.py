"""The demo's config: one small model under a drafter that loses, one that wins, and off."""

import os
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from draftgate.config.load import load_config
from draftgate.config.schema import Config
from draftgate.demo.models import MODELS

MODEL_NAME = "smollm2"
# On a CPU, only F32 weights make a batch of drafted tokens clearly cheaper than one at a time.
TARGET = MODELS["360m-f32"]
DRAFTER = MODELS["135m-q8"]
_MOST_THREADS = 4  # ample for a model this small


def _threads() -> int:
    """One core stays free: llama.cpp's threads spin, and all stall when one is pushed aside."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(cores - 1, _MOST_THREADS))


def demo_config(file: Path, llama_server: Path, cache: Path, listen: str | None) -> Config:
    """Write `file` and load it like any config, so that DRAFTGATE_* variables apply."""
    draft = "--spec-type draft-simple --spec-draft-n-max 16 --spec-draft-p-min 0"
    ngram = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 48"
    model = {
        "args": ["-m", str(TARGET.path_in(cache)), "-c", "4096", "-np", "1", "-t", str(_threads())],
        "search": True,
        "profiles": {
            "draft": {"args": ["-md", str(DRAFTER.path_in(cache)), *draft.split()]},
            "ngram": {"args": ngram},
        },
    }
    # A state folder of its own: the tour starts with nothing learned, and a real gateway of this
    # user keeps its lock and its speeds.
    settings = {
        "state_dir": "state",
        "llama_server": str(llama_server),
        "models": {MODEL_NAME: model},
    }
    yaml = YAML()
    yaml.default_flow_style = None
    yaml.width = 4096
    yaml.dump(settings, file)
    return load_config(file, listen)
