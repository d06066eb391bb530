"""Our MLX export against that of `mlx_lm.convert -q`, at the same size, on four texts that calibration did not see.

`target_mb` is the size of the converter's file, and the other settings are those of `auto`'s candidate. Calibration
reads the validation split of --data. Both files are decoded by MLX, read into torch and scored in float32. mlx-lm
itself then runs our file on a few tokens. The exit status is 1 if a target is missed, or if the row is not the file's.
"""

import dataclasses
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from tabulate import tabulate

from benchmarks import llama_cpp, real, unseen
from quant.config.hardware import cache_dir
from quant.export.receipt import read_receipt
from quant.export.runtimes import run_export
from quant.export.trial import export_trial
from quant.runtime.session import Session

TARGET = 0.5
_SCORED_TOKENS = 1024
_MOST_ROW_ERROR = 0.02
_MOST_RUNTIME_SHARE = 0.25  # of the file's KL from the original, that mlx-lm's own arithmetic may cause


def read_back(folder: Path, model_name: str) -> Any:
    """The float32 model with every weight taken from the folder. It shares no code with the export."""
    model, tensors = llama_cpp.load_float32(model_name), mx.load(str(folder / "model.safetensors"))
    quantization = json.loads((folder / "config.json").read_text())["quantization"]
    for name, parameter in model.named_parameters():
        value, path = tensors.pop(name), name.removesuffix(".weight")
        if f"{path}.scales" in tensors:
            own = quantization.get(path, quantization)
            scales, biases = (
                tensors.pop(f"{path}.{part}").astype(mx.float32) for part in ("scales", "biases")
            )
            value = mx.dequantize(value, scales, biases, own["group_size"], own["bits"])
        parameter.data = torch.from_numpy(np.array(value.astype(mx.float32))).view(parameter.shape)
    assert not tensors, f"the model has no place for {list(tensors)}"
    return model


@torch.no_grad()
def predictions(model: Any, window: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([window])).logits[0, :-1].log_softmax(-1)


def divergence(expected: torch.Tensor, found: torch.Tensor) -> float:
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def kls(original: Any, models: list[Any], windows: list[list[int]]) -> list[float]:
    """Each model's mean KL from the original."""
    found = []
    for window in windows:
        expected = predictions(original, window)
        found.append([divergence(expected, predictions(model, window)) for model in models])
    return np.mean(found, axis=0).tolist()


def main() -> None:
    parser = real.parser(__doc__)
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, from each text")
    parser.add_argument("--tokens", type=int, default=64, help="that mlx-lm runs our file on")
    parser.add_argument("--cache", type=Path, default=cache_dir() / "texts", help="for the texts")
    options = parser.parse_args()
    source, (test, _) = llama_cpp.model_folder(options.model), llama_cpp.texts(options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = unseen.unseen_windows(tokenizer, test, options.windows, options.cache)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTSWEEP_CACHE"] = scratch
        theirs, ours = Path(scratch, "theirs"), Path(scratch, "ours")
        mlx_lm.convert(str(source), str(theirs), quantize=True)
        size = (theirs / "model.safetensors").stat().st_size
        case = real.Case(options, _SCORED_TOKENS)
        trial, data, text = case.trial(method="mlx", target_mb=size / 1e6, fold_scales=True)
        row = Session(case.device).run(trial, data, text)
        assert row.status == "ok" and row.kl_divergence, row.error
        export_trial(trial, dataclasses.asdict(row), None, lambda: text, ours, "mlx", case.device)
        written = (ours / "model.safetensors").stat().st_size
        print(f"Their file has {size:,} bytes, ours {written:,}. Quantizing took {row.quantize_s:.0f} s.")
        print("Types:", Counter(row.layer_types).most_common())
        receipt = read_receipt(ours)
        assert receipt and written / 1e6 == row.file_size_mb and written <= size
        print((run := run_export(ours, receipt)).sentence, flush=True)

        original = llama_cpp.load_float32(options.model)
        models = [read_back(folder, options.model) for folder in (theirs, ours)]
        scored = llama_cpp.scored_windows(options.model, test)[: _SCORED_TOKENS // unseen.WINDOW].tolist()
        (kl,) = kls(original, models[1:], scored)
        print(
            f"The row's KL is {row.kl_divergence:.5f}, and the file's {kl:.5f} on the same windows.",
            flush=True,
        )
        table = [[name, *kls(original, models, windows)] for name, windows in texts.items()]
        table = [[name, usual, own, own / usual] for name, usual, own in table]
        print(tabulate(table, ["text", "their KL", "our KL", "ratio"], floatfmt=".4f"))
        print(
            f"The worst ratio is {(worst := max(line[-1] for line in table)):.2f}; the target is {TARGET}.",
            flush=True,
        )

        window = scored[0][: options.tokens]
        logits = mlx_lm.load(str(ours))[0](mx.array([window]))[0, :-1].astype(mx.float32)
        served, expected = torch.from_numpy(np.array(logits)).log_softmax(-1), predictions(models[1], window)
        drift, harm = divergence(expected, served), divergence(predictions(original, window), expected)
        print(f"On {len(window)} tokens, the file has a KL of {harm:.5f}, and mlx-lm {drift:.5f} from that.")
    agrees = abs(row.kl_divergence / kl - 1) <= _MOST_ROW_ERROR and drift <= _MOST_RUNTIME_SHARE * harm
    sys.exit(0 if worst <= TARGET and agrees and not run.failed else 1)


if __name__ == "__main__":
    main()
