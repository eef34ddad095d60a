"""What memory there is, what each backend needs, and which backends fit together.

Everything here blocks, apart from the methods of `Budget` and `Footprint`.
"""

from draftgate.memory.budget import Budget, after_out_of_memory
from draftgate.memory.devices import Devices, device_fingerprint, read_devices, with_listed
from draftgate.memory.estimates import context_with_room, estimate
from draftgate.memory.footprint import HOST, Footprint, stated
from draftgate.memory.measurement import is_released, measure, usage
from draftgate.memory.nvml import Gpu, read_utilisation

__all__ = [
    "HOST",
    "Budget",
    "Devices",
    "Footprint",
    "Gpu",
    "after_out_of_memory",
    "context_with_room",
    "device_fingerprint",
    "estimate",
    "is_released",
    "measure",
    "read_devices",
    "read_utilisation",
    "stated",
    "usage",
    "with_listed",
]
