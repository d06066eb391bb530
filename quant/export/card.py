"""Writes an export's model card, which says what the model is, how to load it and what was measured."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quant.config.trial import Trial
from quant.models.memory import held_bytes
from quant.models.modules import quantized_modules
from quant.targets.container import escaped
from quant.targets.registry import CONTAINERS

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
        rf"^Made with quantsweep, in its `({'|'.join(CONTAINERS)})` format",
        r"^\| file, MB \| (\d+(?:\.\d+)?(?:e[+-]\d+)?) \|",
        r"^- Trial: (\w+)",
        r"^- The search's spec has the hash (\w+)",
    )
    format, size, trial_id, search = (
        found[1] if (found := re.search(pattern, text, re.M)) else None for pattern in patterns
    )
    return CardFacts(format, float(size) if size else None, trial_id, search) if format else None


def card(model: Any, format: str, provenance: Provenance | None, folder: Path) -> str:
    source, container = provenance.trial.model if provenance else None, CONTAINERS[format].load()
    lines = ["---", "tags: [quantsweep]"]
    if source and not Path(source.path).is_absolute():
        lines += [f"base_model: {json.dumps(source.path)}", "base_model_relation: quantized"]
    lines += ["---", "", f"# {escaped(source.name if source else model.config.model_type)}, quantized", ""]
    lines += [
        f"Made with quantsweep, in its `{format}` format. {container.note} "
        "The original model's licence applies.",
        "",
        "\n\n".join(container.usage(model, folder)),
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
        first, *others = (" | ".join(["", *map(escaped, cells), ""]).strip() for cells in (headings, *rows))
        lines += [first, "|" + " --- |" * len(headings), *others, ""]
    lines += [*(f"- {escaped(sentence)}" for sentence in sentences), ""]
    with (folder / "README.md").open("a", encoding="utf-8") as file:
        file.write("\n".join(lines))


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
    return [*lines, "", *(f"- {name}: {escaped(value)}" for name, value in facts.items() if value)]


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())
