"""A stand-in for NVIDIA's library, for a gateway in the test's own process."""

from types import SimpleNamespace as Record

import pynvml


def one_gpu(monkeypatch, free_mib, utilisation=lambda: 0):
    """Of 32 GiB. Both are asked at each reading, and with nothing free the GPU has gone."""
    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: int(free_mib() > 0),
        "DeviceGetHandleByIndex": str,
        "DeviceGetName": str,
        "DeviceGetUUID": str,
        "DeviceGetPciInfo": lambda _: Record(busId="00000000:01:00.0"),
        "DeviceGetMemoryInfo": lambda _: Record(total=32 << 30, free=free_mib() << 20),
        "DeviceGetComputeRunningProcesses": lambda _: [],
        "DeviceGetUtilizationRates": lambda _: Record(gpu=utilisation()),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
