import json

import pytest

from draftgate.bench.simulator.load import load_scenario, shipped_names
from draftgate.cli.main import main
from draftgate.errors import ConfigError

CLEAN = """\
profiles:
  draft:
    decode:
      - 71
      - {above: 4096, turn: follow-up, speed: 20}
  off: 41
prefill: 700
load: 90
handoff: false
unrescuable: 0.8
requests: 30
seeds: 1
workloads: [mixed]
"""


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "scenario.yaml"
    path.write_bytes(text.encode(encoding))
    return load_scenario(str(path))


def test_a_file_is_read_as_it_is_written(tmp_path):
    scenario = load(tmp_path, CLEAN)
    draft = scenario.profiles["draft"]
    assert [draft.speed(5000, later, False, 1, 0) for later in (False, True)] == [71, 20]
    assert draft.speed(4000, True, False, 1, 0) == 71
    assert (scenario.load, scenario.handoff, list(scenario.workloads)) == (90, False, ["mixed"])


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\n\n", "utf-16"),
        ("4096", "4k", "utf-8"),
        ("seeds: 1", "seeds: 1\nabout:\nclients:", "utf-8"),
        ("load: 90", "load: 1m30s", "utf-8"),
        ("0.8", "80%", "utf-8"),
        ("false", "No", "utf-8"),
        ("off: 41", "OFF: '41'", "utf-8"),
        ("follow-up", "Follow_Up", "utf-8"),
        ("[mixed]", "Mixed", "utf-8"),
    ],
)
def test_it_reads_the_same_as_people_save_and_type_it(tmp_path, old, new, encoding):
    assert load(tmp_path, CLEAN.replace(old, new), encoding) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("prefill:", "prefil:", r":7: prefil: unknown key. Did you mean prefill\?"),
        ("above:", "abov:", r":5: profiles.draft.decode.abov: unknown key. Did you mean above\?"),
        ("700", "1,200", ":7: prefill: expected a plain number"),
        ("off: 41", "off: 0", ":6: profiles.off.*greater than"),
        ("off: 41", "off: nan", ":6: profiles.off.*finite"),
        ("off: 41", "of: 41", "needs one named `off`"),
        ("      - 71\n", "", ":2: profiles.draft: `decode` must start with a speed"),
        ("mixed", "busy", ":13: workloads: expected some of chats, mixed, agents"),
        ("requests: 30", "requests: 1000000", ":11: requests: .*100000"),
        (CLEAN, "models: {}", "expected a scenario"),
        (CLEAN, "", "expected a scenario"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_scenarios_load_by_name(name):
    assert len(load_scenario(name).listed) >= 2


def simulate(capsys, *args):
    with pytest.raises(SystemExit) as exit_:
        main(["simulate", *args])
    return exit_.value.code, *capsys.readouterr()


def test_the_command_prints_a_table_or_json(tmp_path, capsys):
    load(tmp_path, CLEAN.replace("draft:", "'[red]x':"))
    path = str(tmp_path / "scenario.yaml")
    code, output, _ = simulate(capsys, path, "--json", "--handoff", "--processes", "1")
    report = json.loads(output)
    assert (code, report["simulated"], report["handoff"], report["processes"]) == (0, True, True, 1)
    seconds = report["workloads"]["mixed"]["seconds"]
    assert set(seconds["fixed"]) == {"[red]x", "off"}
    code, output, _ = simulate(capsys, path, "--handoff", "--processes", "1")
    assert all(row in output for row in ("Simulated", "always [red]x", "hand rule", "ideal"))
    assert f"{seconds['policy']:,.0f}" in output


def test_a_missing_file_lists_the_shipped_scenarios(capsys):
    code, _, error = simulate(capsys, "nothing.yaml")
    assert code == 2
    assert "nothing.yaml does not exist" in error
    assert "two-drafters" in error
