"""Guesses from a model's structure what a rotation must change, and tries the guess on a few tokens."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.stream import forward
from quant.algorithms.folding import norm_offset
from quant.algorithms.rotation import Rotation, Turn, parameter_name
from quant.errors import UnsupportedError
from quant.models.layers import Layer, all_layers
from quant.models.original import Original
from quant.models.streaming import find_blocks, stream
from quant.models.swap import place, shallow_copy

_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj")
_WRITERS = (*_ATTENTION_OUTPUTS, "down_proj", "w2", "fc2", "output_linear")
_VALUES = ("v_proj", "qkv_proj", "c_attn")
_PROBE = (9, 8)  # windows and tokens
_VOCABULARY = 512  # the rows of the embeddings and the head that a probe has
_TOLERANCE = 1e-3  # of the logits' norm. Float32 causes about a hundredth of it.


class RotationSites:
    """The rotations of one model. The generator is on the CPU, so a seed gives the same ones on every device."""

    def __init__(self, original: Original, seed: int) -> None:
        self._original, self._generator = original, torch.Generator().manual_seed(seed)
        model: Any = original.model
        self._model = model
        self._width = model.get_input_embeddings().weight.shape[1]
        self._matrices = _matrices(self._model)
        self._stream_signs = self._signs(1, self._width)
        self._norm_before: dict[str, str | None] = {}
        """For each module that ran, the norm of the residual stream that ran last before it."""
        self._expected = self._logits(None)

    def _signs(self, heads: int, size: int) -> Tensor:
        drawn = torch.randint(2, (heads, size), generator=self._generator, device="cpu")
        return (drawn * 2.0 - 1).to(self._original.device, non_blocking=True)

    def _empty(self) -> Rotation:
        return Rotation(transposed=frozenset(parameter_name(one) for one in self._matrices if one.transposed))

    def _turn_outputs(self, rotation: Rotation, layer: Layer, turn: Turn) -> None:
        rotation.rows[parameter_name(layer)] = turn
        rotation.columns[layer.path + ("_bias" if layer.kind == "experts" else ".bias")] = turn

    def residual(self) -> Rotation:
        """One for the whole residual stream. Raises `UnsupportedError` with the cause if there can be none."""
        rotation, plain, width = self._empty(), Turn(self._stream_signs), self._width
        turns: dict[str | None, Turn] = {None: plain}
        for layer in self._matrices:
            owner = layer.path.rpartition(".")[0] if layer.kind == "experts" else layer.path
            if owner not in self._norm_before and ".experts." in owner:  # no token was routed to it
                owner = owner.partition(".experts.")[0]
            if owner not in self._norm_before:
                raise UnsupportedError(f"text alone does not run {layer.path}")
            if isinstance(self._model.get_submodule(owner), nn.Embedding):
                rotation.columns |= {parameter_name(layer): plain} if layer.columns == width else {}
            elif layer.path.rpartition(".")[2] in _WRITERS and layer.rows == width:
                self._turn_outputs(rotation, layer, plain)
            elif layer.columns == width:
                if (path := self._norm_before[owner]) not in turns:
                    norm = self._model.get_submodule(path)
                    turns[path] = plain
                    if (offset := norm_offset(norm, width)) is not None:
                        turns[path] = Turn(plain.signs, norm.weight.to(plain.signs) + offset)
                        rotation.norms[f"{path}.weight"] = 1 - offset
                rotation.columns[parameter_name(layer)] = turns[path]
        return rotation

    def values(self, layers: Sequence[Layer]) -> Rotation:
        """One for each head of values, in the attention modules that have one of these layers. It raises likewise."""
        rotation, selected = self._empty(), {layer.path for layer in layers}
        if getattr(self._model.config.get_text_config(), "clip_qkv", None):  # a few tokens may not show it
            raise UnsupportedError("its attention clips them")
        by_path = {layer.path: layer for layer in self._matrices}
        for reader in self._matrices:
            parent, _, name = reader.path.rpartition(".")
            source = next(filter(None, (by_path.get(f"{parent}.{other}") for other in _VALUES)), None)
            if name not in _ATTENTION_OUTPUTS or source is None or not {source.path, reader.path} & selected:
                continue
            size = getattr(self._model.get_submodule(parent), "head_dim", 0)
            rows = source.rows if source.path.endswith(".v_proj") else (source.rows - reader.columns) // 2
            if size and rows > 0 and rows % size == 0 and reader.columns % rows == 0:
                signs = self._signs(rows // size, size)
                self._turn_outputs(rotation, source, Turn(signs))
                repeated = signs[:, None].expand(-1, reader.columns // rows, -1).flatten(0, 1)
                rotation.columns[parameter_name(reader)] = Turn(repeated)
        if not rotation.rows:
            raise UnsupportedError("no selected layer is known to make or read them")
        return rotation

    def is_exact(self, rotation: Rotation) -> bool:
        """Whether the rotated model predicts as the original. The median ignores a tie in a router."""
        errors = (self._logits(rotation) - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        return bool(errors.median() < _TOLERANCE)

    def _logits(self, rotation: Rotation | None) -> Tensor:
        """Those of each window, in float32. Only one block is widened and rotated at a time."""
        model: Any = shallow_copy(self._model)
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        for end in (*tables, model.get_output_embeddings()):
            for slot, tensor in list(end.named_parameters(recurse=False)):
                setattr(end, slot, nn.Parameter(tensor[:_VOCABULARY], requires_grad=False))
        for table in tables:
            table.padding_idx = None
        blocks = list(find_blocks(model))
        paths = {id(module): path for path, module in model.named_modules()}
        bring = partial(_bring, self._original, rotation, paths)
        stream(model, bring)
        bring(model, blocks)
        known = len(model.get_input_embeddings().weight)
        ids = torch.randint(known // 2, _PROBE, generator=torch.Generator().manual_seed(0), device="cpu")
        with self._following(model, blocks) if rotation is None else contextlib.nullcontext():
            logits = forward(model, {"input_ids": ids}).logits
        return (logits - logits.mean(dim=-1, keepdim=True)).flatten(1)

    def _following(self, model: nn.Module, blocks: Sequence[nn.Module]) -> contextlib.ExitStack:
        """Within this, a pass fills in `_norm_before`. Norms deeper in a block are those of queries and the like."""
        deep = {inner for block in blocks for part in block.children() for inner in part.modules()}
        deep -= {part for block in blocks for part in block.children()}
        latest, hooks = None, contextlib.ExitStack()

        def see(path: str, module: nn.Module, _: object) -> None:
            nonlocal latest
            self._norm_before.setdefault(path, latest)
            if "norm" in type(module).__name__.lower() and module not in deep:
                latest = path

        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(see, path)))
        return hooks


def _matrices(model: nn.Module) -> list[Layer]:
    """One layer for each parameter that is a matrix or a stack of them. Some routers are no `nn.Linear`."""
    found = {layer.path: layer for layer in all_layers(model)}
    for path, module in model.named_modules():
        if (
            path not in found
            and (weight := module._parameters.get("weight")) is not None
            and weight.ndim == 2
        ):
            found[path] = Layer(path, path, "linear", *weight.shape)
    return list(found.values())


def _bring(
    original: Original,
    rotation: Rotation | None,
    paths: dict[int, str],
    part: nn.Module,
    except_for: Iterable[nn.Module] = (),
) -> None:
    """Gives a part of a shallow copy its rotated parameters, in float32 on the device."""
    place(part, original.device, torch.float32, original.held_dtype, except_for)
    for path, module in part.named_modules(set(except_for), paths[id(part)]) if rotation else ():
        for slot, old in list(module.named_parameters(recurse=False)):
            if rotation and (name := f"{path}.{slot}") in rotation:
                new = rotation.parameter(name, old, original.device, torch.empty_like(old))
                setattr(module, slot, nn.Parameter(new, requires_grad=False))
