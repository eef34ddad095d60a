"""The demo's plain command, whose drafter loses, and the config that is made of it."""

import os
from pathlib import Path

import psutil

from draftgate.config.load import load_config
from draftgate.config.merge import settings_for
from draftgate.config.schema import OFF, Config
from draftgate.config.server_command import read_command
from draftgate.demo.models import MODELS
from draftgate.importing.writing import write_config

MODEL_NAME = "smollm2"
# On a CPU, only F32 weights make a batch of drafted tokens clearly cheaper than one at a time.
TARGET = MODELS["360m-f32"]
DRAFTER = MODELS["135m-q8"]
_DRAFTING = "--spec-type draft-simple --spec-draft-n-max 16 --spec-draft-p-min 0"
_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 48"
_MOST_THREADS = 4  # ample for a model this small


def _threads() -> int:
    """One core stays free: llama.cpp's threads spin, and all stall when one is pushed aside."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(cores - 1, _MOST_THREADS))


def demo_command(llama_server: Path, cache: Path) -> list[str]:
    return [
        str(llama_server),
        *("-m", str(TARGET.path_in(cache)), "--alias", MODEL_NAME),
        *("-c", "4096", "-np", "1", "-t", str(_threads())),
        *("-md", str(DRAFTER.path_in(cache)), *_DRAFTING.split()),
    ]


def demo_config(file: Path, command: list[str], listen: str | None) -> Config:
    """Write `file` and load it like any config, so that DRAFTGATE_* variables apply."""
    typed = read_command(command[0], command[1:], {})
    settings, _ = settings_for([typed], file.parent, guarded=True, placed=True)
    profiles = settings["models"][MODEL_NAME]["profiles"]
    # The search would derive an n-gram profile too, but only once the tour is over.
    profiles |= {"ngram": {"args": _NGRAM}, OFF: profiles.pop(OFF, {})}
    # A state folder of its own: the tour starts with nothing learned, and a real gateway of this
    # user keeps its speeds.
    file.write_text(write_config({"state_dir": "state"} | settings, []), encoding="utf-8")
    return load_config(file, listen)
