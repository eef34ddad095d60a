"""Scenario files: a user's own, and those that ship with draftgate."""

from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from draftgate.bench.simulator.scenario import (
    Episode,
    Head,
    ProfileSpeeds,
    Scenario,
    SpeedRow,
    Workload,
)
from draftgate.config.load import MAX_FAULTS_SHOWN, dotted
from draftgate.config.text import nearest
from draftgate.config.yaml_file import YamlFile, read_yaml
from draftgate.errors import ConfigError

SHIPPED = Path(__file__).parent / "scenarios"

_PLAINER = {
    "missing": "this key is needed",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "float_parsing": "expected a plain number such as 1200 or 41.5, with no unit or comma",
    "float_type": "expected a number",
    "int_parsing": "expected a whole number",
    "dict_type": "expected `key: value` lines, indented below it",
    "model_type": "expected `key: value` lines, indented below it",
}


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_scenario(name: str) -> Scenario:
    """`name` is a file, or else one of the shipped scenarios."""
    path = Path(name)
    if not path.is_file() and name.lower().removesuffix(".yaml") in shipped_names():
        path = SHIPPED / f"{name.lower().removesuffix('.yaml')}.yaml"
    if not path.exists():
        raise ConfigError(
            f"{name} does not exist. Name a scenario file, or one of {', '.join(shipped_names())}."
        )
    file = read_yaml(path)
    if not isinstance(file.data, dict) or "models" in file.data:
        raise ConfigError(
            f"{path}:1: expected a scenario, with `profiles:` and `prefill:`. "
            f"{SHIPPED / 'cliff.yaml'} is an example."
        )
    try:
        return Scenario.model_validate(file.data)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    raise ConfigError("\n".join(_describe(fault, file) for fault in faults[:MAX_FAULTS_SHOWN]))


def _describe(fault: ErrorDetails, file: YamlFile) -> str:
    at = fault["loc"]
    if cause := fault.get("ctx", {}).get("error"):
        message = f"{cause}."
    elif fault["type"] == "extra_forbidden":
        valid = list(_section(at).model_fields)
        close = nearest(str(at[-1]), valid)
        hint = f"Did you mean {close}?" if close else f"The keys here are {', '.join(valid)}."
        message = f"unknown key. {hint}"
    else:
        general = fault["msg"].replace("Input should be", "must be")
        message = f"{_PLAINER.get(fault['type'], general)}."
    return ": ".join(filter(None, [file.where(at), dotted(at), message]))


def _section(at: tuple[str | int, ...]) -> type[BaseModel]:
    if len(at) == 1:
        return Scenario
    sections: dict[str | int, type[BaseModel]] = {
        "workloads": Workload,
        "head": Head,
        "episodes": Episode,
    }
    if at[0] in sections:
        return sections[at[0]]
    return ProfileSpeeds if len(at) == 3 else SpeedRow
