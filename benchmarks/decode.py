"""How fast 4-bit weights decode, beside the unquantized ones and torchao's int4, in one run.

    python -m benchmarks.decode          # every part that this machine can run
    python -m benchmarks.decode layer    # CPU, 4096 × 4096 at batch 1
    python -m benchmarks.decode widths   # the same layer at 2 to 8 bits, which has no target
    python -m benchmarks.decode model    # CPU, SmolLM2-135M: the sweep's own probe
    python -m benchmarks.decode quality  # CPU, SmolLM2-135M: perplexity and memory against the plain path
    python -m benchmarks.decode gpu      # CUDA, Llama-3-8B's shapes with random weights, under CUDA graphs

The contenders take turns for several rounds, so that a noisy moment does not favour one. The exit status
is 1 if a target is missed.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import nn

from quant import quantize
from quant.config import DatasetConfig
from quant.data import load_data
from quant.hardware import cpu_name
from quant.kernels import FUSED_TOKENS
from quant.loading import silence_libraries
from quant.measurement import Measurement
from quant.metrics.latency import probe, timed
from quant.metrics.memory import held_bytes
from quant.swap import stored_weights

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# The fit does not change how fast a layer runs, so comb takes the cheapest recipe.
OURS: dict[str, dict[str, Any]] = {
    "woq": {"method": "woq"},
    "woq, group 64": {"method": "woq", "group_size": 64, "symmetric": False},
    "comb asinh": {"method": "comb", "function": "asinh", "params": "ones_naive"},
}
RIVAL = {"torchao int4": {"method": "ao_woq"}}
LAYER_COPIES = 8  # together larger than the processor's cache, as a model's layers are


def contenders(model: nn.Module, kernel: Any = "auto") -> dict[str, Any]:
    made = {
        name: quantize(model, bits=4, kernel=kernel, **settings) for name, settings in (OURS | RIVAL).items()
    }
    return {"unquantized": model, **made}


def race(models: dict[str, Any], measure: Callable[[Any], float], rounds: int, target: float) -> bool:
    """Prints each model's median time, and the median of its rounds' ratios to the unquantized one."""
    times = [{name: measure(model) for name, model in models.items()} for _ in range(rounds)]
    table, met = [], True
    for name, model in models.items():
        ratio = statistics.median(turn[name] / turn["unquantized"] for turn in times)
        kernel = next((weight.kernel for weight in stored_weights(model)), "torch")
        verdict = "" if name not in OURS else f"≤ {target}: {'met' if ratio <= target else 'MISSED'}"
        table.append([name, kernel, statistics.median(turn[name] for turn in times), ratio, verdict])
        met &= name not in OURS or ratio <= target
    print(tabulate(table, ["", "kernel", "ms", "ratio", "target"], floatfmt=".2f"))
    return met


def step_ms(model: Any, cuda_graphs: bool = False) -> float:
    probe(row := Measurement(), model, torch.arange(100, 228), None, cuda_graphs=cuda_graphs)
    return row.time_ms or 0.0


def large_layers() -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(4096, 4096, bias=False) for _ in range(LAYER_COPIES))


def layer_ms(layers: nn.ModuleList) -> float:
    x = torch.randn(1, 4096, dtype=getattr(layers[0], "like", torch.empty(0)).dtype)
    return statistics.median(timed(lambda one=one: one(x), x.device) for one in layers)


def layer() -> bool:
    return race(contenders(large_layers()), layer_ms, rounds=25, target=0.5)


def widths() -> bool:
    layers = large_layers()
    kinds = OURS | {"comb asinh, group 64": OURS["comb asinh"] | {"group_size": 64}}
    made = {
        f"{name}, {bits} bits": quantize(layers, bits=bits, **settings)
        for name, settings in kinds.items()
        for bits in (2, 3, 4, 5, 6, 8)
    }
    return race({"unquantized": layers, **made}, layer_ms, rounds=9, target=1.0)


def small_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)


def model() -> bool:
    return race(contenders(small_model()), step_ms, rounds=11, target=1.0)


def quality() -> bool:
    """Four whole windows take the restoring path; token by token, they take the fused one."""
    base, table, met = small_model(), [], True
    text = load_data(DatasetConfig(name="pydoc", path="pydoc")).text[:20000]  # type: ignore[union-attr]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    ids = torch.tensor(tokenizer(text).input_ids[: FUSED_TOKENS * 256]).view(FUSED_TOKENS, 256)

    def perplexity(model: Any, chunk: int) -> float:
        cache = transformers.DynamicCache(config=model.config)
        logits = torch.cat([model(part, cache=cache).logits for part in ids.split(chunk, dim=1)], dim=1)
        return (
            nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).double(), ids[:, 1:].flatten())
            .exp()
            .item()
        )

    for name, settings in OURS.items():
        plain, fast = (quantize(base, bits=4, kernel=kernel, **settings) for kernel in ("plain", "auto"))
        expected = perplexity(plain, 256)
        changes = [abs(perplexity(fast, chunk) / expected - 1) for chunk in (256, 1)]
        table.append([name, *changes, held_bytes(fast) - held_bytes(plain)])
        met &= max(changes) <= 1e-3 and held_bytes(fast) <= held_bytes(plain)
    print(
        tabulate(table, ["", "perplexity, restoring", "perplexity, fused", "more bytes held"], floatfmt=".1e")
    )
    return met


def gpu() -> bool:
    """Needs about 45 GB on the GPU."""
    if not torch.cuda.is_available():
        sys.exit("this part needs a CUDA device")
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return race(
        contenders(base, "triton"), lambda model: step_ms(model, cuda_graphs=True), rounds=3, target=0.5
    )


def main() -> None:
    parts = {part.__name__: part for part in (layer, widths, model, quality, gpu)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts, nargs="?")
    asked = parser.parse_args().part
    names = [asked] if asked else [name for name in parts if name != "gpu" or torch.cuda.is_available()]
    silence_libraries()
    torch.manual_seed(0)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    met = True
    for name in names:
        print(f"\n{name}", flush=True)
        with torch.no_grad():
            met &= parts[name]()
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
