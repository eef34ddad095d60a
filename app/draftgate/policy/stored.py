"""What the policy has learned, to and from the models of `state`."""

from typing import Any

from draftgate.policy.speeds.decode import DecodeModel
from draftgate.policy.speeds.knowledge import Knowledge, Record
from draftgate.policy.speeds.table import Table
from draftgate.policy.speeds.traffic import Traffic
from draftgate.state.speeds import ProfileState, TrafficState


def export_profile(knowledge: Knowledge, name: str) -> dict[str, Any]:
    record = knowledge.records[name]
    return {
        **record.decode.export(knowledge.traffic.tick),
        "table": record.table.export(),
        "prefill": knowledge.prefill.export(name),
        "load": _optional(record.load_seconds),
        "use": [[int(record.served), 0.0]],
    }


def restore_profile(knowledge: Knowledge, name: str, data: Any) -> None:
    state, profile = ProfileState.model_validate(data), knowledge.records[name].profile
    decode = DecodeModel.restore(state, profile.baseline, knowledge.traffic.tick)
    record = Record(profile, decode, Table.restore(state), load_seconds=_first(state.load))
    record.served = any(served and decode.samples for served, _ in state.use)
    knowledge.records[name] = record
    for row in state.prefill:
        knowledge.prefill.add(name, *row)


def export_traffic(knowledge: Knowledge) -> dict[str, Any]:
    return {**knowledge.traffic.export(), "handoff": _optional(knowledge.handoff_scale)}


def restore_traffic(knowledge: Knowledge, data: Any) -> None:
    state = TrafficState.model_validate(data)
    knowledge.traffic = Traffic.restore(state, knowledge.traffic.tick)
    knowledge.handoff_scale = _first(state.handoff)


def _optional(seconds: float | None) -> list[list[float]]:
    return [] if seconds is None else [[seconds]]


def _first(rows: list[tuple[float]]) -> float | None:
    return rows[0][0] if rows else None
