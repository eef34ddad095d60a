"""The user's command on a real device that is not the CPU."""

import os
import signal

import pytest

from tests.support import real
from tests.support.devices import Device, rpc_server, vulkan_variables
from tests.support.gateway import serve, wait_until

pytestmark = pytest.mark.real

SMALL = ["-t", "1", "-np", "1", "-ub", "16", "--no-warmup"]


@pytest.fixture(params=["vulkan", "rpc"])
def device(request, tmp_path):
    if request.param == "vulkan":
        yield Device(tmp_path, real.conda_build(9222), vulkan_variables())
    else:
        with rpc_server() as peer:
            yield Device(tmp_path, real.llama_server(), peer=peer)


def config_for(device, *more, search=False):
    """The model has 54 MiB of weights to offload, and 16 MiB of cache at its full context."""
    args = ["-m", str(real.tiny_model("moe", real.WHOLE_VOCABULARY)), *SMALL, *device.args, *more]
    settings = {"llama_server": str(device.binary), "probe": False, "idle_after": 0.2}
    return settings | {"models": {"m": {"args": args, "search": search}}}


def ready(gateway, unlike=None):
    def backend():
        found = gateway.model()["backends"]["off"]
        return found["state"] == "ready" and found["pid"] != unlike and found

    return wait_until(backend, 90, gateway.output)


def load_again(gateway):
    pid = ready(gateway)["pid"]
    os.kill(pid, signal.SIGKILL)
    return ready(gateway, unlike=pid)


def last_load(gateway):
    return (gateway.state_dir / "logs" / "m@off.log").read_text().rpartition("loaded meta data")[2]


def wait_for_all_it_had(gateway):
    wait_until(lambda: not ready(gateway)["degraded"], 60, gateway.output)


def test_a_reload_with_less_memory_cuts_the_context_as_the_command_would(device, tmp_path):
    with serve(tmp_path, config_for(device)) as gateway:
        assert gateway.model()["context_length"] == 32768
        device.leave(68)
        backend = load_again(gateway)
        assert gateway.model()["context_length"] < 30000
        assert "tokens of context, where its first load had 32768" in backend["degraded"]
        assert "model buffer size =    54." in last_load(gateway)
        device.give_back()
        wait_for_all_it_had(gateway)
        assert gateway.model()["context_length"] == 32768


def test_experts_that_fit_moves_are_seen_though_no_layer_moves(device, tmp_path):
    with serve(tmp_path, config_for(device, "-c", "1024", "-ngl", "auto")) as gateway:
        device.leave(40)
        backend = load_again(gateway)
        assert "offloaded 5/5 layers" in last_load(gateway)
        assert f"weights on {device.name}, where its first load had 54 MiB" in backend["degraded"]


def test_a_candidate_that_moves_experts_is_refused(device, tmp_path):
    device.leave(40, when="--spec-type")
    config = config_for(device, "-c", "1024", search=True) | {"idle_after": "1h"}
    with serve(tmp_path, config) as gateway:
        pin = {"x-draftgate-profile": "ngram"}
        reply = gateway.http.post("/tokenize", json={"content": "Hello"}, headers=pin)
        assert reply.status_code == 503
        assert f"weights on {device.name}, where the command has 54 MiB" in reply.text


def test_a_device_that_has_gone_is_named_and_used_again_when_it_returns(device, tmp_path):
    with serve(tmp_path, config_for(device, "-c", "1024")) as gateway:
        device.take_away()
        assert device.name.removeprefix("rpc:") in load_again(gateway)["degraded"]
        assert gateway.metric("backend_degraded") == 1
        assert gateway.chat("Hello", max_tokens=40).status_code == 200
        assert not any(row["requests"] for row in gateway.profiles()["off"]["speeds"])
        device.give_back()
        wait_for_all_it_had(gateway)
        assert gateway.metric("backend_degraded") == 0
        assert "model buffer size =    54." in last_load(gateway)


def test_a_model_on_two_rpc_servers_is_searched_and_outlives_the_loss_of_one(tmp_path):
    with rpc_server() as first, rpc_server() as second:
        args = f"-c 1024 -t 1 --temp 0 --rpc {first.address},{second.address}".split()
        model = {"args": ["-m", str(real.tiny_model("hybrid-mtp")), *args], "search": True}
        config = {"llama_server": real.llama_server(), "idle_after": 0.5, "models": {"m": model}}
        with serve(tmp_path, config) as gateway:

            def serving():
                backends = gateway.model()["backends"].values()
                return next((b for b in backends if b["state"] == "ready"), {})

            def is_on_both():
                lines = "\n".join(serving().get("device_lines", ()))
                return all(f"[{peer.address}] model buffer" in lines for peer in (first, second))

            def loads_of_the_head():
                return gateway.output().count("@mtp-n3: ready")

            assert is_on_both()
            answer = gateway.chat("Hello", max_tokens=16).json()["choices"]
            second.kill()
            assert gateway.chat("Hello", max_tokens=16).json()["choices"] == answer
            wait_until(lambda: second.address in (serving().get("degraded") or ""))
            second.start()
            wait_until(is_on_both, 60, gateway.output)
            assert gateway.chat("Hello", max_tokens=16).json()["choices"] == answer

            wait_until(loads_of_the_head, 60, gateway.output)
            first.kill()  # in the middle of a replay
            wait_until(lambda: first.address in (serving().get("degraded") or ""))
            before = loads_of_the_head()
            first.start()
            wait_until(lambda: loads_of_the_head() > before, 60, gateway.output)
            assert "mtp-n3" not in str(gateway.model()["search"]["dropped"])


def test_a_command_that_names_a_peers_device_starts_when_the_peer_does(tmp_path):
    with rpc_server() as peer:
        device = Device(tmp_path, real.llama_server(), peer=peer)
        with serve(tmp_path, config_for(device, "-c", "1024", "--device", "RPC0")) as gateway:
            peer.kill()
            wait_until(lambda: gateway.profiles()["off"]["state"] == "failed", what=gateway.output)
            refusal = gateway.chat("Hello", max_tokens=4)
            assert refusal.status_code == 503 and peer.address in refusal.text
            peer.start()
            wait_until(lambda: gateway.chat("Hello", max_tokens=4).is_success, 5, gateway.output)
