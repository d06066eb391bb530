"""Runs an export under the runtime that loads it, and compares its predictions with those in its receipt."""

import gc
from pathlib import Path
from typing import NamedTuple

from quant.errors import FaultyExportError, UnsupportedError
from quant.export.receipt import Receipt, export_path
from quant.targets.predictions import gap, has_same_tokens
from quant.targets.registry import CONTAINERS


class Run(NamedTuple):
    sentence: str
    """What the runtime did, or why it was not run."""
    failed: bool = False


def run_export(folder: Path, receipt: Receipt, trust_remote_code: bool = False) -> Run:
    """The folder's files must be those of the receipt."""
    container = CONTAINERS[receipt.format].load()
    runtime, expected = container.runner, receipt.predictions
    if expected is None:
        cause = "only text models are" if receipt.trial_id else "no sweep scored it"
        return Run(f"It was not run, because {cause}.")
    gc.collect()  # the model that was exported must not be held beside this one
    try:
        tokens, found = container.run(export_path(folder, receipt), expected, trust_remote_code)
        if not has_same_tokens(expected, tokens):
            return Run(f"{runtime} splits a text into other tokens than the scored model did.", failed=True)
        distance = gap(expected, found)
    except (UnsupportedError, OSError) as cause:  # the latter is a full or read-only temporary folder
        return Run(f"It was not run under {runtime}, because {cause}.")
    except (FaultyExportError, IndexError) as cause:
        return Run(f"{runtime} cannot run it: {cause}", failed=True)
    same = distance <= expected.tolerance
    return Run(
        f"Under {runtime} its predictions are {'' if same else 'not '}the scored model's: at {len(found)} positions, "
        f"their log-probabilities differ by {distance:.3f} on average, and {expected.tolerance:.3f} is allowed.",
        failed=not same,
    )
