"""What memory there is, what each backend needs, and which backends fit together.

Everything here blocks, apart from the methods of `Budget` and `Footprint`.
"""

from draftgate.memory.budget import Budget, after_out_of_memory
from draftgate.memory.devices import Devices, device_fingerprint, read_devices
from draftgate.memory.estimates import estimate
from draftgate.memory.footprint import HOST, Footprint, stated
from draftgate.memory.measurement import is_released, measure, usage
from draftgate.memory.nvml import Gpu

__all__ = [
    "HOST",
    "Budget",
    "Devices",
    "Footprint",
    "Gpu",
    "after_out_of_memory",
    "device_fingerprint",
    "estimate",
    "is_released",
    "measure",
    "read_devices",
    "stated",
    "usage",
]
