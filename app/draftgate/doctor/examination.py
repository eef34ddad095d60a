"""Runs every check on a config."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from draftgate.config.schema import Config
from draftgate.doctor.arguments import check_arguments
from draftgate.doctor.drafter import check_drafter, check_unused
from draftgate.doctor.findings import Finding, collated, from_message
from draftgate.doctor.machine import (
    Machine,
    check_driver,
    check_fit,
    check_gpu_use,
    check_peers,
    check_room,
    check_swapping,
    footprint_of,
)
from draftgate.doctor.profiles import check_answers, check_profiles
from draftgate.doctor.running import check_status
from draftgate.doctor.settings import check_settings
from draftgate.doctor.speed import check_ceiling
from draftgate.doctor.subject import Subject, gather
from draftgate.doctor.trial import try_profiles
from draftgate.errors import ConfigError, DraftgateError
from draftgate.memory import Budget, with_listed


def examine(
    config: Config,
    machine: Machine,
    *,
    start: bool = False,
    status: dict[str, Any] | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> list[Finding]:
    """`status` is that of the gateway that serves `config`."""
    subjects = [gather(config, model, name) for model, name in config.launched()]
    findings = [*check_settings(config), *check_swapping(machine), *check_driver(machine)]
    for subject in subjects:
        findings += [finding.at(subject.label) for finding in _of_profile(subject, machine)]
    for model in config.models:
        own = [subject for subject in subjects if subject.model == model]
        unused = check_unused(own, searches=config.models[model].search)
        findings += [f.at(model) for f in (*check_profiles(own, config.handoff), *unused)]
        findings += [f.at(model) for f in check_answers(config.answer_differences(model))]
    # A running gateway holds the memory that the estimates would find taken.
    findings += check_status(status) if status else _of_memory(config, subjects, machine)
    if start:
        try:
            findings += asyncio.run(try_profiles(_startable(config, subjects), say))
        except DraftgateError as fault:
            findings.append(from_message("cannot-start", str(fault), "Run without --start."))
        findings = [finding for finding in findings if finding.code != "handoff-doubtful"]
    return collated(findings)


def _of_profile(subject: Subject, machine: Machine) -> Iterator[Finding]:
    yield from subject.findings
    yield from check_arguments(subject)
    yield from check_drafter(subject)
    yield from check_gpu_use(subject, machine.devices)
    yield from check_ceiling(subject, machine.devices, machine.bandwidth)


def _of_memory(config: Config, subjects: Sequence[Subject], machine: Machine) -> Iterator[Finding]:
    for subject in subjects:
        yield from (finding.at(subject.label) for finding in check_peers(subject))
    launches = [subject.launch for subject in subjects if subject.launch]
    machine = replace(machine, devices=with_listed(machine.devices, launches))
    # Weights that are missing, or not yet downloaded, have no size to go by.
    sized = (s for s in subjects if s.settings.memory or (s.target and s.is_complete))
    try:
        budget = Budget.create(config.memory, machine.devices)
        footprints = {subject.label: footprint_of(subject, machine.devices) for subject in sized}
    except ConfigError as fault:
        yield from_message("config", str(fault), "Correct the key memory.")
        return
    for label, footprint in footprints.items():
        yield from (finding.at(label) for finding in check_room(footprint, budget, machine))
    yield from check_fit(footprints, budget)


def _startable(config: Config, subjects: Sequence[Subject]) -> Config:
    """One profile's missing file must not keep the others from being tried."""
    config = config.model_copy(deep=True)
    for subject in subjects:
        if not subject.is_complete or subject.binary is None or not subject.args.names_a_model():
            config.models[subject.model].profiles[subject.name].enabled = False
    return config
