"""A machine whose clock is wrong."""

import sys
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from unittest import mock

import orchestrator.nightly.errors
import orchestrator.nightly.night  # noqa: F401  (with all that a night imports)

HOUR, YEAR = timedelta(hours=1), timedelta(days=365)


@contextmanager
def clock_off_by(error):
    """Shifts the time of day for all of the driver's code."""

    class Wrong(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + error

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("orchestrator.") and vars(module).get("datetime") is datetime:
                stack.enter_context(mock.patch.object(module, "datetime", Wrong))
        yield
