"""The drafters that a model's profiles could use, and what the status says of them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftgate.config.schema import Config
from draftgate.drafters.discovery import Found, find_drafters
from draftgate.drafters.target import Target
from draftgate.memory import HOST, Budget, Devices, estimate
from draftgate.pool.models.plan import ProfilePlan


def target_of(plans: Mapping[str, ProfilePlan]) -> Target:
    """`plans` are the user's own, and one at least is launched. Blocks."""
    first, *_ = launches = [plan.launch for plan in plans.values() if plan.launch]
    return Target.of([launch.args for launch in launches], first.env, first.cwd, first.info)


def find_for(plans: Mapping[str, ProfilePlan]) -> Found:
    return find_drafters(target_of(plans))


def spare_memory(config: Config, plans: Mapping[str, ProfilePlan], devices: Devices) -> int:
    """Bytes of the budget that the model leaves where it is placed, by estimate. Blocks."""
    launch = next(plan.launch for plan in plans.values() if plan.launch)
    args = launch.dialect.with_implied(launch.args.non_speculative())
    used = estimate(args, launch.env, launch.cwd, devices).by_device()
    limits = Budget.create(config.memory, devices).limits
    holders = [device for device in used if device != HOST] or [HOST]
    return max(sum(limits.get(device, 0) - used.get(device, 0) for device in holders), 0)


def describe_drafters(found: Found, spare: int, context: int | None) -> dict[str, Any]:
    target = replace(found.target, spare_memory=spare, context=context or found.target.context)
    return {
        "found": [
            {
                "type": drafter.kind,
                "file": drafter.path
                and os.fsencode(drafter.path.name).decode(errors="backslashreplace"),
                "runs": target.runs(drafter),
            }
            for drafter in found.drafters or ()
        ],
        "advice": found.advice(),
        "target": target.to_json(),
    }
