"""Scales on a layer's input columns that cost nothing to serve, because the module before it divides by them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

from quant.algorithms.calibration.stream import Batches, Stream
from quant.algorithms.gptq import HessianFactor, damped_diagonal
from quant.models.layers import Layer
from quant.models.original import Original
from quant.models.streaming import Call
from quant.stored import narrowed

# For a layer of each name, the layers beside it whose outputs may become its inputs one by one.
_FED_BY = {
    "down_proj": ("up_proj", "gate_up_proj"),
    "w2": ("w3",),
    "fc2": ("fc1",),
    **dict.fromkeys(("o_proj", "out_proj", "dense"), ("v_proj",)),
}
_PROBE_TOKENS = 16
_EVENING = 0.22
_SMALLEST, _LARGEST = 1 / 32, 256.0  # of a scale, against the geometric mean of its site's


@dataclass(frozen=True)
class Site:
    """Layers with one input, and the norm or linear layer that makes that input."""

    layers: tuple[Layer, ...]
    source: str
    linear: Layer | None = None
    """The source, unless it is a norm. Its last rows are the ones that count."""
    offset: float = 0.0
    """What a norm adds to its weight before it multiplies by it, as Gemma's adds 1."""
    repeats: int = 1
    head_size: int = 1
    """With grouped queries, each head of the source feeds `repeats` heads of the input."""

    @property
    def channels(self) -> int:
        return self.layers[0].columns // self.repeats

    def pooled(self, columns: Tensor) -> Tensor:
        """For each channel of the source, the largest value among the columns that it feeds."""
        return columns.view(-1, self.repeats, self.head_size).amax(dim=1).flatten()

    def columns(self, scale: Tensor) -> Tensor:
        """Each column's scale, from those of the source's channels."""
        return scale.view(-1, 1, self.head_size).expand(-1, self.repeats, -1).flatten()

    def rows(self, scale: Tensor) -> Tensor:
        """Each of the source's outputs' scale."""
        return nn.functional.pad(
            scale, ((self.linear.rows if self.linear else len(scale)) - len(scale), 0), value=1.0
        )


def bounded(scale: Tensor) -> Tensor:
    """Positive scales around 1, within a range that 16-bit activations can bear."""
    scale = scale.clamp(1e-20, 1e20)
    return (scale / scale.log().mean().exp()).clamp(_SMALLEST, _LARGEST)


def evening_scale(site: Site, weights: Sequence[Tensor], hessian: Tensor, factor: HessianFactor) -> Tensor:
    """A scale for a runtime that rounds the inputs in blocks, as llama.cpp does, as well as the weights.

    Rounded weights lose least when it is the fourth root of a column's cost over its size. Rounded inputs lose least
    when the large ones shrink, and those that GPTQ can make up for must shrink too. So it takes the middle.
    """
    inputs = damped_diagonal(hessian, 0.0) + 0.3 * hessian.diagonal().median()
    sizes = sum(
        (squares := weight.square().mean(dim=0)) / squares.mean().clamp(min=1e-30) + 1e-3
        for weight in weights
    )
    return bounded(site.pooled((inputs * factor.cost).sqrt() / sizes) ** _EVENING)


def find_sites(original: Original, layers: Sequence[Layer], batches: Batches) -> list[Site]:
    """The places where scales can be folded, whatever the architecture.

    A candidate counts only if its block gives the same output once the source's channels are scaled and the layers'
    inputs are scaled back. That rules out a norm which also feeds a residual, a router or an unselected layer.
    """
    linears = [layer for layer in layers if layer.kind == "linear" and not layer.aliases]
    batch = {key: x[:1] if x.is_floating_point() else x[:1, :_PROBE_TOKENS] for key, x in batches[0].items()}
    stream = Stream(original.copy(), linears, [batch])
    sites: list[Site] = []
    verdicts: dict[Any, bool] = {}
    with contextlib.closing(stream.blocks()) as blocks:
        for passes, members in blocks:
            call = passes.waiting[0]
            # Blocks that are built alike are tried once.
            kind = tuple((name, type(module)) for name, module in call.module.named_modules())
            for site in [*_behind_norms(stream, call, members), *_behind_linears(stream, members)]:
                key = kind, site.source.rpartition(".")[2], tuple(map(members.index, site.layers))
                if key not in verdicts:
                    verdicts[key] = _is_exact(stream, call, site)
                sites += [site] * verdicts[key]
            passes.advance()
    return sites


def _behind_norms(stream: Stream, call: Call, members: list[Layer]) -> Iterator[Site]:
    outputs: list[tuple[nn.Module, Tensor]] = []
    fed: dict[nn.Module, dict[Layer, None]] = {}

    def see(layer: Layer, x: Tensor) -> None:
        for norm in (norm for norm, output in outputs if output is x):
            fed.setdefault(norm, {})[layer] = None

    with stream.watching(members, see) as hooks:
        for module in call.module.modules():
            if "norm" in type(module).__name__.lower():
                hooks.enter_context(module.register_forward_hook(lambda m, _, y: outputs.append((m, y))))
        call.rehearse()
    paths = {module: path for path, module in stream.model.named_modules()} if fed else {}
    for norm, layers in fed.items():
        if (offset := norm_offset(norm, next(iter(layers)).columns)) is not None:
            yield Site(tuple(layers), paths[norm], offset=offset)


