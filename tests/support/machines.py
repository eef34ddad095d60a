"""Machines that the tests cannot run on, as `read_devices` would report them."""

from draftgate.memory import Devices, Gpu

MIB = 2**20
GIB = 2**30


def card(index, gib, model="RTX"):
    return Gpu(index, model, f"GPU-{index}{index}ab", gib * GIB, gib * GIB - 300 * MIB)


LAPTOP = Devices(8 * GIB, 5 * GIB)
SERVER = Devices(256 * GIB, 250 * GIB)
RTX_5090 = Devices(64 * GIB, 60 * GIB, (card(0, 32),))
TWO_CARDS = Devices(128 * GIB, 120 * GIB, (card(0, 24, "RTX 4090"), card(1, 96, "RTX 6000")))
SPARK = Devices(120 * GIB, 115 * GIB, (Gpu(0, "GB10", "GPU-00ab", None, None),))
