"""An unquantized GGUF file of a model, whose metadata an export keeps while it replaces the tensors."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np

from quant.config.model import ResolvedModel
from quant.errors import FaultyExportError, InputError, UnsupportedError
from quant.models.gguf_template import fetch_template
from quant.targets.gguf.description import TEMPLATE, GgufModel, float_type_of, layout_of, projector_advice
from quant.targets.gguf.drafts import draft_tensor
from quant.targets.gguf.llama_cpp import run_file
from quant.targets.gguf.matching import match, shape_of, values_of
from quant.targets.gguf.spaces import as_prompt
from quant.targets.gguf.tensors import Carried, block_of, is_quantizable
from quant.targets.predictions import has_same_tokens, log_probabilities, predict

_LEAST_SHARE = 0.25
# The KL between the two runtimes that their arithmetic explains, in float32 and in 16 bits.
_MOST_KL, _MOST_KL_IN_16_BITS = 0.002, 0.02
_SAVED_DEPTH = 16.0  # llama-perplexity saves no log-probability that is further below the largest
_Value = gguf.GGUFValueType


def use_template(model: Any, source: ResolvedModel, weights: Callable[[], Any]) -> None:
    """Has the model and its copies described by their template, if there is one. Nothing is read until then.

    `weights` gives the unquantized model.
    """
    if source.gguf_template:
        vars(model)[TEMPLATE] = Template(source, weights)


def check_template(skeleton: Any, source: ResolvedModel) -> None:
    """Refuses what a local template's header shows to be wrong. One on the Hub is downloaded when a trial starts."""
    if Path(str(source.gguf_template)).is_absolute():
        _check_header(source, *_sizes(skeleton))


@lru_cache(maxsize=16)  # a large vocabulary takes seconds to read
def _check_header(source: ResolvedModel, width: int, blocks: int) -> None:
    Template(source, lambda: None).opened(width, blocks)


def _sizes(model: Any) -> tuple[int, int]:
    text = model.config.get_text_config()
    return text.hidden_size, text.num_hidden_layers


