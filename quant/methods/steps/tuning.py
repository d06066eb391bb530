"""The step that trains the scales under `tune`."""

from torch import Tensor

from quant.algorithms.tuning import tune
from quant.methods.contract import Method
from quant.methods.work import Work
from quant.progress import phase
from quant.stored import StoredWeight


class _Fixed(StoredWeight):
    """A stored weight that tuning leaves alone."""

    def __init__(self, stored: StoredWeight) -> None:
        super().__init__(stored.rows, stored.columns, stored.bits)
        self.stored = stored

    def restore(self) -> Tensor:
        return self.stored.restore()


def tune_scales(method: Method, work: Work) -> None:
    """The layers that calibration hardly reached keep theirs."""
    if not method.config.tune:
        return
    original, calibration = work.original.adjusted(work.adjustments), work.calibration
    given = {
        layer: _Fixed(stored) if layer in work.unreached else stored for layer, stored in work.weights.items()
    }
    with phase("tune"), calibration.accurate_to("float32"):
        tuned, before, after = tune(original, given, calibration.batches, method.config.tune, method.seed)
    verdict = "" if after < before else ", so its result was discarded"
    method.notes.append(
        f"Tuning took the KL on held-out calibration windows from {before:.4g} to {after:.4g}{verdict}."
    )
    for layer, stored in tuned.items():
        if stored is not given[layer]:
            work.store(layer, stored.to(original.device))
