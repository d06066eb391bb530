"""Writes an export's model card, which says what the model is, how to load it and what was measured."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quant.config.trial import Trial
from quant.models.memory import held_bytes
from quant.models.modules import quantized_modules
from quant.models.whole import with_towers
from quant.targets.compressed.container import judged
from quant.targets.gguf.description import description_of

Row = Mapping[str, Any]

_MEASURES = {
    "perplexity": "perplexity",
    "wer": "word error rate",
    "kl_divergence": "KL divergence from the original, nats",
    "accuracy": "next-token accuracy",
    "top1_agreement": "top-1 agreement with the original",
    "bits_per_weight": "stored bits per quantized weight",
    "model_size_mb": "size, MB",
    "file_size_mb": "file, MB",
    "time_ms": "decoding step, ms",
}
_FORMAT_NOTES = {
    "packed": "The weights are stored as packed codes, and stay packed in memory.",
    "hf": "The weights are restored from their codes: this checkpoint has the quantized model's quality, "
    "and the original's size and speed.",
    "gguf": "It is one file for llama.cpp, with the tokenizer and any chat template inside.",
    "compressed-tensors": "The weights are stored as codes and scales. Speed depends on the runtime.",
}


class Provenance(NamedTuple):
    """The sweep's row that an export was made from."""

    trial: Trial
    row: Row
    base: Row | None
    """The unquantized model's row under the same protocol."""
    warning: str | None = None


class CardFacts(NamedTuple):
    """What a card says of its export. Only an export without a receipt is known by them."""

    format: str
    file_size_mb: float | None
    trial_id: str | None
    search: str | None


def read_card(folder: Path) -> CardFacts | None:
    """Returns None unless the folder has a card that quantsweep wrote."""
    try:
        text = (folder / "README.md").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    patterns = (
        rf"^Made with quantsweep, in its `({'|'.join(_FORMAT_NOTES)})` format",
        r"^\| file, MB \| (\d+(?:\.\d+)?(?:e[+-]\d+)?) \|",
        r"^- Trial: (\w+)",
        r"^- The search's spec has the hash (\w+)",
    )
    format, size, trial_id, search = (
        found[1] if (found := re.search(pattern, text, re.M)) else None for pattern in patterns
    )
    return CardFacts(format, float(size) if size else None, trial_id, search) if format else None


def card(model: Any, format: str, provenance: Provenance | None, folder: Path) -> str:
    source = provenance.trial.model if provenance else None
    lines = ["---", "tags: [quantsweep]"]
    if source and not Path(source.path).is_absolute():
        lines += [f"base_model: {json.dumps(source.path)}", "base_model_relation: quantized"]
    lines += ["---", "", f"# {_escaped(source.name if source else model.config.model_type)}, quantized", ""]
    lines += [
        f"Made with quantsweep, in its `{format}` format. {_FORMAT_NOTES[format]} "
        "The original model's licence applies.",
        "",
        *_usage(model, format, folder),
        "",
    ]
    if provenance is None:
        layers, size = len(quantized_modules(model)), held_bytes(model) / 1e6
        lines += [f"It has {layers} quantized layers and takes {size:.1f} MB packed. No sweep measured it."]
    else:
        lines += _measurements(provenance)
    return "\n".join(lines) + "\n"


def append_section(
    folder: Path,
    title: str,
    tables: Sequence[tuple[Sequence[str], Sequence[Sequence[str]]]],
    sentences: Sequence[str],
) -> None:
    """Adds tables, each as its headings and rows, and some sentences to the card in a folder. All of them stay text."""
    lines = ["", f"## {title}", ""]
    for headings, rows in tables:
        first, *others = (" | ".join(["", *map(_escaped, cells), ""]).strip() for cells in (headings, *rows))
        lines += [first, "|" + " --- |" * len(headings), *others, ""]
    lines += [*(f"- {_escaped(sentence)}" for sentence in sentences), ""]
    with (folder / "README.md").open("a", encoding="utf-8") as file:
        file.write("\n".join(lines))


