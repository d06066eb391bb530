"""What a row says about how its model is stored."""

from collections import Counter

from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.models.memory import held_bytes
from quant.models.original import Original
from quant.models.streaming import is_streamed
from quant.runtime.pipeline import Quantized
from quant.runtime.shipping import describe_export
from quant.stored import SIMULATED


def describe_storage(
    row: Measurement, trial: Trial, model: nn.Module, quantized: Quantized, original: Original
) -> None:
    """Taken after the probe, so that whatever a layer keeps between passes is counted."""
    stored = list(quantized.weights.values())
    count = sum(layer.rows * layer.columns for layer in quantized.weights)
    row.bits = trial.nominal_bits or max(weight.bits for weight in stored)
    row.bits_per_weight = 8 * held_bytes(*stored) / count if stored else trial.nominal_bits
    waiting = [weight for weight in model.parameters() if weight.dtype == original.held_dtype]  # to be cast
    widening = quantized.method.compute_dtype.itemsize - original.held_dtype.itemsize
    row.model_size_mb = (
        held_bytes(model) + is_streamed(model) * widening * sum(map(Tensor.numel, waiting))
    ) / 1e6
    row.quantized_fraction = min(
        1.0, count / sum(parameter.numel() for parameter in original.model.parameters())
    )
    row.group_size = quantized.method.group_size
    row.compute_dtype = str(quantized.method.compute_dtype).removeprefix("torch.")
    row.kernel = (
        "+".join(name for name, _ in Counter(weight.kernel for weight in stored).most_common()) or "torch"
    )
    row.layer_errors = quantized.layer_errors() or None
    row.layer_types = [name for weight in stored if (name := weight.format_name)] or None
    if quantized.simulated:
        row.kernel = SIMULATED
    describe_export(row, trial, model, quantized, original)
