"""A module that read the system's clock would mix real time into a test on virtual time."""

from pathlib import Path

import pytest

import draftgate


@pytest.mark.parametrize("package", ["api", "engine", "idle", "pool", "service"])
def test_the_gateway_reads_only_the_clock_that_it_is_given(package):
    files = list((Path(draftgate.__file__).parent / package).rglob("*.py"))
    texts = {file.name: file.read_text(encoding="utf-8") for file in files}
    readers = [name for name, text in texts.items() if "monotonic" in text or "perf_count" in text]
    assert files and not readers
