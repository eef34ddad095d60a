"""Tells what a text is, and hands it to the reader of that format."""

import re
import textwrap
from collections.abc import Iterator

from draftgate.config.yaml_file import parse_yaml
from draftgate.errors import ConfigError
from draftgate.importing.compose import read_compose
from draftgate.importing.entries import Entry
from draftgate.importing.invocation import Invocation
from draftgate.importing.llama_swap import read_llama_swap
from draftgate.importing.markdown import Passage, passages
from draftgate.importing.script import Script
from draftgate.importing.source import Source
from draftgate.importing.systemd import read_units
from draftgate.importing.unit_file import read_settings

_UNIT = re.compile(r"^[ \t]*+(\[(Service|Container)\]|ExecStart[ \t]*+=)", re.MULTILINE)
_YAML = re.compile(
    r"""(?:^[ \t]++(?:-[ ])?|[{,]\s*+)["']?(?:cmd|image|command|entrypoint)["']?[ ]*+:(?:\s|(?<=":))
      | ^["']?services["']?[ ]*+:[ \t]*+(?:\#.*)?\n\s""",
    re.MULTILINE | re.VERBOSE,
)
_PRESET = re.compile(
    r"^[ \t]*+\[(?![ \[]*+[-\"$!\[])[^\]\n]++\][ \t]*+(?:[#;].*+)?\n"
    r"(?:[ \t]*+(?:[#;].*+)?\n)*+[ \t]*+"
    r"(?:[a-z][\w.-]*+|LLAMA_\w++|\w++-[\w-]++|M(?i:odel)(?=[ ]))[ \t]*+=",
    re.MULTILINE,
)
_OUR_OWN = re.compile(r"^models:[ ]*+\n(?:[ #].*+\n|\n){0,200}?[ ]++(?:args|profiles):", re.M)
_MENTIONS_A_KEY = re.compile(r"^[^#;\n]*?(LLAMA_API_KEY|[-–—]api[-_]key)", re.MULTILINE)


def read_source(text: str, source: Source) -> None:
    """Adds what it finds to `source`."""
    script = Script(source, source.scope)
    for passage in passages(text):
        source.mentions_a_key |= bool(_MENTIONS_A_KEY.search(passage.text))
        is_script = passage.text.startswith("#!")
        if _YAML.search(passage.text) and not is_script:
            source.invocations += _from_yaml(passage, source)
        elif _OUR_OWN.search(passage.text) and not is_script:
            raise ConfigError(f"{source.name} is a draftgate config. Give it to `draftgate serve`.")
        elif _UNIT.search(passage.text):
            settings, around = read_settings(passage.in_place)
            source.invocations += script.read(Passage(around), source.shell)
            source.invocations += read_units(settings, source)
        elif _PRESET.search(passage.text) and not is_script:
            source.presets.append(passage.in_place)
        else:
            source.invocations += script.read(passage, source.shell)


def _from_yaml(passage: Passage, source: Source) -> Iterator[Invocation]:
    file = parse_yaml(textwrap.dedent(passage.in_place), source.name)
    top = Entry(file, (), file.data if isinstance(file.data, dict) else {})
    # An excerpt may start below the key that holds its entries.
    inner = {key for value in top.value.values() if isinstance(value, dict) for key in value}
    if top["services"]:
        return read_compose(top, top["services"], source)
    if top["models"]:
        return read_llama_swap(top, top["models"], source)
    if "cmd" in inner:
        return read_llama_swap(Entry(file, (), {}), top, source)
    if inner & {"image", "build", "command"}:
        return read_compose(Entry(file, (), {}), top, source)
    raise ConfigError(
        f"{source.name}:{passage.line}: this YAML is neither a Compose file, with `services`, nor "
        "a llama-swap config, with `models`. Paste the llama-server command line instead."
    )
