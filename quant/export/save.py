"""Writes a quantized model with its tokenizer and its model card."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from quant.errors import InputError, suggest
from quant.export.card import Provenance, card
from quant.export.folder import staged
from quant.export.readback import seal
from quant.export.receipt import Receipt
from quant.export.source import copy_side_files
from quant.models.files import LICENCES, TEMPLATES, TOKENIZER, matches
from quant.models.modules import quantized_modules
from quant.models.whole import with_towers
from quant.targets.container import MODELFILE
from quant.targets.registry import CONTAINERS, DEFAULT_CONTAINER


def save_quantized(
    model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None, format: str = DEFAULT_CONTAINER
) -> None:
    """Writes a quantized transformers model as safetensors, with the side files of the checkpoint that it came from.

    Args:
        model: A model that `quantize` or `load_quantized` returned.
        folder: A new or empty folder.
        tokenizer: The tokenizer to save beside the model. For a speech model, pass its processor.
        format: `packed` for `load_quantized`, `hf` for plain transformers, `compressed-tensors` for vLLM,
            `gguf` for llama.cpp, or `mlx` for mlx-lm.
    """
    with staged(Path(folder).expanduser()) as staging:
        write(model, staging, tokenizer, format)
        seal(staging, Receipt(format=format))


def write(
    model: Any,
    folder: Path,
    tokenizer: Any,
    format: str,
    provenance: Provenance | None = None,
    distinct: bool = False,
) -> str | None:
    """Writes all of an export's files into a folder that exists. Returns a trial's distinct name.

    If it is one file, `distinct` gives it that name.
    """
    if format not in CONTAINERS:
        raise InputError(f"unknown format {format!r}; {suggest(format, CONTAINERS)}")
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"only transformers' causal and speech models can be saved, not a {type(model).__name__}"
        )
    if not quantized_modules(model):
        raise InputError("this model has no quantized layer; save the copy that `quantize` returns")
    info, trial = CONTAINERS[format], provenance.trial if provenance else None
    container, distinct_name = info.load(), None
    whole = model if info.single_file else with_towers(model)
    try:
        container.write(whole, folder, trial)
    except SafetensorError as error:  # such as a full disk
        raise OSError(str(error)) from error
    if provenance:
        bits = provenance.row.get("bits_per_weight") or 0
        distinct_name = container.distinct_name(model, provenance.trial, bits)
    if info.single_file:
        if distinct:
            (path,) = container.weight_files(folder)
            path.rename(path.with_name(f"{distinct_name}{path.suffix}"))
        copy_side_files(model, folder, lambda name: matches(name, LICENCES))
    else:
        # `save_pretrained` would refuse settings that transformers itself loads from published models.
        whole.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
        if tokenizer is not None:
            _write_tokenizer(tokenizer, folder)
        # A caller's tokenizer may not be the source's, whose files would then contradict it.
        replaced = (*TOKENIZER, *TEMPLATES) if tokenizer is not None and provenance is None else ()
        copy_side_files(model, folder, lambda name: not matches(name, replaced))
    if text := container.modelfile(model, folder):
        (folder / MODELFILE).write_text(text, encoding="utf-8")
    (folder / "README.md").write_text(card(model, format, provenance, folder), encoding="utf-8")
    return distinct_name


def _write_tokenizer(preprocessor: Any, folder: Path) -> None:
    preprocessor.save_pretrained(folder)
    # transformers leaves out Whisper's table of spellings, without which its normalizer fails.
    spellings = getattr(getattr(preprocessor, "tokenizer", preprocessor), "english_spelling_normalizer", None)
    if spellings is not None:
        _write_compact(folder / "normalizer.json", spellings)
    if (path := folder / "tokenizer.json").exists():  # its indentation is 1% of a small quantized model
        _write_compact(path, json.loads(path.read_text(encoding="utf-8")))


def _write_compact(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")
