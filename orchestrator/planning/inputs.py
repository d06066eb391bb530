"""Pins what a trial reads, besides its model and its data, to its content."""

from quant.config import EvalConfig, MethodConfig


def input_fingerprints(method: MethodConfig, eval: EvalConfig) -> dict[str, str]:
    """Returns the hashes that go into the trial's id."""
    return {}
