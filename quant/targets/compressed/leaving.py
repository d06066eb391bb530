"""The layers that `auto` leaves unquantized, so that a runtime loads the others."""

import re
from collections import defaultdict
from dataclasses import replace

from quant.errors import UnsupportedError
from quant.targets.base import Runtime
from quant.targets.compressed.layout import CompressedLayout, LayerError, Piece
from quant.targets.compressed.schemes import Scheme, ServedModel, fused_name
from quant.targets.menu import Shapes

_SMALL = 0.01  # layers with less than this share of the weights do not decide the scheme of the others


def leave_misfits(skeleton: Shapes, runtime: Runtime, schemes: list[Scheme]) -> None:
    """Leaves each kind of layer that the runtime loads in none of the schemes, and small ones that rule one out.

    If that would be all of them, the fault is the model's and not theirs, and none is left.
    """
    if (layout := _layout(skeleton)) is None:
        return
    kinds: dict[str, list[Piece]] = defaultdict(list)
    for piece in layout.pieces:
        kinds[pattern(fused_name(piece.layer.name))].append(piece)
    sizes = {kind: sum(one.layer.rows * one.layer.columns for one in own) for kind, own in kinds.items()}
    causes = {
        kind: {scheme: cause for scheme in schemes if (cause := _cause(runtime, layout.model, own, scheme))}
        for kind, own in kinds.items()
    }
    kept = [kind for kind in kinds if len(causes[kind]) < len(schemes)]
    large = [kind for kind in kept if sizes[kind] >= _SMALL * sum(sizes.values())]
    ruled_out = {scheme for kind in large for scheme in causes[kind]}
    for kind, own in kinds.items() if large else ():
        needless = [scheme for scheme in causes[kind] if scheme not in ruled_out]
        if kind not in kept or needless:
            cause = causes[kind][needless[0] if kind in kept else schemes[-1]]
            skeleton.leave({pattern(one.path) for one in own}, f"For {runtime.title}, {cause}")


def pattern(path: str) -> str:
    """Matches this layer in every block, whether or not the model is inside an image-and-text one.

    >>> pattern("model.layers.3.mlp.experts.7.w1"), pattern("model.altup_projections.2")
    ('*.mlp.experts.*.w1', '*.altup_projections.*')
    """
    starred = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)
    inside = starred.partition(".*.")[2]
    return "*." + (inside or ".".join(starred.split(".")[-1 - starred.endswith("*") :]))


def _layout(skeleton: Shapes) -> CompressedLayout | None:
    """That of the layers for which the format has a place."""
    while True:
        shipment = skeleton.blank({"method": "woq", "bits": 4, "served_scales": True})
        try:
            return CompressedLayout.of(shipment.model, shipment.export_dtype)
        except LayerError as error:
            if not skeleton.leave({pattern(error.path)}, f"For compressed-tensors, {error}"):
                return None
        except UnsupportedError:
            return None


def _cause(runtime: Runtime, model: ServedModel, pieces: list[Piece], scheme: Scheme) -> str | None:
    """Why the runtime rejects these layers in this scheme, if it does."""
    layers = [replace(piece.layer, scheme=scheme) for piece in pieces]
    if odd := next((one for one in layers if one.columns % (scheme.group_size or 1)), None):
        return f"groups of {scheme.group_size} do not divide the {odd.columns} inputs of {odd.name}"
    try:
        runtime.support(replace(model, layers=layers))
    except UnsupportedError as cause:
        return str(cause)
    return None
