from tests.support.fake_llama import answer, fake_model
from tests.support.gateway import user, wait_until
from tests.support.scenes import filler, next_turn, route_of, scene, text_of
from tests.support.virtual.gateway import Threads, serve, sleep, virtual_time

SLOW_PREFILL = ("--fake-prefill-speed", 2000, "--fake-time-scale", 0.01)


def states(gateway, model=None):
    return {name: profile["state"] for name, profile in gateway.profiles(model).items()}


def test_a_rule_forces_a_swap_that_keeps_every_conversations_cache(tmp_path):
    setup = scene(tmp_path, *SLOW_PREFILL, alone=True, draft={"max_context": 3000}, explore=False)
    with virtual_time() as loop, serve(tmp_path, setup.config) as gateway:
        assert states(gateway) == {"draft": "ready", "off": "stopped"}
        wait_until(lambda: "forces a swap" in gateway.output())
        talks = [user(filler(2000, word)) for word in ("alpha", "bravo")]
        talks = [next_turn(talk, gateway.chat(talk), filler(1100)) for talk in talks]
        for talk in talks:
            reply = gateway.chat(talk)
            assert route_of(reply) == ("off", "rule")
            assert reply.json()["timings"]["cache_n"] >= 2000
        assert gateway.metric("switches_total", kind="swap") == 1
    assert loop.most_alive == 1
    assert "to make room for m@off, as a rule leaves" in gateway.output()


def test_off_is_timed_once_before_the_drafter_takes_the_memory(tmp_path):
    setup = scene(tmp_path, alone=True)
    for expected in ([False, True], [False, True, True]):
        with serve(tmp_path, setup.config):
            assert ["-md" in launch.argv for launch in setup.launches()] == expected
    assert "-c" not in setup.launches()[1].argv  # off alone would have left it more context


def test_one_swap_serves_many_and_nobody_starves(tmp_path):
    setup = scene(tmp_path, "--fake-speed", 400, args="-np 1", alone=True, probe=False)
    with serve(tmp_path, setup.config) as gateway, Threads(24) as threads:
        pins = ["draft", "off"] * 12
        replies = list(threads.map(lambda pin: gateway.chat("Hi", pin=pin), pins))
        assert [route_of(reply)[0] for reply in replies] == pins
        assert {text_of(reply) for reply in replies} == {answer()}
        assert 1 <= gateway.metric("switches_total", kind="swap") <= 5


def test_a_swap_waits_for_running_requests(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False)
    with serve(tmp_path, setup.config) as gateway, Threads(1) as threads:
        slow = threads.submit(gateway.chat, "[fake speed=25]", pin="draft")
        wait_until(lambda: gateway.metric("requests_in_flight"))
        assert text_of(gateway.chat("Hi", pin="off")) == text_of(slow.result()) == answer()
        assert all(len(record["attempts"]) == 1 for record in gateway.requests())


def test_a_swap_is_called_off_when_its_client_leaves(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False, heartbeat=0.3)
    with serve(tmp_path, setup.config) as gateway, Threads(1) as threads:
        slow = threads.submit(gateway.chat, "[fake speed=12]", pin="draft")
        wait_until(lambda: gateway.metric("requests_in_flight"))
        body = {"model": "m@off", "messages": user("Hi"), "stream": True}
        with gateway.http.stream("POST", "/v1/chat/completions", json=body):
            pass
        slow.result()
        assert text_of(gateway.chat("Hi", pin="draft")) == answer()
        assert len(setup.launches()) == 1


def test_the_old_profile_comes_back_when_the_new_one_fails(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False)
    setup.model["profiles"]["off"]["args"] = ["--fake-fail", "error: invalid argument: --nope"]
    with serve(tmp_path, setup.config) as gateway:
        assert "--nope" in gateway.chat("Hi", pin="off").json()["error"]["message"]
        wait_until(lambda: states(gateway) == {"draft": "ready", "off": "failed"})
        assert text_of(gateway.chat("Hi")) == answer()


def test_an_out_of_memory_load_is_retried_alone(tmp_path):
    setup = scene(tmp_path, probe=False)
    fault = ["--fake-fail", "cudaMalloc failed: out of memory", "--fake-faulty-launches", "1"]
    setup.model["profiles"]["off"]["args"] = fault
    with serve(tmp_path, setup.config) as gateway:
        assert states(gateway) == {"draft": "ready", "off": "stopped"}
        assert text_of(gateway.chat("Hi", pin="off")) == answer()
        sleep(0.6)  # two turns of the loop that would bring the drafter back
        assert states(gateway) == {"draft": "stopped", "off": "ready"}


