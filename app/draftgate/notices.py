"""A notice says that something is served other than as written. Few are warnings."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

WARNING = "warning: "


def log_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        if notice.startswith(WARNING):
            log.warning("%s", notice.removeprefix(WARNING))
        else:
            log.info("note: %s", notice)
