"""Compare each load with the first one, and keep what the first was given."""

from dataclasses import replace

from draftgate import clock
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.process.buffers import free_at_start
from draftgate.engine.process.devices import absent_devices, peers_of
from draftgate.pool.backends.allocation import Allocation, Shortage
from draftgate.pool.backends.backend import Backend
from draftgate.pool.models.model import ServedModel
from draftgate.state.store import Store


def defaults_for(model: ServedModel, backend: Backend) -> LlamaArgs:
    """The command gets no `-c`: with one, `--fit` takes layers off the GPU to make room."""
    defaults, first = model.defaults_for(backend), model.allocation
    may_fit = backend is _command(model) and (first is None or first.devices)
    return defaults.without("-c") if may_fit else defaults


def shortage_in(
    store: Store, model: ServedModel, backend: Backend, server: Server
) -> Shortage | None:
    assert server.child
    first, load = _first(store, model, backend), Allocation.of(server, LlamaArgs())
    missing = absent_devices(server.child.log.startup, ())
    if gone := Shortage.of_devices(missing or (first.missing_in(load) if first else ())):
        return gone
    is_derived = bool(backend.plan.parent)
    if first is None or not (is_derived or first.devices):
        return None
    if not is_derived and model.allocation and model.allocation.has_lapsed():
        return None
    loss = first.lost_in(load, "the command has" if is_derived else "its first load had")
    found = Shortage(loss, (), first.more_free_than(load.free)) if loss else None
    # A drafter that the user chose may well take room from the model.
    is_new = not (backend.first_load or is_derived or backend is _command(model))
    is_own_doing = is_new and not backend.plan.baseline
    return None if found and is_own_doing and not found.has_outside_cause else found


def shortage_behind(
    store: Store, model: ServedModel, backend: Backend, error: LoadError
) -> Shortage | None:
    """Of a load that failed."""
    first, lines = _first(store, model, backend), error.log.startup
    if gone := Shortage.of_devices(absent_devices(lines, first.devices if first else ())):
        return gone
    if error.log.lost_a_peer and backend.plan.launch:
        return Shortage.of_a_connection(peers_of(backend.plan.launch.args))
    wanted = first and error.out_of_memory and first.more_free_than(free_at_start(lines))
    return Shortage("another program has taken its memory", (), wanted) if wanted else None


def note(store: Store, model: ServedModel, backend: Backend, server: Server) -> None:
    """Of a load that will serve."""
    first = model.allocation
    if shortage := backend.shortage:
        if first and not shortage.missing and first.short_since is None:
            model.allocation = replace(first, short_since=clock.unix_time())
        return
    defaults = defaults_for(model, backend) + server.resolved_defaults()
    load = Allocation.of(server, defaults.only("-c", "-fa"))
    has_lapsed = first is not None and first.has_lapsed()
    if backend is not _command(model):
        if has_lapsed or not backend.first_load:
            backend.note_first_load(load)
        if first and not has_lapsed:
            model.allocation = replace(first, short_since=None)
        model.defaults = model.defaults or defaults
        return
    # The best load stands, or a row of small losses would add up unseen.
    stands = first and first.devices and not has_lapsed and load.is_less_than(first)
    model.allocation = first.renewed_by(load) if first and stands else load
    model.defaults = defaults
    if load.devices:
        room = model.allocation.to_json()
        store.put("profiles", backend.plan.key_without_gpus, room=room)


def _first(store: Store, model: ServedModel, backend: Backend) -> Allocation | None:
    command, launch = _command(model), backend.plan.launch
    if backend.first_load and not backend.plan.parent:
        return backend.first_load
    if not (command and command.plan.launch and launch):
        return None
    if not (backend.plan.parent or launch.is_like(command.plan.launch)):
        return None
    # With the toggle, another profile's process may stand in for the command's.
    others = (b.first_load for b in model.backends.values() if backend.plan.parent)
    # A gateway that starts with no GPU knows the command by another key than before.
    key = command.plan.key
    stored = key == command.plan.key_without_gpus and store.get("profiles", key, "room")
    return model.allocation or Allocation.from_json(stored) or next(filter(None, others), None)


def _command(model: ServedModel) -> Backend | None:
    return next((backend for backend in model.backends.values() if not backend.attached), None)
