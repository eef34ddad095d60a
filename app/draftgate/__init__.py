"""A gateway that runs each request on the llama-server config that finishes it soonest."""

__version__ = "0.1.0"
