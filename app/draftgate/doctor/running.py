"""What only a running gateway knows, from its status."""

from collections.abc import Iterator
from typing import Any

from draftgate.doctor.findings import Finding, error, note, warning


def check_status(status: dict[str, Any]) -> Iterator[Finding]:
    for name, model in status["models"].items():
        fix = f"`draftgate logs {name}` shows what happened."
        for profile, state in model["profiles"].items():
            label = f"{name}@{profile}"
            if state["state"] == "failed":
                yield error("backend-failed", f"It has failed: {state['error']}.", fix).at(label)
            elif fault := state["error"] or state["warning"]:
                yield warning("backend-fault", f"The gateway reports: {fault}.", fix).at(label)
        for backend, state in model["backends"].items():
            if count := state["restarts"]:
                cause = f"It has died {count} time{'s' * (count > 1)}, last as: {state['error']}."
                yield warning("backend-died", cause, fix).at(f"{name}@{backend}")
        on_drafters = (model.get("drafters") or {}).get("advice", ())  # doctor finds these itself
        for advice in model["advice"]:
            if advice not in on_drafters:
                yield note("advice", advice).at(name)