def norm_offset(norm: nn.Module, width: int) -> float | None:
    """The c for which a norm's output is proportional to its weight + c, if that is 0 or 1."""
    shapes = {name: part.shape for name, part in norm.named_parameters()}
    if shapes not in ({"weight": (width,)}, {"weight": (width,), "bias": (width,)}):
        return None
    x = torch.linspace(-1, 2, width, device="cpu").view(1, 1, -1)

    def output(weight: float) -> Tensor:
        given = {name: torch.full((width,), weight * (name == "weight"), device="cpu") for name in shapes}
        return functional_call(norm, given, (x,))

    try:
        one, three = output(1.0), output(3.0)
    except TypeError:  # it takes a second input, such as a gate
        return None
    return next((c for c in (0.0, 1.0) if torch.allclose(one * (3 + c), three * (1 + c), atol=1e-4)), None)


def _behind_linears(stream: Stream, members: list[Layer]) -> Iterator[Site]:
    by_path = {layer.path: layer for layer in members}
    for layer in members:
        parent, _, name = layer.path.rpartition(".")
        for source in filter(None, (by_path.get(f"{parent}.{other}") for other in _FED_BY.get(name, ()))):
            head_size = getattr(stream.model.get_submodule(parent), "head_dim", 1)
            if source.rows >= layer.columns:
                yield Site((layer,), source.path, source)
            elif layer.columns % source.rows == 0 and source.rows % head_size == 0:
                yield Site((layer,), source.path, source, 0.0, layer.columns // source.rows, head_size)


def _is_exact(stream: Stream, call: Call, site: Site) -> bool:
    drawn = torch.randint(2, (site.channels,), generator=torch.Generator().manual_seed(0), device="cpu")
    scale = (drawn + 1.0).to(stream.device)

    def output(scaled: bool, undone: bool) -> Tensor:
        with contextlib.ExitStack() as hooks:
            if scaled:
                source = stream.model.get_submodule(site.source)
                hooks.enter_context(source.register_forward_hook(lambda _, x, y: y * site.rows(scale).to(y)))
            for layer in site.layers if undone else ():
                hook = stream.weights[layer].register_forward_pre_hook(
                    lambda _, args: (args[0] / site.columns(scale).to(args[0]), *args[1:])
                )
                hooks.enter_context(hook)
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (call.args, call.kwargs))
            return tree_leaves(call.module(*args, **kwargs))[0].float()

    plain = output(False, False)
    return bool((output(True, True) - plain).norm() < 0.01 * (output(True, False) - plain).norm())


@dataclass
class Folds:
    """The scales of some sites, as changes to the layers' matrices and to the model's other parameters."""

    columns: dict[Layer, Tensor] = field(default_factory=dict)
    """What a layer's columns are multiplied by."""
    rows: dict[Layer, Tensor] = field(default_factory=dict)
    """What a layer's rows are divided by."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """The norms' weights and the biases that change, by name."""

    @classmethod
    def of(cls, original: Original, scales: Mapping[Site, Tensor], dtype: torch.dtype) -> "Folds":
        """A norm's new weight is rounded to the export's `dtype`, and the scale is adjusted to match it."""
        folds = cls()
        for site, scale in scales.items():
            source = original.model.get_submodule(site.source)
            if site.linear:
                folds.rows[site.linear] = site.rows(scale)
            else:
                old = original.parameter(f"{site.source}.weight").to(scale)
                new = narrowed((old + site.offset) / scale - site.offset, dtype).float()
                exact = (old + site.offset) / (new + site.offset)
                usable = exact.isfinite() & (exact > 0)
                scale = torch.where(usable, exact, 1.0)
                folds.parameters[f"{site.source}.weight"] = torch.where(usable, new, old)
            if getattr(source, "bias", None) is not None:
                bias = original.parameter(f"{site.source}.bias").to(scale) / site.rows(scale)
                folds.parameters[f"{site.source}.bias"] = narrowed(bias, dtype).float()
            folds.columns |= dict.fromkeys(site.layers, site.columns(scale))
        return folds

    def applied(self, layer: Layer, matrix: Tensor) -> Tensor:
        """The matrix that takes this one's place in the folded model."""
        matrix = matrix * self.columns[layer] if layer in self.columns else matrix
        return matrix / self.rows[layer][:, None] if layer in self.rows else matrix

    def tensors(self, layer: Layer) -> list[Tensor | None]:
        return [self.columns.get(layer), self.rows.get(layer)]

    def undone(self, layer: Layer, matrix: Tensor) -> Tensor:
        """What a matrix of the folded model amounts to in the original."""
        matrix = matrix / self.columns[layer] if layer in self.columns else matrix
        return matrix * self.rows[layer][:, None] if layer in self.rows else matrix

    def statistics(
        self, layer: Layer, hessian: Tensor, factor: HessianFactor
    ) -> tuple[Tensor, HessianFactor]:
        """Those of the layer's inputs once they are divided by the scales. Nothing is factored again."""
        if (scale := self.columns.get(layer)) is None:
            return hessian, factor
        ordered = scale[factor.order]
        carry = (factor.carry * ordered[:, None]).div_(ordered)
        factor = HessianFactor(
            factor.order,
            carry,
            factor.cost / scale.square(),
            None if factor.held_out is None else factor.held_out / scale,
            None if factor.held_out_costs is None else factor.held_out_costs / scale.square(),
        )
        return (hessian / scale).div_(scale[:, None]), factor
