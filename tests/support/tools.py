"""Outside programs that the deployment tests drive. `.ci/tools` installs them."""

import os
import shutil
from pathlib import Path

import pytest

from draftgate.demo.cache import cache_folder

REPOSITORY = Path(__file__).parents[2]
# Resolved before any test redirects the user's folders.
SEARCH_PATH = os.pathsep.join([str(cache_folder() / "tools" / "bin"), os.environ.get("PATH", "")])
IN_CI = bool(os.environ.get("CI"))
BROWSER_FLAGS = ["--disable-quic", "--disable-gpu"]  # a GPU in software is slower than none


def tool(*names):
    """The first of these programs that is installed. Without one: skip, or in CI fail."""
    for name in names:
        if found := shutil.which(name, path=SEARCH_PATH):
            return found
    reason = f"{names[0]} is not installed; on Debian, .ci/tools installs it"
    if IN_CI:
        pytest.fail(reason)
    pytest.skip(reason)
