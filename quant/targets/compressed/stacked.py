"""Experts that the original checkpoint stacks in one tensor. A server reads quantized ones only expert by expert."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quant.models.layers import Layer

GATE_UP, DOWN = "gate_up_proj", "down_proj"
STACKS = (f".experts.{GATE_UP}", f".experts.{DOWN}")
_INTERLEAVED = "gpt_oss"
"""Its gate and up take turns row by row, so they stay one layer. vLLM reads it only under its own names."""
_OWN_NAMES = {GATE_UP: "w13", DOWN: "w2"}
_READ = ("weight", "weight_packed", "weight_scale")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)")


def is_interleaved(model: Any) -> bool:
    return model.config.get_text_config().model_type == _INTERLEAVED


def split(model: Any, path: str, experts: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The layers in a stack of [experts, rows, columns], each with the name of its weight."""
    parent, _, name = path.rpartition(".")
    parts = ("gate_proj", "up_proj") if name == GATE_UP and not is_interleaved(model) else (name,)
    for number, expert in enumerate(experts):
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{parent}.{number}.{part}.weight", rows


def with_split_stacks(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """In a quantized checkpoint of Llama 4, runtimes need even the unquantized experts one by one."""
    if model.config.get_text_config().model_type != "llama4_text":
        return state
    found: dict[str, Tensor] = {}
    for name, tensor in state.items():
        found |= split(model, name, tensor.mT) if name.endswith(STACKS) else {name: tensor}
    return found


def pattern(name: str) -> str:
    """A target that matches all the experts beside this one, whatever a runtime calls their projections.

    >>> print(pattern("model.layers.3.mlp.experts.0.down_proj"))
    re:.*\\.3\\.mlp\\.experts\\..*
    """
    block = re.search(r"\.\d+\.(.+\.)?experts\.", name)
    assert block
    return f"re:.*{re.escape(block[0])}.*"


def interleaved_name(layer: str, part: str) -> str:
    """The name of one tensor of an interleaved expert. vLLM passes over those that keep the usual one."""
    expert, _, projection = layer.rpartition(".")
    return f"{expert}.{_OWN_NAMES[projection]}_{part}" if part in _READ else f"{layer}.{part}"


def is_turned(part: str, packed: bool) -> bool:
    """Whether vLLM reads this tensor of an interleaved expert with its inputs first."""
    return part in _READ and not packed


def with_usual_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `interleaved_name` and `is_turned`."""
    usual, found = {own: name for name, own in _OWN_NAMES.items()}, {}
    for name, tensor in tensors.items():
        if own := re.fullmatch(r"(.*\.experts\.\d+)\.(w13|w2)_(weight\w*)", name):
            name = f"{own[1]}.{usual[own[2]]}.{own[3]}"
            packed = f"{own[1]}.{own[2]}_weight_packed" in tensors
            tensor = tensor.T if is_turned(own[3], packed) else tensor
        found[name] = tensor
    return found


def restack(tensors: dict[str, Tensor], like: Layer) -> dict[str, Tensor]:
    """Joins the experts' weights into stacks again, which are laid out as that of `like` is."""
    found, stacks = {}, dict[str, dict[int, dict[str, Tensor]]]()
    for name, tensor in tensors.items():
        if (expert := _EXPERT.fullmatch(name)) and name.endswith("_proj.weight"):
            stack = f"{expert[1]}.{DOWN if expert[3].startswith(DOWN) else GATE_UP}"
            stacks.setdefault(stack, {}).setdefault(int(expert[2]), {})[expert[3]] = tensor
        else:
            found[name] = tensor
    for name, experts in stacks.items():
        # In alphabetical order, the gate comes before up.
        whole = torch.stack([torch.cat([one[n] for n in sorted(one)]) for _, one in sorted(experts.items())])
        found[name] = whole.mT.contiguous() if like.transposed else whole
    return found
