"""Merges a PEFT adapter into its base, with the `peft` library."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant.errors import InputError
from quant.models.adapter import vocabulary_rows

_SAME_LOGITS = 2e-3  # of their spread


@torch.no_grad()
def merge_adapter(model: Any, folder: Path) -> tuple[Any, tuple[str, ...]]:
    """The float32 model with the adapter merged, and the paths of the modules that the adapter changes."""
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    shapes = {name: list(part.shape) for name, part in peft.load_peft_weights(str(folder), "cpu").items()}
    _resize(model, vocabulary_rows(shapes))
    head = model.get_output_embeddings()
    tied = head.weight is model.get_input_embeddings().weight
    with warnings.catch_warnings(action="ignore"):  # they are about ties and keys, which are settled here
        adapted = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu").eval()
        report = adapted.load_adapter(str(folder), "default", torch_device="cpu")  # only this call reports
        _check_fit(
            report, [path for path, m in adapted.named_modules() if isinstance(m, AuxiliaryTrainingWrapper)]
        )
        wrappers = BaseTunerLayer | AuxiliaryTrainingWrapper
        changed = tuple(path for path, module in model.named_modules() if isinstance(module, wrappers))
        expected = _logits(model)  # the library has put the adapter's modules into it
        if tied:  # an update of one end is not an update of the other
            head.weight = nn.Parameter(head.weight.clone())
        merged = adapted.merge_and_unload()

    table, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if table.weight.isnan().any() or head.weight.isnan().any():
        raise InputError("it adds tokens, but does not hold their rows of both the embeddings and the head")
    if tied := tied and torch.equal(table.weight, head.weight):
        head.weight = table.weight
    else:
        merged.all_tied_weights_keys = {}
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = tied
    if not (_logits(merged) - expected).norm() <= _SAME_LOGITS * (expected - expected.mean()).norm():
        raise InputError("the merged model does not predict what the base does with the adapter beside it")
    return merged, changed


def _check_fit(report: Any, saved_whole: list[str]) -> None:
    """The library's own strict check refuses the second copy that it saves of resized embeddings."""
    if report.missing_keys:
        raise InputError(f"it lacks {report.missing_keys[0]}")
    copies = tuple(f"{path}." for path in saved_whole)
    if extra := [name for name in report.unexpected_keys if not name.startswith(copies)]:
        raise InputError(f"there is no place for its {extra[0]}")


def _resize(model: Any, rows: int | None) -> None:
    """New rows are NaN, so that it shows if the adapter does not fill them."""
    if rows and rows != (before := len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(rows, mean_resizing=False)
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight[before:] = math.nan


def _logits(model: Any) -> Tensor:
    ids, config = torch.arange(3, 11)[None], model.config
    if not config.is_encoder_decoder:
        return model(input_ids=ids, use_cache=False).logits
    silence = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    return model(silence, decoder_input_ids=ids).logits


@torch.no_grad()
def narrow_like(merged: nn.Module, base: nn.Module, changed: tuple[str, ...]) -> float:
    """Gives each tensor the type that it has in `base`. Returns the rounding error as a share of the update."""
    before = base.state_dict() | dict(base.named_buffers())
    prefixes, error, update = tuple(f"{path}." for path in changed), 0.0, 0.0
    for name, tensor in (*merged.named_parameters(), *merged.named_buffers()):
        rounded = tensor.to(before[name].dtype)
        if name.startswith(prefixes) and tensor.is_floating_point() and tensor.ndim:
            rows = min(len(tensor), len(before[name]))  # it may have added or dropped tokens
            error += (rounded[:rows] - tensor[:rows]).square().sum().item()
            update += (tensor[:rows] - before[name][:rows]).square().sum().item()
        tensor.data = rounded
    return math.sqrt(error / update) if update else 0.0
