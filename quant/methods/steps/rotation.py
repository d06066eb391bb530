"""The step that rotates the residual stream and the attention's values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from quant.algorithms.rotation import Rotation, parameter_name
from quant.algorithms.rotation_sites import RotationSites
from quant.errors import UnsupportedError
from quant.methods.contract import Method
from quant.methods.work import Work
from quant.models.files import CONFIG, read_json
from quant.models.mtp import mtp_heads
from quant.models.towers import has_towers
from quant.models.whole import source_folder
from quant.targets.compressed.schemes import ALWAYS_TIED

_STREAM, _VALUES = "residual stream", "attention's values"
_SMALL = 1 << 22  # a parameter with more weights waits in host memory


def rotate(method: Method, work: Work) -> None:
    """Under `rotate`, makes each of the two rotations that leaves the model's output as it is.

    The parameters that change and are not quantized are rounded to the export's type, so that it holds what was scored.
    """
    if not method.config.rotate:
        return
    model: Any = work.original.model
    _check(model)
    rotation, causes = _exact_rotation(RotationSites(work.original, method.seed), work)
    left = [f"{part} cannot be rotated, because {cause}" for part, cause in causes.items()]
    if rotation is None:
        raise UnsupportedError(f"this model's {', and its '.join(left)}")
    method.notes += [f"Its {sentence}." for sentence in left]
    method.notes.append("Its weights are rotated, so a LoRA adapter of the original does not fit them.")
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if _STREAM not in causes and table is head:
        method.notes.append(f"Rotation unties its head, which adds {head.numel():,} weights.")

    rotation.damping = method.config.damping
    work.transforms.append(rotation)
    device, quantized = work.original.device, {parameter_name(layer) for layer in work.layers}
    for name, old in model.named_parameters(remove_duplicate=False):
        if name in rotation and name not in quantized:
            kept_on = device if old.ndim == 1 else old.device if old.numel() <= _SMALL else "cpu"
            new = torch.empty(old.shape, dtype=method.export_dtype, device=kept_on)
            rotation.parameter(name, old.detach(), device, new)
            work.adjustments[name] = new.float() if new.ndim == 1 else new


def _check(model: Any) -> None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None or model.config.is_encoder_decoder:
        raise UnsupportedError("rotate needs a causal language model")
    first: dict[int, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight is not head.weight and (other := first.setdefault(id(weight), name)) != name:
            raise UnsupportedError(f"rotate cannot do {name}, which is also {other}")


def _exact_rotation(sites: RotationSites, work: Work) -> tuple[Rotation | None, dict[str, str]]:
    """As much as can be rotated, and the cause for each part that cannot."""
    guesses: dict[str, Callable[[], Rotation]] = {
        _STREAM: partial(_of_stream, sites, work.original.model),
        _VALUES: partial(sites.values, work.layers),
    }
    found, causes = {}, {}
    for part, guess in guesses.items():
        try:
            found[part] = guess()
        except UnsupportedError as cause:
            causes[part] = str(cause)
    if not causes and sites.is_exact(both := found[_STREAM] | found[_VALUES]):
        return both, {}
    exact = next((part for part, rotation in found.items() if sites.is_exact(rotation)), None)
    causes |= {part: "that would change the output" for part in found if part != exact}
    return found[exact] if exact else None, causes


def _of_stream(sites: RotationSites, model: Any) -> Rotation:
    """A run on text does not show the other parts of an export that read or write the stream."""
    source = source_folder(model)
    if has_towers(model.config) or (source and read_json(source / CONFIG).get("text_config")):
        raise UnsupportedError("other towers write to it")
    if mtp_heads(model).found:
        raise UnsupportedError("the head for multi-token prediction reads it")
    if type(model).__name__.startswith(ALWAYS_TIED):
        raise UnsupportedError("servers would tie its head to its embeddings again")
    return sites.residual()
