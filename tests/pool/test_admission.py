"""Requests that would overflow a shared KV cache wait for each other."""

from tests.support.paper_pool import PaperPool


async def asked_of(*requests):
    pool = PaperPool()
    pool.load("off", slots=4, shared_tokens=10_000)
    return pool, [await pool.ask("off", **request) for request in requests]


def started(tasks):
    return [task.done() for task in tasks]


async def test_a_likely_answer_is_reserved_and_not_the_limit():
    _, tasks = await asked_of(*[{"context": 3300, "max_tokens": 32_000}] * 3)
    assert started(tasks) == [True, True, False]
    _, tasks = await asked_of(*[{"context": 3300, "max_tokens": 5}] * 3)
    assert started(tasks) == [True, True, True]


async def test_a_request_too_large_for_the_cache_gets_the_servers_own_refusal():
    _, tasks = await asked_of({"context": 50_000})
    assert started(tasks) == [True]


async def test_small_requests_do_not_pass_a_large_one():
    pool, tasks = await asked_of({"context": 4000}, {"context": 7000}, {}, {"light": True})
    assert started(tasks) == [True, False, False, True]
    pool.scheduler.release(tasks[0].result())
    await pool.settle()
    assert all(started(tasks))


async def test_what_an_answer_has_grown_to_counts():
    pool, [first] = await asked_of({"context": 1000})
    first.result().note_size(1000, 7000)
    assert not (await pool.ask("off", context=2000)).done()


async def test_a_retry_runs_alone():
    pool, tasks = await asked_of({}, {"alone": True}, {})
    for turn in range(3):
        assert started(tasks) == [n <= turn for n in range(3)]
        pool.scheduler.release(tasks[turn].result())
        await pool.settle()
