from types import SimpleNamespace

import pynvml
import pytest


@pytest.fixture(autouse=True)
def all_gpus_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML. Append cards to `.cards`; a field set to an NVMLError is raised."""
    state = SimpleNamespace(cards=[], init=None, open=0)

    def reply(value):
        if isinstance(value, Exception):
            raise value
        return value

    def init():
        reply(state.init)
        state.open += 1

    def shutdown():
        state.open -= 1

    def memory(card):
        total, free = reply(card["memory"])
        return SimpleNamespace(total=total, free=free, used=total - free)

    def processes(card):
        running = reply(card.get("processes", {}))
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in running.items()]

    calls = {
        "nvmlInit": init,
        "nvmlShutdown": shutdown,
        "nvmlDeviceGetCount": lambda: len(state.cards),
        "nvmlDeviceGetHandleByIndex": lambda index: reply(state.cards[index]),
        "nvmlDeviceGetName": lambda card: reply(card.get("name", "RTX 5090")),
        "nvmlDeviceGetUUID": lambda card: reply(card.get("uuid", "GPU-0")),
        "nvmlDeviceGetPciInfo": lambda card: SimpleNamespace(busId=card.get("bus", "")),
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": processes,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    return state
