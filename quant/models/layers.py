"""Finds the matrices of a model that are to be quantized."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import Tensor, nn

from quant.config import LayerSelection
from quant.errors import InputError, UnsupportedError
from quant.models.towers import language_path, tower_of

LayerKind = Literal["linear", "embedding", "experts", "other"]


@dataclass(frozen=True)
class Layer:
    """One weight matrix. A fused tensor of experts counts as one layer for each expert."""

    name: str
    path: str
    """The path of the module that is replaced. For experts, it is the path of the parameter."""
    kind: LayerKind
    rows: int
    columns: int
    """The rows are the outputs and the columns are the inputs, however the model lays them out."""
    transposed: bool = False
    expert: int | None = None
    aliases: tuple[str, ...] = ()
    """The paths of the other selected modules that share this weight."""
    looked_up: bool = False
    """Whether it is the model's embeddings, which a tied head is too."""

    def matrix(self, model: nn.Module) -> Tensor:
        """Returns a view [rows, columns] of the layer's weight in the unquantized model."""
        if self.kind == "linear" and (dense := getattr(model.get_submodule(self.path), "stored", None)):
            return dense.matrix
        weight = model.get_parameter(self.path if self.kind == "experts" else f"{self.path}.weight").detach()
        weight = weight if self.expert is None else weight[self.expert]
        return weight.T if self.transposed else weight


def find_layers(
    model: nn.Module, selection: LayerSelection | None = None, with_ends: bool = False
) -> list[Layer]:
    """Lists the selected layers in the model's order. A selected layer that cannot be quantized is an error.

    With `with_ends`, the embeddings and the head are selected like any layer. If they are tied, they are one layer.
    """
    selection = selection or LayerSelection()
    candidates = list(_candidates(model))
    paths = [layer.path for layer, _, _ in candidates]
    for pattern in selection.include:
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise InputError(
                f"layers.include: {pattern!r} matches no layer; names are like {_examples(paths)}"
            )

    candidates = _without_towers(model, candidates, selection)
    if with_ends:
        candidates = _with_ends(model, candidates, selection)
    found: dict[tuple[int, int | None, str], Layer] = {}
    for layer, weight, opt_in in candidates:
        if _selected(layer.path, opt_in, selection):
            first = found.setdefault(key := (id(weight), layer.expert, layer.kind), layer)
            if first is not layer:
                found[key] = replace(first, aliases=(*first.aliases, layer.path))
    layers = list(found.values())
    if not layers:
        raise InputError(f"no layer is left to quantize; the model's layers are like {_examples(paths)}")
    if unsupported := [layer.name for layer in layers if layer.kind == "other"]:
        raise UnsupportedError(
            f"these layers have code of their own that cannot take a quantized weight: {', '.join(unsupported)}. "
            "List them under layers.skip to quantize the rest"
        )
    return layers


def all_layers(model: nn.Module) -> list[Layer]:
    """Every matrix, whether or not it is selected or can be quantized."""
    return [layer for layer, _, _ in _candidates(model)]


def _without_towers(
    model: Any, candidates: list[tuple[Layer, Tensor, bool]], selection: LayerSelection
) -> list[tuple[Layer, Tensor, bool]]:
    """No score sees the other towers of an image-and-text model, so only a pattern that names one selects it."""
    if not (language := language_path(model)):
        return candidates

    def kept(path: str) -> bool:
        if (tower := tower_of(path, language)) is None or path.endswith("lm_head"):
            return True
        return any(tower in pattern and fnmatchcase(path, pattern) for pattern in selection.include)

    return [each for each in candidates if kept(each[0].path)]


def _with_ends(
    model: Any, candidates: list[tuple[Layer, Tensor, bool]], selection: LayerSelection
) -> list[tuple[Layer, Tensor, bool]]:
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    ends = [layer for layer, weight, _ in candidates if weight is table or weight is head]
    others = [each for each in candidates if each[0] not in ends]
    first, last = sorted(ends, key=lambda layer: layer.kind != "embedding")
    if table is not head:
        return [(replace(first, looked_up=True), table, False), *others, (last, head, False)]
    if len({_selected(layer.path, False, selection) for layer in ends}) > 1:
        raise UnsupportedError(
            f"{first.path} and {last.path} are one tensor, so `layers` must take both or neither"
        )
    return [*others, (replace(last, aliases=(first.path,), looked_up=True), head, False)]


def _examples(paths: list[str]) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(paths))[:4])) or "(it has none)"


def _selected(path: str, opt_in: bool, selection: LayerSelection) -> bool:
    if any(fnmatchcase(path, pattern) for pattern in selection.skip):
        return False
    matches = [pattern for pattern in selection.include if fnmatchcase(path, pattern)]
    if opt_in:  # a pattern must end in its name, so a wildcard alone does not select it
        return any(pattern.endswith(path.rpartition(".")[2]) for pattern in matches)
    return bool(matches) or not selection.include


def _candidates(model: nn.Module) -> Iterator[tuple[Layer, Tensor, bool]]:
    """Yields every matrix, its parameter, and whether it is opt-in, as an embedding, a head and a router are."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for path, module in model.named_modules(remove_duplicate=False):
        conv1d = type(module).__name__ == "Conv1D"
        if conv1d or isinstance(module, nn.Linear | nn.Embedding):
            weight = module.get_parameter("weight")
            rows, columns = reversed(weight.shape) if conv1d else weight.shape
            opt_in = module is head or id(weight) in tables or _is_router(model, path)
            yield Layer(path, path, _kind(module), rows, columns, conv1d), weight, opt_in
        elif "expert" in f"{path} {type(module).__name__}".lower() and not _is_router(model, path):
            yield from _fused(path, module)


def _kind(module: nn.Module) -> LayerKind:
    forward = type(module).forward
    if forward is nn.Linear.forward or type(module).__name__ in ("Conv1D", "FalconLinear"):
        return "linear"
    scaled = type(module).__name__.endswith("ScaledWordEmbedding") and "embed_scale" in module._buffers
    return "embedding" if forward is nn.Embedding.forward or scaled else "other"


def _is_router(model: nn.Module, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    beside_experts = hasattr(model.get_submodule(parent), "experts")
    return "router" in path.split(".") or (beside_experts and name in ("gate", "shared_expert_gate"))


def _fused(owner: str, module: nn.Module) -> Iterator[tuple[Layer, Tensor, bool]]:
    transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
    for name, weight in module.named_parameters(recurse=False):
        path = f"{owner}.{name}".lstrip(".")
        if weight.ndim == 3:
            rows, columns = reversed(weight.shape[1:]) if transposed else weight.shape[1:]
            for expert in range(len(weight)):
                layer = Layer(f"{path}.{expert}", path, "experts", rows, columns, transposed, expert)
                yield layer, weight, False
        elif weight.ndim == 2 and "bias" not in name:
            yield Layer(path, path, "other", weight.shape[0], weight.shape[1]), weight, False
