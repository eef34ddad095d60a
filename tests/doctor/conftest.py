import pytest

from draftgate.config.load import validate
from draftgate.doctor.examination import examine
from draftgate.doctor.findings import Level
from draftgate.doctor.machine import Machine
from tests.support import machines


class Report:
    def __init__(self, findings):
        self.findings = findings
        assert all(finding.cause and finding.fix for finding in findings)

    @property
    def problems(self):
        """The codes of all but the notes."""
        return sorted({f.code for f in self.findings if f.level is not Level.NOTE})

    def __getitem__(self, code):
        """Everything that the findings with this code say."""
        found = (f for f in self.findings if f.code == code)
        return "\n".join(f"{f.level} {','.join(f.where)}: {f.cause} {f.fix}" for f in found)


@pytest.fixture
def doctor(tmp_path):
    """Examines a model `m`. A profile given as text is its args."""

    def doctor(binary, args, *, machine=machines.SERVER, start=False, top=None, **profiles):
        profiles = {k: {"args": v} if isinstance(v, str) else v for k, v in profiles.items()}
        config = validate(
            {
                "llama_server": str(binary),
                "state_dir": "state",
                "base_dir": tmp_path,
                "models": {"m": {"args": args, "profiles": profiles}},
                **(top or {}),
            }
        )
        machine = machine if isinstance(machine, Machine) else Machine(machine)
        return Report(examine(config, machine, start=start))

    return doctor