def _usage(model: Any, format: str, folder: Path) -> list[str]:
    if format == "gguf":
        return _serving(model, folder)
    if format != "compressed-tensors":
        return ["```python", *_loading(model, format), "```"]
    runs_on, notes = judged(with_towers(model))[1]
    lines = [" ".join([f"It runs on {' and '.join(runs_on)}.", *map(_escaped, notes)])]
    for runtime in runs_on:
        if runtime.startswith("vllm"):
            command = " ".join(["vllm serve path/to/this/folder", *re.findall(r"--[^,)]+", runtime)])
            lines += ["", "```sh", command, "```"]
        else:
            code = _loading(model, format, ', dtype="bfloat16"' * ("bfloat16" in runtime))
            lines += [
                "",
                "transformers needs the `compressed-tensors` package.",
                "",
                "```python",
                *code,
                "```",
            ]
    return lines


def _serving(model: Any, folder: Path) -> list[str]:
    lines = ["```sh", f"llama-server -m {shlex.quote(next(folder.glob('*.gguf')).name)}", "```"]
    return lines + [
        line for sentence in description_of(model).differences for line in ("", _escaped(sentence))
    ]


def _loading(model: Any, format: str, options: str = "") -> list[str]:
    if format == "packed":
        return ["from quantsweep import load_quantized", "", 'model = load_quantized("path/to/this/folder")']
    auto = "AutoModelForSpeechSeq2Seq" if model.config.is_encoder_decoder else "AutoModelForCausalLM"
    if format == "compressed-tensors" and model.config.is_encoder_decoder:
        # The library unpacks on the whole model's first pass, and `generate` runs the encoder before that.
        return [
            f"from transformers import {auto}, CompressedTensorsConfig",
            "",
            "unpacked = CompressedTensorsConfig(dequantize=True)",
            f'model = {auto}.from_pretrained("path/to/this/folder", quantization_config=unpacked{options})',
        ]
    return [
        f"from transformers import {auto}",
        "",
        f'model = {auto}.from_pretrained("path/to/this/folder"{options})',
    ]


def _measurements(provenance: Provenance) -> list[str]:
    trial, row, base, warning = provenance
    lines = ["## Measurements", "", *([f"**{warning}**", ""] if warning else [])]
    if not row.get("logits_dtype") and "float16" in f"{row.get('dtype')} {row.get('compute_dtype')}":
        lines += ["**These scores come from logits that were rounded to 16 bits, and may be far off.**", ""]
    lines += ["| | quantized | original |", "| --- | --: | --: |"]
    for column, label in _MEASURES.items():
        if row.get(column) is not None:
            original = "" if base is None or base.get(column) is None else f"{base[column]:.5g}"
            lines.append(f"| {label} | {row[column]:.5g} | {original} |")
    scored = f"{row['eval_samples']} clips" if row.get("eval_samples") else f"{row.get('eval_tokens')} tokens"
    replies = "chat_template" in trial.inputs and trial.eval.score == "assistant"
    scored += ", blended with mixed" if trial.dataset.blend else " of the assistant's" * replies
    facts = {
        "Method": _settings(trial.method.changed()),
        "Layers": _settings(trial.layers.changed()),
        "Scored on": f"{trial.dataset.name}, {scored}",
        "Protocol": _settings(trial.eval.changed()),
        "Calibration": trial.calibration_label,
        "Run on": f"{row.get('device_name')}, in {row.get('compute_dtype')}, kernel {row.get('kernel')}",
        "Notes": row.get("notes"),
        "Original weights": trial.model.fingerprint,
        "Trial": trial.trial_id,
    }
    return [*lines, "", *(f"- {name}: {_escaped(value)}" for name, value in facts.items() if value)]


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def _escaped(value: str) -> str:
    """Escapes a value so that Markdown shows it as it is, on one line. An underscore inside a word is safe."""
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(value.split()))
