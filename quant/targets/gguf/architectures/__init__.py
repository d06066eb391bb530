"""The architectures that can be exported without a template. Each is one subclass of `Architecture`."""

import contextlib

from quant.targets.gguf.architectures import gemma, gpt, llama, phi, qwen  # noqa: F401
from quant.targets.gguf.architectures.base import (
    ARCHITECTURES,
    TEMPLATE_ADVICE,
    Architecture,
    Config,
    not_covered,
    refusal,
)

__all__ = [
    "ARCHITECTURES",
    "TEMPLATE_ADVICE",
    "Architecture",
    "Config",
    "find_architecture",
    "not_covered",
    "refusal",
]


def find_architecture(config: Config, complete: bool = True) -> Architecture:
    """The language model's architecture, provided that llama.cpp computes this variant of it.

    A configuration that is not `complete` may leave defaults out, and is checked as far as it goes.
    """
    outer, text = config.get("model_type"), config.get("text_config") or config
    inner = text.get("model_type")
    found = ARCHITECTURES.get(str(outer if outer in ARCHITECTURES else inner))
    if found is None or not {outer, inner} <= {None, *found.model_types, *found.wrappers}:
        titles = ", ".join(sorted({each.title for each in ARCHITECTURES.values()}, key=str.lower))
        kind = repr(outer) if inner in (outer, None) else f"{outer!r} around {inner!r}"
        raise not_covered(f"its architecture is {kind}, and the export covers {titles}")
    architecture = found(text)
    with contextlib.suppress(*() if complete else (KeyError,)):
        if text is not config:
            for key in found.lost_in_wrappers:
                architecture.require(key, not text.get(key))
        architecture.check()
    return architecture
