"""What a row says about its export: the size of the file, and the runtimes that load it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from quant.config.catalog import method_info
from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.models.checkpoint import weight_files
from quant.models.foreign import quantization_config
from quant.models.layers import all_layers
from quant.models.original import Original
from quant.models.sources import fetch_model
from quant.models.whole import with_towers
from quant.runtime.pipeline import Quantized
from quant.targets.base import Conditions, Verdict
from quant.targets.compressed import COMPRESSED, TRANSFORMERS
from quant.targets.compressed.layout import served_model
from quant.targets.container import Plan, Shipment
from quant.targets.registry import CONTAINERS

_MOST_NAMED = 6


def describe_export(
    row: Measurement, trial: Trial, model: Any, quantized: Quantized, original: Original
) -> None:
    """Fills in `file_size_mb`, `original_size_mb` and `runs_on`, and notes why a server would reject the export."""
    method, model = quantized.method, with_towers(model)
    source = trial.model.base or trial.model  # an adapter is shipped merged, at the size of its base
    size = sum(path.stat().st_size for path in weight_files(fetch_model(source)))
    row.original_size_mb = size / 1e6
    if not trial.method.quantizes and quantization_config(fetch_model(source)):
        verdict = Verdict({TRANSFORMERS.name: Conditions()})  # no server is judged on another tool's weights
    elif not trial.method.quantizes:  # the runtimes of compressed-tensors load an original too
        verdict = Verdict.of(COMPRESSED.runtimes, served_model(model, method.export_dtype, []))
    elif size := method.file_bytes(quantized.weights) or 0:
        verdict = Verdict.of(CONTAINERS[method_info(trial.method.method).export_format].runtimes, model)
        for sentence in verdict.notes:
            row.note(sentence)
    else:
        dtypes = method.export_dtype, method.compute_dtype, original.held_dtype
        size, verdict = _planned(row, Shipment(model, quantized.weights, trial.method, *dtypes))
    row.file_size_mb, row.runs_on = size / 1e6, verdict.runs_on
    if note := unquantized_note(original.model, trial.layers.skip):
        row.note(note)


def unquantized_note(model: Any, skip: Sequence[str]) -> str | None:
    """Says which of these patterns leave layers unquantized, and what share of the model's weights those are."""
    layers = all_layers(model) if skip else []
    left = {each: [layer for layer in layers if fnmatchcase(layer.path, each)] for each in skip}
    if not (names := [each for each, found in left.items() if found]):
        return None
    count = sum(layer.rows * layer.columns for layer in set().union(*left.values()))
    share = 100 * count / sum(weight.numel() for weight in model.parameters())
    listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (
        len(names) > _MOST_NAMED
    )
    amount = f"{share:.1f}%" if share >= 0.1 else "under 0.1%"
    return f"The layers {listed} stay unquantized, and hold {amount} of the weights."


def _planned(row: Measurement, shipment: Shipment) -> Plan:
    """A row describes the first container that a runtime loads, or else one that only quantsweep does."""
    for container in sorted(CONTAINERS.values(), key=lambda container: not container.runtimes):
        if plan := container.load().plan(shipment):
            for sentence in plan.verdict.notes:
                row.note(sentence)
            if plan.file_bytes:
                return plan
    raise AssertionError("the packed container plans every model")
