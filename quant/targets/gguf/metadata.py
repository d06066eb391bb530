"""A GGUF file's metadata that does not depend on the architecture: its origin, sampling defaults and tokenizer."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf

from quant.models.card import published_name, read_card, saved_name
from quant.models.files import chat_templates, read_json
from quant.targets.gguf.architectures import Config
from quant.targets.gguf.tokenizer import as_trained, recognize
from quant.targets.gguf.vocabulary import add_chat_templates, add_tokenizer, definition

Shapes = Mapping[str, Sequence[int]]

# For each `general.sampling` key, its type and its names in generation_config.json.
_SAMPLING: dict[str, tuple[Any, ...]] = {
    "temp": (float, "temperature"),
    "top_k": (int, "top_k"),
    "top_p": (float, "top_p"),
    "min_p": (float, "min_p"),
    "penalty_repeat": (float, "penalty_repeat", "repetition_penalty"),
    "penalty_last_n": (int, "penalty_last_n"),
    "xtc_probability": (float, "xtc_probability"),
    "xtc_threshold": (float, "xtc_threshold"),
    "mirostat": (int, "mirostat"),
    "mirostat_tau": (float, "mirostat_tau"),
    "mirostat_eta": (float, "mirostat_eta"),
    "sequence": (str, "sequence"),
}
_UNREADABLE = "The front matter of the model's README.md cannot be read, so the file lacks it."
_PHI3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)


def add_metadata(
    writer: gguf.GGUFWriter, folder: Path, config: Config, tokenizer: Any, shapes: Shapes, bare: bool = False
) -> list[str]:
    """Returns the ways in which llama.cpp will differ from transformers. `shapes` are those of the file's tensors.

    A `bare` file has only what files had when the rows of results formats 1 and 2 measured their sizes.
    """
    spec, rows = definition(tokenizer), config["vocab_size"]
    scheme = recognize(spec) if bare else as_trained(spec)
    path = folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else config
    card = {} if bare else read_card(folder)
    differences = [_UNREADABLE] if card is None else []
    general = gguf.Metadata(name="quantsweep export") if bare else _origin(folder, card or {}, shapes)
    # llama.cpp strips whitespace after added tokens if, and only if, the name has "Phi-3" in it.
    general.name = _PHI3.sub(r"\1 \2", general.name or "model") + " (Phi-3)" * scheme.strips_as_phi3
    general.set_gguf_meta_model(writer)
    templates = tokenizer.chat_template
    if not bare:
        differences += _add_sampling(writer, generation, rows)
        templates = templates or chat_templates(folder)  # they may be the processor's
        clean = read_json(folder / "tokenizer_config.json").get("clean_up_tokenization_spaces")
        if isinstance(clean, bool):
            writer.add_bool("tokenizer.ggml.clean_spaces", clean)
    named = templates if isinstance(templates, dict) else {"default": templates}
    template = named.get("default")
    differences += add_tokenizer(writer, tokenizer, spec, scheme, rows, generation, template, bare)
    add_chat_templates(writer, named)
    return differences


def _origin(folder: Path, card: dict[str, Any], shapes: Shapes) -> gguf.Metadata:
    """The name, the licence and so on, by the rules of llama.cpp's converter. But a fine-tune has its own name."""
    name, saved = published_name(folder), saved_name(folder)
    source = name if "/" in name else saved if saved and saved.endswith(f"/{name}") else None
    total = sum(map(math.prod, shapes.values()))
    general = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), card, {"_name_or_path": source}, Path(name), total
    )
    stacked = [shape for tensor, shape in shapes.items() if "_exps." in tensor]
    experts, of_experts = stacked[0][0] if stacked else 0, sum(map(math.prod, stacked))
    label = gguf.size_label(total, total - of_experts, of_experts // max(1, experts), experts)
    general.size_label = general.size_label or label
    return general


def _add_sampling(writer: gguf.GGUFWriter, generation: Config, rows: int) -> list[str]:
    """llama-server and llama-cli start from these, in place of their own defaults."""
    unusable = []
    for key, (kind, *names) in _SAMPLING.items():
        if name := next((name for name in names if generation.get(name) is not None), None):
            if _is_valid(generation[name], kind):
                getattr(writer, f"add_sampling_{key}")(kind(generation[name]))
            else:
                unusable.append(name)
    if isinstance(suppressed := generation.get("suppress_tokens"), list):
        ids = [index for index in suppressed if type(index) is int and 0 <= index < rows]
        writer.add_array("tokenizer.ggml.suppress_tokens", ids)
    return [
        f"The file lacks generation_config.json's `{name}`, which is not a valid value." for name in unusable
    ]


def _is_valid(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str) and value.isprintable()
    return type(value) in (int, float) and abs(value) < 2**31 and kind(value) == value
