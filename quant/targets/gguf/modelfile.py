"""The Modelfile by which Ollama imports a GGUF file."""

from collections.abc import Mapping

import gguf

# Ollama's names for the keys of `general.sampling`.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def modelfile(file: str, metadata: Mapping[str, gguf.GGUFValue]) -> str:
    lines = [f"FROM ./{file}"]
    for key, name in _PARAMETERS.items():
        if entry := metadata.get(f"general.sampling.{key}"):
            lines.append(f"PARAMETER {name} {entry.value:.7g}")
    return "\n".join(lines) + "\n"
