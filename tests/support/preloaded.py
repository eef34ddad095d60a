"""What the process that forks the gateways imports, once for all of them."""

import gc
from importlib import import_module

from draftgate.cli.main import COMMANDS

_COMMANDS = [f"draftgate.cli.{module}" for module in COMMANDS.values() if module != "demo"]
_AS_IT_STARTS = ["draftgate.service.server", "uvloop", "uvicorn.lifespan.off", "encodings.idna"]
_MAIN = ["pytest"]  # each child first imports its parent's main module

for name in (*_COMMANDS, *_AS_IT_STARTS, *_MAIN):
    import_module(name)
gc.freeze()  # or a child's collector would touch, and so copy, every page of it
