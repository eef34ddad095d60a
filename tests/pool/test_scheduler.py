import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.errors import RequestError
from draftgate.pool.backends.life import Event, State
from tests.support.paper_pool import PaperPool


async def test_waiters_get_a_slot_in_their_order_of_arrival():
    pool = PaperPool()
    pool.load("off")
    asked = [await pool.ask("off") for _ in range(3)]
    for turn in range(3):
        assert [task.done() for task in asked] == [n <= turn for n in range(3)]
        pool.scheduler.release(asked[turn].result())
        await pool.settle()
    assert not pool.scheduler.running and pool.backends["off"].is_drained


async def test_a_load_is_billed_to_those_who_waited_for_it_and_a_mere_queue_to_nobody():
    pool = PaperPool(room=1)
    pool.model.note_idle_work()
    asked = [await pool.ask() for _ in range(3)]
    pool.now += 10
    pool.load("draft")
    await pool.settle()
    for turn in range(8):
        pool.now += 2
        asked.append(await pool.ask())
        pool.scheduler.release(asked[turn].result())
        await pool.settle()
    totals = pool.model.audit.totals
    assert totals.waited == totals.idle_waits == 3 * 10


async def test_a_request_that_needs_no_slot_passes_the_queue():
    pool = PaperPool()
    pool.load("off")
    await pool.ask("off")
    assert not (await pool.ask("off")).done()
    assert (await pool.ask("off", light=True)).done()


async def test_a_full_queue_refuses_and_a_leaver_makes_room():
    pool = PaperPool(max_queue=1)
    pool.load("off")
    _, waiting, refused = [await pool.ask("off") for _ in range(3)]
    assert refused.exception().status == 429
    waiting.cancel()
    await pool.settle()
    assert not (await pool.ask("off")).done() and pool.model.waiting == 1


async def test_a_backend_about_to_stop_serves_only_those_who_were_waiting():
    pool = PaperPool(room=1)
    pool.load("draft")
    running, early = await pool.ask("draft"), await pool.ask("draft")
    pool.backends["draft"].close_after(pool.scheduler.last_number)
    late = await pool.ask("draft")
    for task in (running, early):
        assert not pool.backends["draft"].is_drained
        pool.scheduler.release(task.result())
        await pool.settle()
    assert pool.backends["draft"].is_drained and not late.done()


async def test_a_load_and_a_failure_move_the_queue_with_no_further_call():
    pool = PaperPool()
    pinned, free = await pool.ask("draft"), await pool.ask()
    pool.backends["draft"].on(Event.LOAD, 0)
    pool.backends["draft"].on(Event.FAILED, 0, "no such file")
    pool.load("off")
    await pool.settle()
    assert free.result().profile == "off"
    with pytest.raises(RequestError, match="no such file"):
        pinned.result()


async def test_a_toggle_takes_over_the_waiters_of_the_profile_that_it_stands_in_for():
    pool = PaperPool(room=1)
    pool.load("draft")
    waiting = await pool.ask("off")
    pool.backends["draft"].note_probe(drafts=True, toggles=True)
    await pool.settle()
    route = waiting.result().route
    assert (route.backend.name, route.fields) == ("draft", {"speculative.n_max": 0})


@given(st.lists(st.tuples(st.sampled_from("aaarrcdl"), st.integers(0, 99)), max_size=60))
async def test_slots_are_never_overbooked_and_nobody_is_forgotten(steps):
    pool, asked = PaperPool(max_queue=100), []
    for step, number in steps:
        pool.now += 1
        backend = pool.backends[("draft", "off")[number % 2]]
        leases = sorted(pool.scheduler.leases, key=lambda lease: lease.ticket.number)
        if step == "a":
            asked.append(await pool.ask((None, "draft", "off")[number % 3]))
        elif step == "r" and leases:
            pool.scheduler.release(leases[number % len(leases)])
        elif step == "c" and asked:
            asked[number % len(asked)].cancel()
        elif step == "d" and backend.state is State.READY:
            backend.on(Event.DIED, pool.now + 100, "killed")
        elif step == "l" and backend.state is State.STOPPED:
            pool.load(backend.name, slots=2)
        await pool.settle()
        assert all(
            b.running == len(pool.scheduler.leases_on(b)) <= 2 for b in pool.backends.values()
        )
        assert pool.model.waiting == sum(not task.done() for task in asked)
    for name in (n for n, b in pool.backends.items() if b.state is State.STOPPED):
        pool.load(name)
    while pool.scheduler.leases:
        pool.scheduler.release(next(iter(pool.scheduler.leases)))
        await pool.settle()
    assert all(task.done() for task in asked)
