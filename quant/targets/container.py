"""What a container does: it plans an export's size, writes it, reads it back and runs it."""

import contextlib
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from safetensors import safe_open

from quant.config import MethodConfig
from quant.config.trial import Trial
from quant.errors import FaultyExportError, UnsupportedError
from quant.models import files
from quant.models.checkpoint import config_parameters, read_config
from quant.models.layers import Layer
from quant.models.loading import auto_class
from quant.stored import StoredWeight
from quant.targets.base import Conditions, Verdict
from quant.targets.foreign import ForeignCheckpoint
from quant.targets.predictions import Predictions, log_probabilities

HERE = "path/to/this/folder"
MODELFILE = "Modelfile"


class Shipment(NamedTuple):
    """A quantized model that is to be sized. Its weights may be blank."""

    model: Any
    weights: Mapping[Layer, StoredWeight]
    config: MethodConfig
    export_dtype: torch.dtype
    compute_dtype: torch.dtype
    held_dtype: torch.dtype


class Plan(NamedTuple):
    """What a row says of an export. It has no bytes if nothing would load it."""

    file_bytes: int
    verdict: Verdict = Verdict()


class Container(ABC):
    """The defaults are those of a folder of safetensors that transformers loads."""

    note: str
    """What a card says of it."""
    needed: tuple[str, ...] = (files.CONFIG,)
    """The JSON files without which it does not load."""
    slack = 1e-3
    """How far its size may be from the row's, which counts one file. Shards have a header each."""
    in_export_dtype = False
    """Whether it is written in a server's type, and not in the one that the model was scored in."""
    runner = "transformers"
    """What `run` runs it under."""
    tolerance = 0.15
    """How far the runner's own arithmetic may move a log-probability, at the least."""

    def plan(self, shipment: Shipment) -> Plan | None:
        """None if rows do not describe such a model by this container."""
        return None

    def check(self, config: MethodConfig, row: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuses, before any work is done, what a row shows that `write` would refuse."""

    @abstractmethod
    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        """Writes the weights and the settings."""

    def distinct_name(self, model: Any, trial: Trial, bits: float) -> str:
        """Tells an export from the model's other sizes. `bits` is its row's `bits_per_weight`."""
        return f"{file_stem(trial.model.name)}-{bits:.2f}bpw"

    def modelfile(self, model: Any, folder: Path) -> str | None:
        """The text of the file by which Ollama imports the weights that were written, if it does."""
        return None

    def hub_commands(self, repository: str, weights: Sequence[str]) -> list[list[str]]:
        """The commands that fetch and serve each of these files from the Hub, if its runtimes pick one by a tag."""
        return []

    @abstractmethod
    def usage(self, model: Any, folder: Path) -> list[str]:
        """The paragraphs of a card that say how to load it."""

    def weight_files(self, folder: Path) -> list[Path]:
        return files.weight_files(folder)

    def damage(self, path: Path) -> str | None:
        """Opens a file of weights with the reader of its format's makers. Returns any fault that this lets pass."""
        with safe_open(path, "numpy"):
            return None

    def open(self, paths: list[Path], model: Any) -> Callable[[torch.dtype], ForeignCheckpoint] | None:
        """Checks a checkpoint that was made elsewhere, and returns what decodes it. None if it is another kind."""
        return None

    def context_length(self, model: Any) -> int | None:
        """The most tokens that the runner reads, if that is not the model's own limit."""
        return None

    def run_dtype(self, dtype: str, loads: Mapping[str, Conditions]) -> str | None:
        """The type that it is run in, from that in which it was scored and the runtimes that its row names."""
        return dtype

    def run(self, path: Path, expected: Predictions, trust: bool) -> tuple[list[int], np.ndarray]:
        """The runner's tokens and log-probabilities. Raises `UnsupportedError` if it cannot be run here."""
        if expected.dtype is None:
            raise UnsupportedError("it does not load this export")
        dtype = getattr(torch, expected.dtype)
        needed = (config_parameters(read_config(path)) or 0) * self.loaded_bytes(dtype)
        if needed > psutil.virtual_memory().available:
            raise UnsupportedError(f"it needs {needed / 1e9:,.1f} GB of memory, and less is free")
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors' bars and false warnings
                tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
                model = self.load(path, dtype, trust)
                tokens = tokenizer(expected.text, verbose=False)["input_ids"]
                with torch.no_grad():  # compressed-tensors unpacks the layers in their first pass
                    model(input_ids=torch.tensor(expected.windows)[:1, :2], use_cache=False)
                return tokens, log_probabilities(model, expected.windows)
        except Exception as error:
            if "trust_remote_code" in str(error):
                cause = "it has code of its own, which only --trust-remote-code runs"
                raise UnsupportedError(cause) from None
            cause = str(error).strip().partition("\n")[0][:300]
            if isinstance(error, ImportError | MemoryError) or "can't allocate memory" in cause:
                raise UnsupportedError(f"this machine cannot load it: {cause}") from None
            raise FaultyExportError(f"{type(error).__name__}: {cause}") from error

    def loaded_bytes(self, dtype: torch.dtype) -> int:
        """The memory that `load` takes for each weight."""
        return dtype.itemsize

    def load(self, folder: Path, dtype: torch.dtype, trust: bool) -> Any:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        auto = auto_class("text", config, whole=True)
        return auto.from_pretrained(folder, dtype=dtype, trust_remote_code=trust)


def file_stem(name: str) -> str:
    """A model's name as the start of a file's."""
    return re.sub(r"[^\w.-]+", "-", name[:50]).strip("-.") or "model"


def code_block(language: str, *lines: str) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def escaped(value: str) -> str:
    """Escapes a value so that Markdown shows it as it is, on one line. An underscore inside a word is safe."""
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(value.split()))
