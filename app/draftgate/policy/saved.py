"""What was learned, as plain data that outlives a restart. It holds numbers only."""

from typing import Any

from draftgate.policy import stored
from draftgate.policy.speeds.decode import DecodeModel
from draftgate.policy.speeds.knowledge import Knowledge, Record
from draftgate.policy.speeds.prefill import PrefillModel
from draftgate.policy.speeds.table import Table
from draftgate.policy.speeds.traffic import Traffic


def export_profile(knowledge: Knowledge, name: str) -> dict[str, Any]:
    record = knowledge.records[name]
    return {
        **record.decode.export(knowledge.traffic.tick),
        "table": record.table.export(),
        "prefill": knowledge.prefill.export(name),
        "load": _optional(record.load_seconds),
        "use": [[int(record.served), 0.0]],  # the format has a second column, which nothing reads
    }


def restore_profile(knowledge: Knowledge, name: str, data: Any) -> None:
    profile = knowledge.records[name].profile
    decode = DecodeModel.restore(data, profile.baseline, knowledge.traffic.tick)
    record = Record(profile, decode, Table.restore(data), load_seconds=_seconds(data, "load"))
    for served, _ in stored.rows(data, "use", 2, limit=1):
        record.served = bool(served and decode.samples)
    prefills = PrefillModel.checked(data)
    knowledge.records[name] = record
    for row in prefills:
        knowledge.prefill.add(name, *row)


def export_traffic(knowledge: Knowledge) -> dict[str, Any]:
    return {**knowledge.traffic.export(), "handoff": _optional(knowledge.handoff_scale)}


def restore_traffic(knowledge: Knowledge, data: Any) -> None:
    traffic, handoff = Traffic.restore(data, knowledge.traffic.tick), _seconds(data, "handoff")
    knowledge.traffic, knowledge.handoff_scale = traffic, handoff


def _optional(seconds: float | None) -> list[list[float]]:
    return [] if seconds is None else [[seconds]]


def _seconds(data: Any, key: str) -> float | None:
    for (seconds,) in stored.rows(data, key, 1, limit=1):
        stored.require(seconds >= 0, key)
        return seconds
    return None
