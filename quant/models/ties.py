"""A head that was trained apart, under a config.json that still says that it is tied to the embeddings.

transformers keeps both tensors, but whatever is built from that configuration would have only one.
"""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.models.checkpoint import read_config
from quant.models.dequantizing import read_tensors
from quant.models.files import weight_files
from quant.models.tensors import mtp_root, plain_tensors


def untie(config: Any) -> None:
    """Makes a configuration say that the head is not tied."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def correct_tie(model: Any) -> bool:
    """Unties the configuration of a loaded model if its head is its own. Tells whether that was needed."""
    ends = _declared_tie(model)
    if apart := len({id(weight) for weight in ends.values()}) == 2:
        untie(model.config)
    return apart


def has_own_head(skeleton: Any, folder: Path) -> bool:
    """Whether a skeleton ties two tensors that differ in its checkpoint, as `correct_tie` will find on loading."""
    if not (ends := _declared_tie(skeleton)):
        return False
    # transformers renames only the front of their names.
    suffixes = tuple("." + ".".join(name.split(".")[-2:]) for name in ends)
    shape = next(iter(ends.values())).shape
    pair = [tensor for tensor in _ending_in(suffixes, folder) if tensor.shape == shape]
    return len(pair) == 2 and not torch.equal(pair[0], pair[1].to(pair[0].dtype))


def _declared_tie(model: Any) -> dict[str, Tensor]:
    """The unquantized weights of the head and the embeddings by name, if the configuration ties them."""
    if (
        not hasattr(model, "get_expanded_tied_weights_keys")
        or (head := model.get_output_embeddings()) is None
    ):
        return {}
    ends = {
        f"{path}.weight": module._parameters["weight"]
        for path, module in model.named_modules()
        if module in (head, model.get_input_embeddings()) and "weight" in module._parameters
    }
    return ends if len(ends) == 2 and ends.keys() & model.get_expanded_tied_weights_keys() else {}


def _ending_in(suffixes: tuple[str, ...], folder: Path) -> Iterator[Tensor]:
    """Maps some of a checkpoint's tensors, without the copies that a head for multi-token prediction has."""
    config = read_config(folder)

    def wanted(name: str) -> bool:
        return f".{name}".endswith(suffixes) and not mtp_root(name, config)

    found = {name: each for name, each in plain_tensors(folder).items() if wanted(name)}
    yield from (tensor for _, tensor in read_tensors(folder, found))
    for file in weight_files(folder):
        if file.suffix == ".bin" and zipfile.is_zipfile(file):  # older files cannot be mapped
            tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
            yield from (tensor for name, tensor in tensors.items() if wanted(name))
