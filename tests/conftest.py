"""Spreads the tests over workers, and keeps them away from the user's settings and state."""

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

_LOOPBACK = "127.0.0.1,localhost,::1"
_FOR_REAL_SERVERS = {
    # Whatever -t says, BLAS starts a thread for each core, and they spin while they wait.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Or each start loads every Vulkan driver. A test that wants a device names its driver.
    "VK_ICD_FILENAMES": os.devnull,
}

# A shell's background job ignores SIGINT, and so would every program that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The clients' SDKs are thousands of modules, which the collector would walk over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a fixture go to one worker. Any other goes to the next that is free."""
    for item in items:
        if _shares_a_fixture(item):
            item.add_marker(pytest.mark.xdist_group(item.path.name))


def _shares_a_fixture(item):
    used = item._fixtureinfo.name2fixturedefs.values()
    return any(fixture.scope in ("module", "package") for *_, fixture in used)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Session-wide, so that servers started by module fixtures are isolated too."""
    home = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("DRAFTGATE_", "LLAMA_")) or name == "FORCE_COLOR":
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("HF_HOME", str(home / "hub"))  # a router serves the models in its cache
        for name, value in _FOR_REAL_SERVERS.items():
            patch.setenv(name, value)
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, ",".join(filter(None, [os.environ.get(name), _LOOPBACK])))
        yield


@pytest.fixture(autouse=True)
def own_state_folder(clean_environment, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
