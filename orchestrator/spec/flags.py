"""A spec that is given as flags on the command line."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.spec.document import Document, bare
from orchestrator.spec.selector import split_fields
from orchestrator.spec.sweep import SweepSpec
from quant.config.catalog import ALL_BITS, BUILT_IN, method_info
from quant.errors import InputError

_NAME = "command-line"
"""It differs from the starter's name, so that such a run is never taken for a night of `sweep.yaml`."""
_SOURCE = "the command line"
_OPTIONS = "options."


def spec_from_flags(
    models: Sequence[str],
    datasets: Sequence[str],
    methods: Sequence[str],
    bits: Sequence[str] = (),
    gguf_template: str | None = None,
    **protocol: int | None,
) -> SweepSpec:
    """Checks the flags as the spec that they stand for. The keywords are those of its `eval` section."""
    if gguf_template is not None and len(models) > 1:
        raise InputError("--gguf-template is a file of one model, so it goes with one --model")
    template = {} if gguf_template is None else {"gguf_template": gguf_template}
    entries = [method_entry(text) for text in methods]
    if bits:
        open_ended = [entry for entry in entries if _widths(entry)]
        if not open_ended:
            raise InputError(
                "--bits is for methods that take bits and are given none, and there is no such --method"
            )
        # A method with one width keeps it beside the others. On its own, it is checked against the flag.
        for entry in [entry for entry in open_ended if _widths(entry) > 1] or open_ended:
            entry["bits"] = [bare(width.strip()) for text in bits for width in text.split(",")]
    data = {
        "name": _NAME,
        "models": [{"path": model, **template} if template else model for model in models],
        "datasets": list(datasets),
        "methods": entries,
        "eval": {key: value for key, value in protocol.items() if value is not None},
    }
    return SweepSpec.from_document(Document(data), _SOURCE, Path.cwd())


def method_entry(text: str) -> dict[str, Any]:
    """Returns the entry of `methods` that one `--method` stands for.

    >>> method_entry("woq,gptq,bits=4,8,group_size=none,64")
    {'method': ['woq', 'gptq'], 'bits': ['4', '8'], 'group_size': [None, '64']}
    """
    fields = split_fields(text, first="method")
    if "method" not in fields or any(" " in key or ":" in key for key in fields):
        raise InputError(
            f"--method {text[:80]!r}: write its name and its settings with commas between, as in woq,bits=4,8"
        )
    entry: dict[str, Any] = {}
    for key, values in fields.items():
        if key.lower().startswith(_OPTIONS):
            entry.setdefault("options", {})[key[len(_OPTIONS) :]] = list(map(bare, values))
        elif key.lower() == "options":
            raise InputError(f"--method {text[:80]!r}: write a plug-in's setting as options.NAME=VALUE")
        else:
            entry.setdefault(key.lower().replace("-", "_"), []).extend(map(bare, values))
    return entry


def _widths(entry: dict[str, Any]) -> int:
    """Counts the widths that an entry leaves open."""
    if entry.keys() & {"bits", "target_bits", "target_mb"}:
        return 0
    with contextlib.suppress(InputError):  # the spec's own check names an unknown method
        names = (name.lower() if name.lower() in BUILT_IN else name for name in map(str, entry["method"]))
        return max(len(method_info(name).bits) for name in names)
    return len(ALL_BITS)
