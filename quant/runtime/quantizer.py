"""From a trial to its quantized weights, with the work that trials can share kept between them."""

import copy
import time
from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.gptq import DAMPING
from quant.config.hardware import library_versions
from quant.config.trial import Trial, digest
from quant.data import ChatData, Data, MixedData
from quant.data.identity import fingerprint_for
from quant.errors import InputError
from quant.methods.contract import Method, method_class
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.models.whole import export_dtype
from quant.progress import phase
from quant.runtime.evaluator import make_evaluator
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.pipeline import Quantized, finish_layers, quantize_layers
from quant.runtime.weight_cache import sharing_of

# The trial that fits its siblings waits for them, and must still end within its timeout.
_MAX_SIBLINGS = 18


def layers_of(loaded: LoadedModel, trial: Trial) -> list[Layer]:
    return method_of(loaded, trial).select(loaded.original.model, trial.layers)


def method_of(loaded: LoadedModel, trial: Trial) -> Method:
    cls = method_class(trial.method, trial.implementation)
    config = trial.method
    if config.needs_hessians and not trial.held_out:  # it was measured when there was only this damping
        config = config.model_copy(update={"damping": DAMPING})
    return cls(config, loaded.device, loaded.dtype, trial.seed, trial.eval.kernel)


def calibration_of(loaded: LoadedModel, trial: Trial, data: Data | None) -> Calibration | None:
    if trial.calibration is None:
        return None
    if data is None or fingerprint_for(data, trial.model, trial.seed) != trial.calibration_fingerprint:
        raise InputError("the calibration data is not that which the trial was planned with")
    batches = make_evaluator(trial, loaded, data).calibration_batches(data)
    inputs = xxhash.xxh3_128()
    for x in tree_leaves(batches):
        inputs.update(f"{list(x.shape)}".encode() + x.numpy().tobytes())
    unscored = int(isinstance(data, ChatData | MixedData))
    content = [
        trial.model.fingerprint,
        trial.dtype,
        trial.layers.changed(),
        inputs.hexdigest(),
        trial.held_out,
        unscored,
    ]
    # Sums come out a little differently on other hardware or threads, and rounding magnifies that.
    machine = [loaded.device_name, torch.get_num_threads(), library_versions()]
    key = digest([content, machine])
    return Calibration(batches, key, loaded.on_device, holds_out=trial.held_out, unscored=unscored)


def quantize_trial(
    loaded: LoadedModel,
    trial: Trial,
    calibration: Data | None,
    siblings: Sequence[Trial] = (),
    widths: Mapping[str, int] | None = None,
    types: Mapping[str, str] | None = None,
) -> tuple[Quantized, float]:
    """A trial's stored weights, and their seconds, with its share of a joint fit and those of cached tensors.

    `widths` and GGUF `types` are those that the layers got when the trial was measured. They are then not chosen again.
    """
    if kept := _take(loaded, trial) or _tune_kept(loaded, trial, calibration):
        return kept
    method = loaded.cache.pop(("fitted", trial.trial_id))
    others = {} if method else _unfitted(loaded, trial, siblings)
    method = method or method_of(loaded, trial)
    method.export_dtype = export_dtype(loaded.model, loaded.original.held_dtype)
    layers, data = (
        method.select(loaded.original.model, trial.layers),
        calibration_of(loaded, trial, calibration),
    )
    if trial.method.target_bits is not None:
        method.widths.update(widths or {})
    method.types.update(types or {})
    method.sharing = sharing_of(trial, data)
    start = time.perf_counter()
    with phase("quantize"):
        quantized = quantize_layers(loaded.original, layers, method, data, list(others.values()))
    seconds = time.perf_counter() - start + method.shared_seconds
    seconds += sum(method.sharing.seconds.values()) if method.sharing else 0
    for trial_id, other in reversed(others.items()):  # so that the next to run is the last to be dropped
        seconds -= other.shared_seconds
        size = sum(part.nbytes for part in tree_leaves(vars(other)) if isinstance(part, Tensor))
        loaded.cache.offer(("fitted", trial_id), other, size)
    return quantized, seconds


def keep(loaded: LoadedModel, trial: Trial, quantized: Quantized, seconds: float) -> None:
    """Holds stored weights until the trial is raced again or run, on the device while it has room."""
    key, weights = ("quantized", trial.trial_id), quantized.weights.values()
    size = held_bytes(*weights) + sum(part.nbytes for part in quantized.adjustments.values())
    if size <= loaded.on_device.unused:
        loaded.on_device.offer(key, (quantized, seconds), size)
    elif size <= loaded.cache.room:
        for stored in weights:
            stored.cpu()
        loaded.cache.offer(key, (quantized, seconds), size)


def _take(loaded: LoadedModel, trial: Trial) -> tuple[Quantized, float] | None:
    return loaded.on_device.pop(key := ("quantized", trial.trial_id)) or loaded.cache.pop(key)


def _tune_kept(loaded: LoadedModel, trial: Trial, calibration: Data | None) -> tuple[Quantized, float] | None:
    """Tunes the kept weights of the same trial without `tune`, which gives what starting afresh would."""
    if not trial.method.tune or not (kept := _take(loaded, plain := trial.untuned)):
        return None
    (source, seconds), start = kept, time.perf_counter()
    keep(loaded, plain, source, seconds)
    if source.untuned is None or not plain.method.needs_hessians:
        return None
    method = copy.copy(source.method)
    method.config, method.notes = (
        method.config.model_copy(update=trial.method.model_dump(include={"tune", "tune_batch"})),
        [*method.notes],
    )
    tuned = finish_layers(loaded.original, source.untuned, method, calibration_of(loaded, trial, calibration))
    return tuned, seconds + time.perf_counter() - start


def _unfitted(loaded: LoadedModel, trial: Trial, siblings: Sequence[Trial]) -> dict[str, Method]:
    """The methods of the siblings that can share this trial's fit and have none yet, by `trial_id`."""
    if trial.fit_key is None:
        return {}
    others = {
        other.trial_id: other
        for other in siblings
        if other.fit_key == trial.fit_key
        and other.trial_id != trial.trial_id
        and ("quantized", other.trial_id) not in loaded.on_device
        and not any((kind, other.trial_id) in loaded.cache for kind in ("fitted", "quantized"))
    }
    return {trial_id: method_of(loaded, other) for trial_id, other in list(others.items())[:_MAX_SIBLINGS]}
