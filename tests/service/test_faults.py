import sys

import pytest

from benchmarks import faults


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_every_request_ends_well_while_backends_die(tmp_path):
    verdicts, done, left = faults.run(tmp_path, requests=320, seed=2)
    assert not faults.broken_promises(verdicts) and not left
    assert verdicts.total() % 320 == 0 and verdicts["whole"] > 0.875 * verdicts.total()
    assert [kind for kind in faults.COVERED if not done[kind]] == []
