"""Runs whole trials of a tiny random model on a device, and holds a GPU's scores against the CPU's."""

import contextlib
import os
import random
import string
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from quant.config import CalibrationConfig, DatasetConfig, EvalConfig, MethodConfig, ModelConfig
from quant.config.checkup import Result
from quant.config.measurement import Measurement
from quant.config.trial import make_trial
from quant.data import TextData
from quant.errors import DeviceError
from quant.models.sources import resolve_model
from quant.runtime.session import Session
from quant.targets.registry import CONTAINERS

CACHE_BYTES = 1 << 28
_WIDTH, _WINDOW, _WINDOWS = 256, 64, 8
_PERPLEXITY_SHARE, _KL_FACTOR = 0.03, 1.5  # a GPU computes in 16 bits, and so rounds to other codes


def checks_of(session: Session) -> dict[str, Callable[[], Result]]:
    """Beside the plainest trials, there is a tuned one for each container that a runtime serves."""
    trials: list[dict[str, Any]] = [{"method": "woq", "bits": 4}, {"method": "ao_woq", "bits": 4}]
    for container in CONTAINERS.values():
        if container.runtimes:
            method, settings = container.example
            first = {key: values[0] for key, values in yaml.safe_load(settings).items()}
            trials.append({"method": method, **first, "tune": 2})
    found: dict[str, Callable[[], Result]] = {
        f"trial of {each['method']}": partial(_trial, session, each) for each in trials
    }
    if session.device.type == "cuda":
        found["CUDA graphs"] = partial(_trial, session, trials[0], graphs=True)
    return found


def _trial(session: Session, method: dict[str, Any], graphs: bool = False) -> Result:
    with _model() as folder:
        row = _measure(session, folder, method, graphs)
        if row.status == "skipped":
            return Result(f"it cannot run here: {row.error}", "warning")
        found, steps = f"KL {row.kl_divergence:.3g}", f", {row.time_ms:.2f} ms a step" if row.time_ms else ""
        if session.device.type == "cuda":
            host = _measure(Session("cpu", CACHE_BYTES), folder, method, False)
            assert row.kl_divergence and host.kl_divergence and row.perplexity and host.perplexity
            found += f" (on the CPU {host.kl_divergence:.3g})"
            near = 1 / _KL_FACTOR < row.kl_divergence / host.kl_divergence < _KL_FACTOR
            if not near or abs(row.perplexity / host.perplexity - 1) > _PERPLEXITY_SHARE:
                raise DeviceError(
                    f"the GPU's scores are not the CPU's: {found}, perplexity {row.perplexity:.5g} "
                    f"(on the CPU {host.perplexity:.5g})"
                )
    if graphs and not row.cuda_graphs:
        return Result(str(row.notes), "warning")
    return Result(f"{found}, kernel {row.kernel}{steps}")


def _measure(session: Session, folder: Path, method: dict[str, Any], graphs: bool) -> Measurement:
    draw = random.Random(0)  # each character is one token
    data, other = (
        TextData("".join(draw.choices(string.ascii_letters, k=_WINDOWS * _WINDOW))) for _ in range(2)
    )
    device: Any = session.device.type
    old = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    trial = make_trial(
        resolve_model(ModelConfig(name="tiny", path=str(folder), dtype="float16" if old else None)),
        DatasetConfig(name="random", path="random"),
        data.fingerprint,
        MethodConfig(**method),
        device=device,
        eval=EvalConfig(window=_WINDOW, cuda_graphs=graphs),
        calibration=CalibrationConfig(windows=_WINDOWS),
        calibration_fingerprint=other.fingerprint,
    )
    row = session.run(trial, data, other)
    if row.status not in ("ok", "skipped"):
        raise DeviceError(f"on {device} the trial is {row.status}: {row.error}")
    return row


@contextlib.contextmanager
def _model() -> Iterator[Path]:
    """A Llama of one block with a tokenizer of bytes. Its trials leave nothing in the node's cache."""
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "00"]
    tokenizer = Tokenizer(models.BPE({entry: n for n, entry in enumerate(entries)}, [("0", "0")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    config = transformers.LlamaConfig(
        vocab_size=288,
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=_WINDOW,
        initializer_range=0.05,
    )
    with tempfile.TemporaryDirectory(prefix="quantsweep-") as scratch:
        folder = Path(scratch, "tiny")
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(
            folder
        )
        with mock.patch.dict(os.environ, QUANTSWEEP_CACHE=scratch):
            yield folder
