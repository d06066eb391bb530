"""The commented spec that `quantsweep init` writes."""

import glob
import os
import sys
from pathlib import Path
from string import Template

import yaml

from orchestrator.spec.document import Document
from orchestrator.spec.sweep import SweepSpec
from quant.data import DATASET_PRESETS
from quant.errors import InputError
from quant.models.sources import MODEL_PRESETS

_STARTER = Template("""\
# `quantsweep plan` counts this spec's trials, `quantsweep run` measures them, and `quantsweep best` picks one.
# `quantsweep schema` prints a JSON Schema, with which an editor can complete and check every key.

# A model is a Hub id, a folder or a LoRA adapter. Relative paths start at this file's folder.
models: [$model]

# A dataset is a file of text or chats, a Hub id, or a preset: pydoc, wikitext or librispeech.
# Text like that which the model will see gives the most useful ranking.
datasets: [$data]

# This much text is enough for a first look. Without max_tokens, all of it is scored.
eval: {window: 512, max_tokens: 4096}

# Each setting is a value or a list, and the lists multiply. The unquantized model is always measured too.
methods:
  - {method: woq, bits: [4, 8], group_size: 64}      # plain rounding
  - {method: comb, function: asinh, bits: 4}         # non-linear levels
  # - {method: gptq, bits: 4, group_size: 64}        # calibrated W4A16, for vLLM
  # - {method: fp8, activations: [none, fp8]}        # FP8, for vLLM
  # - {method: gguf, type: [Q4_K_M, Q8_0]}           # files for llama.cpp

# These keep layers unquantized, limit each trial's time, and set a limit for `quantsweep nightly`.
# layers: {skip: ["model.layers.0.*"]}
# resources: {timeout: 30m}
# gates: [{bits: 8, max_kl: 0.02}]
""")


def write_starter(file: Path, model: str, data: str) -> None:
    """Writes a spec for this model and data, whose relative paths start at the current folder. It replaces no file."""
    if file.suffix.lower() == ".json":
        raise InputError(f"the starter has comments, which JSON lacks; name it {file.with_suffix('.yaml')}")
    given = {"models": [model], "datasets": [data], "methods": []}
    SweepSpec.from_document(Document(given), "the command line", Path.cwd())
    if file.parent.resolve() != Path.cwd().resolve():
        model = model if model.lower() in MODEL_PRESETS else _from_anywhere(model)
        data = data if data.lower() in DATASET_PRESETS else _from_anywhere(data)
    text = _STARTER.substitute(model=_quoted(model), data=_quoted(data))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        if os.path.lexists(file):
            raise InputError(f"{file} exists, and is left as it is; give `init` another name") from None
        raise InputError(f"cannot write {file}: {error.strerror}") from None


def _from_anywhere(source: str) -> str:
    """Makes a local path or glob absolute, and leaves a Hub id as it is."""
    return os.path.abspath(source) if glob.glob(source, recursive=True) or os.path.exists(source) else source


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()
