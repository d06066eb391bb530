"""What each step of the solver gains in KL, and what it costs in CPU time.

The model writes its own calibration text. The KL is taken on texts that choices may be made on: the validation split of
WikiText-2, `pydoc`, and further text that the model writes. The time leaves out the statistics that all trials share.
"""

import os
import tempfile
import time
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import llama_cpp, real
from quant.algorithms.calibration.shared import Calibration
from quant.config import DatasetConfig, LayerSelection, MethodConfig
from quant.data import load_data
from quant.data.corpus import evenly_spaced
from quant.data.mixed import Amount
from quant.methods.contract import method_class
from quant.runtime.pipeline import finish_layers, quantize_layers
from quant.runtime.session import Session

WINDOW, SCORED_WINDOWS = 128, 6
WEIGHTS = {"method": "awq", "rounding": "gptq", "group_size": 64, "symmetric": False, "target_bits": 3.0}
INT8 = {"method": "gptq", "bits": 8, "activations": "int8", "smoothquant": 0.5}
SEQUENTIAL = WEIGHTS | {"sequential": True}
ALL = SEQUENTIAL | {"guided": True, "reallocate": True}
# Each is compared with the first of its group. A tuned trial starts from the last untuned weights.
GROUPS: dict[str, dict[str, dict[str, Any]]] = {
    "weights": {
        "none": WEIGHTS,
        "tune: 16": WEIGHTS | {"tune": 16},
        "sequential": SEQUENTIAL,
        "sequential, guided": SEQUENTIAL | {"guided": True},
        "sequential, guided, reallocate": ALL,
        "all, with tune: 16": ALL | {"tune": 16},
    },
    "batch": {
        "none": WEIGHTS,
        "tune: 128": WEIGHTS | {"tune": 128},
        "tune: 32, tune_batch: 4": WEIGHTS | {"tune": 32, "tune_batch": 4},
        "tune: 64, tune_batch: 4": WEIGHTS | {"tune": 64, "tune_batch": 4},
    },
    "int8": {"none": INT8, "rotate": INT8 | {"rotate": True}},
}


@torch.no_grad()
def main() -> None:
    parser = real.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="of calibration text")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    session, (trial, _, _) = Session("cpu"), real.Case(options, 512).trial(method="base")
    amounts = [
        Amount("calibration", options.tokens, WINDOW),
        Amount("validation", SCORED_WINDOWS * WINDOW, WINDOW),
    ]
    written, own = map(torch.from_numpy, session.write(trial, amounts))
    loaded, texts = session.load(trial), {"its own": own}
    pydoc = load_data(DatasetConfig(name="pydoc", path="pydoc")).text  # type: ignore[union-attr]
    for name, text in {"WikiText-2": llama_cpp.texts(options)[1], "pydoc": pydoc}.items():
        ids = torch.tensor(loaded.preprocessor(text[:400_000], verbose=False)["input_ids"])
        windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
        texts[name] = windows[evenly_spaced(len(windows), SCORED_WINDOWS + 2)[1:-1]]
    original, plain = loaded.original, loaded.original.copy()
    calibration = Calibration([{"input_ids": part} for part in written.split(8)], "steps", unscored=1)
    for group in options.groups:
        table, first, untuned, untuned_s = [], None, None, 0.0
        for name, settings in GROUPS[group].items():
            config = MethodConfig(**settings)
            method = method_class(config)(config, loaded.device, loaded.dtype)
            layers = method.select(original.model, LayerSelection())
            if first is None:
                started = time.process_time()
                list(calibration.hessians(original, layers))
                if config.target_bits:
                    calibration.sensitivities(original, layers, method.seed)
                print(f"The shared statistics took {time.process_time() - started:.0f} s.")
            started = time.process_time() - (untuned_s if config.tune else 0)
            if config.tune and untuned:
                quantized = finish_layers(original, untuned, method, calibration)
            else:
                quantized = quantize_layers(original, layers, method, calibration)
                untuned, untuned_s = quantized.untuned, time.process_time() - started
            seconds, model = time.process_time() - started, quantized.model(original)
            found = [llama_cpp.score(plain, model, windows.view(-1, WINDOW)).kl for windows in texts.values()]
            first = first or found
            ratios = [kl / before for kl, before in zip(found, first, strict=True)]
            table.append([name, sum(found) / len(found), *ratios, sum(ratios) / len(ratios), seconds])
            print(table[-1], flush=True)
        print(tabulate(table, [group, "KL", *texts, "mean ratio", "CPU s"], floatfmt=".3g"), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTSWEEP_CACHE"] = scratch
        main()
