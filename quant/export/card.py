"""Writes an export's model card, which says what the model is, how to load it and what was measured."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from quant.config.trial import Trial
from quant.export.receipt import Receipt
from quant.models import card as source_card
from quant.models.memory import held_bytes
from quant.models.modules import quantized_modules
from quant.models.whole import source_folder
from quant.targets.base import read_runs_on
from quant.targets.container import escaped
from quant.targets.registry import CONTAINERS, DEFAULT_CONTAINER, RUNTIMES

Row = Mapping[str, Any]

_KEPT = (*source_card.LICENCE, "language", "pipeline_tag")
_USAGE, _MEASUREMENTS = "## Use", "## Measurements"
_MEASURES = {
    "perplexity": "perplexity",
    "wer": "word error rate",
    "kl_divergence": "KL divergence from the original, nats",
    "accuracy": "next-token accuracy",
    "top1_agreement": "top-1 agreement with the original",
    "bits_per_weight": "stored bits per quantized weight",
    "file_size_mb": "file, MB",
    "model_size_mb": "in memory while it was scored, MB",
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
    name, facts = source.name if source else model.config.model_type, dict[str, Any]()
    published = name
    if original := source_folder(model):
        published, facts = source_card.published_name(original), source_card.read_card(original) or {}
    if source and not Path(source.path).is_absolute():
        published = source.path
    listed: list[Any] = next((facts[key] for key in source_card.BASES if key in facts), [])
    bases = list(filter(None, (base.get("name") if isinstance(base, dict) else base for base in listed)))
    based = f", which is based on {' and '.join(map(_linked, bases))}" * bool(bases)
    origin = f"This is a quantization of {_linked(published)}{based}."
    if provenance and (size := provenance.row.get("original_size_mb")):
        whose = "The base's" if source and source.base else "The original's"
        origin += f" {whose} weights took {size:,.1f} MB as they were downloaded."
    lines = ["---", _front_matter(published, bases, facts), "---", ""]
    lines += [f"# {escaped(name)}, quantized", "", origin, ""]
    lines += [
        f"Made with quantsweep, in its `{format}` format. {container.note} "
        "The original model's licence applies.",
        *("", _USAGE, ""),
        "\n\n".join(container.usage(model, folder)),
        "",
    ]
    if provenance is None:
        layers, size = len(quantized_modules(model)), held_bytes(model) / 1e6
        lines += [f"It has {layers} quantized layers and takes {size:.1f} MB packed. No sweep measured it."]
    else:
        lines += _measurements(provenance, format)
    return "\n".join(lines) + "\n"


def _front_matter(published: str, bases: Sequence[str], facts: Mapping[str, Any]) -> str:
    """The Hub takes only its own ids as base models. A local fine-tune has none, and so is listed under its base."""
    facts = {"language": facts.get("languages"), **facts}
    front = {"tags": ["quantsweep"]} | {key: facts[key] for key in _KEPT if facts.get(key)}
    if source_card.is_hub_id(published):
        front |= {"base_model": [published], "base_model_relation": "quantized"}
    elif known := list(filter(source_card.is_hub_id, bases)):
        relation = facts.get("base_model_relation") or ("merge" if len(bases) > 1 else "finetune")
        front |= {"base_model": known, "base_model_relation": relation}
    front |= {key: front[key][0] for key in ("license", "base_model") if len(front.get(key, ())) == 1}
    return yaml.safe_dump(front, sort_keys=False, allow_unicode=True).rstrip()


def _linked(name: str) -> str:
    return (
        f"[{escaped(name)}](https://huggingface.co/{name})" if source_card.is_hub_id(name) else escaped(name)
    )


def family_card(example: str, members: Sequence[Receipt]) -> str:
    """The start of a family's card, from that of one of its members."""
    start, _, rest = example.partition(f"\n{_USAGE}\n\n")
    usage = "Each size is a subfolder, whose own README.md says how to load it and what was measured."
    if CONTAINERS[members[0].format].single_file:
        commands = rest.partition(f"\n\n{_MEASUREMENTS}\n")[0]
        usage = f"Each size is one file, and you need only one of them. For example:\n\n{commands}"
    warnings = [f"**{escaped(f'{each.name}: {each.warning}')}**" for each in members if each.warning]
    return "\n\n".join([f"{start}\n{_USAGE}", usage, *warnings]) + "\n"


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


def sized_format(row: Row) -> str:
    """A row gives the size of one format: that of its runtimes, or else the packed one."""
    containers = (RUNTIMES[name].container for name in read_runs_on(row.get("runs_on")) if name in RUNTIMES)
    return next(containers, DEFAULT_CONTAINER)


def _measurements(provenance: Provenance, format: str) -> list[str]:
    trial, row, base, warning = provenance
    lines = [_MEASUREMENTS, "", *([f"**{warning}**", ""] if warning else [])]
    if not row.get("logits_dtype") and "float16" in f"{row.get('dtype')} {row.get('compute_dtype')}":
        lines += ["**These scores come from logits that were rounded to 16 bits, and may be far off.**", ""]
    lines += ["| | quantized | original |", "| --- | --: | --: |"]
    # The original may have been scored in a wider type than it was downloaded in.
    originals = {**(base or {}), "file_size_mb": row.get("original_size_mb"), "bits_per_weight": None}
    for column, label in _MEASURES.items():
        if row.get(column) is not None:
            if column == "file_size_mb" and row.get("runs_on") is not None and sized_format(row) != format:
                label = f"as a `{sized_format(row)}` export, MB"
            original = "" if originals.get(column) is None else f"{originals[column]:.5g}"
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