class Template:
    """It is read and checked once, however many trials use it."""

    def __init__(self, source: ResolvedModel, weights: Callable[[], Any]) -> None:
        self._source, self._weights = source, weights
        self._outcome: tuple[bool, str] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def _files(self) -> list[Path]:
        return fetch_template(self._source)

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"the gguf_template {self._source.gguf_template} {cause}")

    def _another_model(self, cause: str) -> InputError:
        return self._refusal(f"was not made from the model {self._source.name}: {cause}")

    def opened(self, width: int, blocks: int) -> tuple[dict[str, gguf.GGUFValue], list[gguf.ReaderTensor]]:
        """Its metadata and tensors, unless its header shows that it is no unquantized model of these sizes."""
        try:
            readers = [gguf.GGUFReader(file) for file in self._files]
            metadata = _metadata(readers[0])
            name = metadata[gguf.Keys.General.ARCHITECTURE].value
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise self._refusal(f"is damaged or incomplete: {error}") from error
        held = [tensor for reader in readers for tensor in reader.tensors]
        for tensor in held:
            if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
                raise self._refusal(
                    f"is quantized already: its {tensor.name} is {tensor.tensor_type.name}. "
                    "Take a file in BF16, F16 or F32"
                )
        if not {"tokenizer.ggml.tokens", f"{name}.block_count"} <= metadata.keys():
            raise self._refusal("holds no language model with its tokenizer")
        if (own := metadata.get(f"{name}.embedding_length")) and own.value != width:
            raise self._another_model(f"its width is {own.value}, and the model's is {width}")
        drafts = metadata.get(f"{name}.nextn_predict_layers")
        depth = metadata[f"{name}.block_count"].value - (drafts.value if drafts else 0)
        if depth != blocks:
            raise self._another_model(f"it has {depth} blocks, and the model has {blocks}")
        return metadata, held

    @cached_property
    def description(self) -> GgufModel:
        from quant.models.sources import fetch_model

        model, folder = self._weights(), fetch_model(self._source, weights=False)
        width, blocks = _sizes(model)
        metadata, held = self.opened(width, blocks)
        matches = match(model, held)
        if matches.retrained:
            raise self._another_model(f"its {matches.retrained} is near the model's, as a fine-tune's is")
        if matches.share < _LEAST_SHARE:
            raise self._another_model(f"it holds only {matches.share:.0%} of the model's weights")
        own = {tensor.name: tensor for tensor in matches.tensors}
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        if not tied and not any(tensor.name == "output.weight" for tensor in held):
            raise self._another_model("its head is its embeddings, and the model has one of its own")

        carried = [_carried(tensor, blocks) for tensor in held if tensor.name not in own]
        kept = [each for each in carried if is_quantizable(each.name, each.shape)]
        notes = _kept_note([each for each in kept if (block_of(each.name) or 0) < blocks])
        layout = layout_of(metadata, [tensor.name for tensor in held])
        context = metadata.get(f"{layout.architecture}.context_length")
        return GgufModel(
            layout,
            context.value if context else self._source.max_positions or 0,
            float_type_of(folder),
            (*notes, *projector_advice(folder)),
            tuple(own[tensor.name] for tensor in held if tensor.name in own),
            {},
            metadata,
            tuple(carried),
            tuple(notes),
        )

    def check_predictions(self, model: Callable[[], Any]) -> str:
        """Refuses a template that llama.cpp runs otherwise than transformers runs the model. Returns a row's note."""
        self._outcome = self._outcome or self._compared(model())
        agrees, words = self._outcome
        if not agrees:
            raise UnsupportedError(
                f"llama.cpp does not run the gguf_template as the model was scored: {words}"
            )
        return words

    def _compared(self, model: Any) -> tuple[bool, str]:
        from quant.models.loading import load_preprocessor
        from quant.models.sources import fetch_model

        tokenizer = load_preprocessor(self._source, fetch_model(self._source, weights=False))
        expected = predict(model, tokenizer, self.description.context_length, 0.0, None)
        path = self._files[0]
        try:
            tokens, theirs = run_file(
                path, expected.model_copy(update={"text": as_prompt(path, expected.text)})
            )
        except (UnsupportedError, FaultyExportError) as error:
            return True, (
                f"Its template's predictions were not checked ({str(error).rstrip('.')}), so run "
                "`quantsweep verify` on its export where llama.cpp is installed."
            )
        if not has_same_tokens(expected, tokens):
            return False, "it splits a text into other tokens than the model's tokenizer does"
        ours = log_probabilities(model, expected.windows)[:, : theirs.shape[1]]
        floored = np.maximum(ours, ours.max(axis=1, keepdims=True) - _SAVED_DEPTH)
        kl = float((np.exp(ours) * (floored - theirs[:, : ours.shape[1]])).sum(axis=1).mean())
        wide = model.dtype.itemsize == 4 and self.description.float_type == "F32"
        if not kl <= (_MOST_KL if wide else _MOST_KL_IN_16_BITS):
            return False, (
                f"the KL between their predictions is {kl:.3g}. The converter may have ignored an unusual "
                "setting of config.json"
            )
        return True, f"llama.cpp runs its template within a KL of {max(kl, 0):.1g} of the original."


def _metadata(reader: gguf.GGUFReader) -> dict[str, gguf.GGUFValue]:
    """All but what tells how the file itself is laid out. gguf cannot write an empty list."""
    found = {
        key: gguf.GGUFValue(field.contents(), field.types[0], *field.types[1:2])
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "split.", gguf.Keys.General.ALIGNMENT)) and field.data
    }
    found[gguf.Keys.General.FILE_TYPE] = gguf.GGUFValue(gguf.LlamaFileType.GUESSED, _Value.UINT32)
    found[gguf.Keys.General.QUANTIZATION_VERSION] = gguf.GGUFValue(gguf.GGML_QUANT_VERSION, _Value.UINT32)
    return found


def _carried(tensor: gguf.ReaderTensor, blocks: int) -> Carried:
    """The blocks after the model's own are its head for drafts."""
    name, shape = tensor.name, shape_of(tensor)
    if (block_of(name) or 0) >= blocks and is_quantizable(name, shape):
        return draft_tensor(name, shape, lambda: values_of(tensor).float().numpy())
    return Carried(name, shape, tensor.tensor_type.name, partial(np.asarray, tensor.data))


def _kept_note(kept: Sequence[Carried]) -> list[str]:
    kinds = Counter((re.sub(r"^blk\.\d+\.|\.weight$", "", each.name), each.type_name) for each in kept)
    listed = ", ".join(f"{count} {role} in {type_name}" for (role, type_name), count in kinds.items())
    sentence = (
        f"These matrices are no plain copies of the model's rows, and keep the template's type: {listed}."
    )
    return [sentence] * bool(kept)
