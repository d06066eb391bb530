"""The exceptions that quantsweep raises."""

import difflib
from collections.abc import Iterable


class QuantsweepError(Exception):
    """An error whose message is all that a user needs, so commands print it without a traceback."""


class InputError(QuantsweepError, ValueError):
    """A spec, model, dataset, file or argument that cannot be used as it is."""


class DeviceError(QuantsweepError):
    """The device that was asked for is missing, or torch cannot use it."""


class UnsupportedError(QuantsweepError):
    """A method cannot do this combination of model, device and settings. The trial is `skipped`."""


class FaultyExportError(QuantsweepError):
    """An export is not whole, or is not the model that was scored."""


def suggest(value: object, choices: Iterable[str]) -> str:
    """Returns the end of an error message, which names the nearest valid value or else lists them all."""
    valid = list(choices)
    nearest = difflib.get_close_matches(str(value)[:100].lower(), valid, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}"
