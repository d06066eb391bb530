"""A model's parameters under their GGUF names, in llama.cpp's layout."""

from collections.abc import Iterator
from typing import Any

import gguf

from quant.targets.gguf.architectures import Architecture, not_covered, refusal
from quant.targets.gguf.tensors import GgufTensor, block_of, is_quantizable

# The experts have one name in all the architectures of transformers, which gguf's map has only for some.
_EXPERTS = {"gate_up_proj": "ffn_gate_up_exps.weight", "down_proj": "ffn_down_exps.weight"}


def value_of(model: Any, name: str) -> Any:
    """A parameter or a buffer."""
    owner, _, slot = name.rpartition(".")
    return getattr(model.get_submodule(owner), slot)


def is_transposed(model: Any, name: str) -> bool:
    """Whether transformers holds a matrix, or each of its experts, as (columns, rows)."""
    owner, rank = model.get_submodule(name.rpartition(".")[0]), value_of(model, name).ndim
    if rank == 3:
        return getattr(owner, "is_transposed", type(owner).__name__ == "Llama4TextExperts")
    return rank == 2 and type(owner).__name__ == "Conv1D"


def language_parameters(model: Any, buffers: tuple[str, ...] = ()) -> Iterator[tuple[str, str, Any]]:
    """Each parameter outside the other towers once, with the name that it would have without them."""
    from quant.models.towers import language_path, tower_of

    language, head = language_path(model), model.get_output_embeddings().weight
    named = [
        *model.named_parameters(),
        *(each for each in model.named_buffers() if each[0].endswith(buffers)),
    ]
    for name, value in named:
        if tower_of(name, language) is None:
            yield name, f"model{name.removeprefix(language)}" if language else name, value
        elif value is head:
            yield name, "lm_head.weight", value


def list_tensors(model: Any, architecture: Architecture, float_type: str = "F32") -> tuple[GgufTensor, ...]:
    """A head that is tied to the embedding has no tensor of its own."""
    names = gguf.get_tensor_name_map(architecture.arch, architecture.blocks)
    tensors: list[GgufTensor] = []
    for parameter, plain, value in language_parameters(model, architecture.buffers):
        block = block_of(plain)
        inside = plain.partition(f".{block}.")[2]
        own = architecture.renamed.get(inside) or _EXPERTS.get(inside.partition("experts.")[2])
        name = f"blk.{block}.{own}" if own else names.get_name(plain, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise not_covered(f"llama.cpp's {architecture.title} has no place for its parameter {parameter}")
        shape, transposed = tuple(value.shape), is_transposed(model, parameter)
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        role = name.removeprefix(f"blk.{block}.").partition(".")[0]
        kept = float_type if role == "per_layer_model_proj" else "F32"
        whole = GgufTensor(name, parameter, shape, is_quantizable(name, shape), transposed, float_type=kept)
        tensors += architecture.placed(whole, role)
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        is_leaf = next(module.children(), None) is None
        owns = any("bias" not in name for name, _ in module.named_parameters())
        if is_leaf and module is not head and module.state_dict() and not owns:
            raise refusal(
                f"its layer {path} has no weight of its own, as happens when it is already quantized"
            )
    return tuple(tensors)