def test_a_load_that_runs_out_of_memory_alone_too_is_refused(tmp_path):
    setup = scene(tmp_path, probe=False)
    setup.model["profiles"]["off"]["args"] = ["--fake-fail", "cudaMalloc failed: out of memory"]
    with serve(tmp_path, setup.config) as gateway:
        refused = gateway.chat("Hi", pin="off")
        assert refused.status_code == 503 and "out of memory" in refused.text
        assert text_of(gateway.chat("Hi")) == answer()


def test_counting_tokens_loads_the_profile_that_is_worth_most(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False)
    setup.model["ttl"] = 1
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: not setup.alive())
        counted = gateway.http.post("/tokenize", json={"content": "Hi"})
        assert counted.headers["x-draftgate-profile"] == "draft"


def test_a_profile_larger_than_the_budget_is_still_tried_alone(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False)
    setup.config["memory"] = "1GiB"
    with serve(tmp_path, setup.config) as gateway:
        assert text_of(gateway.chat("Hi", pin="off")) == answer()
        assert len(setup.alive()) == 1


def test_a_smaller_budget_unloads_what_is_used_least(tmp_path):
    setup = scene(tmp_path, alone=True)
    with serve(tmp_path, setup.config | {"memory": "5GiB"}) as gateway:
        gateway.chat("Hi", pin="off")
        gateway.reload(setup.config)
        wait_until(lambda: states(gateway) == {"draft": "stopped", "off": "ready"})


def test_models_load_on_demand_and_give_way_by_need(tmp_path):
    setup = scene(tmp_path, memory="5GiB")
    setup.config["models"] = {
        name: {"args": ["-m", fake_model(tmp_path, name)], "profiles": {"off": {"memory": "2GiB"}}}
        for name in "abc"
    }
    with serve(tmp_path, setup.config) as gateway:

        def loaded():
            return {name for name in "abc" if states(gateway, name)["off"] == "ready"}

        assert loaded() == {"a", "b"}
        for name in "ac":
            assert gateway.chat("Hi", model=name).json()["model"] == name
        assert loaded() == {"a", "c"}
        assert gateway.chat("Hi", model="nope").status_code == 404


def test_a_model_unloads_by_its_ttl_and_loads_again(tmp_path):
    setup = scene(tmp_path)
    setup.model["ttl"] = 1
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: not setup.alive())
        assert gateway.http.get("/health").status_code == 200
        assert gateway.http.get("/v1/models").json()["data"][0]["context_length"] == 32768
        assert text_of(gateway.chat("Hi")) == answer()


def test_a_full_queue_refuses_at_once(tmp_path):
    setup = scene(tmp_path, args="-np 1", max_queue=2, probe=False)
    with serve(tmp_path, setup.config) as gateway, Threads(3) as threads:
        running = [threads.submit(gateway.chat, "[fake speed=15]", pin="off")]
        wait_until(lambda: gateway.metric("requests_in_flight"))
        running += [threads.submit(gateway.chat, "Hi", pin="off") for _ in range(2)]
        wait_until(lambda: gateway.model()["waiting"] == 2)
        refused = gateway.chat("Hi", pin="off")
        assert refused.status_code == 429 and refused.headers["retry-after"]
        assert [future.result().status_code for future in running] == [200] * 3


def test_off_is_timed_with_its_prefill_for_a_model_that_loads_on_demand(tmp_path):
    speeds = ("--fake-speed", 40, "--fake-prefill-speed", 900, "--fake-time-scale", 0)
    setup = scene(tmp_path, *speeds, drafting=["--fake-draft-speed", 10], alone=True)
    second = setup.model | {"args": ["-m", str(fake_model(tmp_path, "second.gguf"))]}
    setup.config["models"]["second"] = second
    with serve(tmp_path, setup.config) as gateway:
        assert set(states(gateway, "second").values()) == {"stopped"}
        replies = [gateway.chat(f"{n} [fake tokens=300]", model="second") for n in range(6)]
        assert route_of(replies[-1])[0] == "off"
        scouted = next(each for each in setup.launches() if "second.gguf" in each.argv[1])
        assert "-md" not in scouted.argv
        assert max(r["timings"]["prompt_n"] for r in scouted.requests if r.get("timings")) > 500
