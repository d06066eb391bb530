"""How fast 4-bit weights decode, beside the unquantized ones and torchao's int4, in one run.

    python -m benchmarks.decode          # every part that this machine can run
    python -m benchmarks.decode layer    # CPU, 4096 × 4096 at batch 1
    python -m benchmarks.decode widths   # the same layer at 2 to 8 bits, which has no target
    python -m benchmarks.decode model    # CPU, SmolLM2-135M: the sweep's own probe
    python -m benchmarks.decode quality  # CPU, SmolLM2-135M: perplexity and memory against the plain path
    python -m benchmarks.decode gpu      # CUDA, Llama-3-8B's shapes with random weights, under CUDA graphs
    python -m benchmarks.decode code     # no GPU: the machine code of the 4-bit product, for A100 and H100

On the CPU the contenders take turns for several rounds, so that a noisy moment does not favour one. The exit status
is 1 if a target is missed.
"""

import argparse
import functools
import importlib.util
import itertools
import re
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
from quant.config.hardware import cpu_name
from quant.config.measurement import Measurement
from quant.data import load_data
from quant.formats.curved import CurvedFormat
from quant.formats.kernels import FUSED_TOKENS
from quant.formats.packed import PackedWeight
from quant.formats.uniform import UniformFormat
from quant.metrics.latency import probe, timed
from quant.models.loading import silence_libraries
from quant.models.memory import held_bytes
from quant.models.modules import QuantizedLinear
from quant.models.swap import stored_weights
from quant.packing import encode_scale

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
RIVAL: dict[str, dict[str, Any]] = {"torchao int4": {"method": "ao_woq"}}
# What the 4-bit product on a GPU depends on: the group size, the zero points, the curve and the column scales.
FORMS: dict[str, dict[str, Any]] = {
    "per row": {},
    "per row, asymmetric": {"zero": True},
    "group 64": {"group_size": 64},
    "group 64, asymmetric": {"group_size": 64, "zero": True},
    "group 128, asymmetric, column scales": {"group_size": 128, "zero": True, "column_scale": True},
    "asinh per row": {"function": "asinh"},
    "asinh per row, column scales": {"function": "asinh", "column_scale": True},
    "asinh, group 64": {"function": "asinh", "group_size": 64},
}
LAYER_COPIES = 8  # together larger than the processor's cache, as a model's layers are


def contenders(model: nn.Module) -> dict[str, Any]:
    made = {name: quantize(model, bits=4, **settings) for name, settings in (OURS | RIVAL).items()}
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
    return statistics.median(timed(functools.partial(one, x), x.device) for one in layers)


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


def random_weight(
    rows: int,
    columns: int,
    device: torch.device,
    group_size: int | None = None,
    zero: bool = False,
    function: str | None = None,
    column_scale: bool = False,
) -> PackedWeight:
    """Random 4-bit codes in one of `FORMS`. Nothing is fitted, since a fit does not change a product's time."""
    shape = (rows, -(-columns // (group_size or columns)))
    codes = torch.randint(256, (rows, -(-columns // 8) * 4), dtype=torch.uint8, device=device)
    scale = encode_scale(torch.full(shape, 0.004, device=device))
    zeros = torch.full(shape, 7, dtype=torch.uint8, device=device) if zero else None
    form = torch.tensor([0, -2, 2], dtype=torch.float16, device=device).view(torch.int16).repeat(*shape, 1)
    scales = encode_scale(torch.ones(columns, device=device)) if column_scale else None
    format = (
        CurvedFormat(4, group_size, function=function) if function else UniformFormat(4, group_size, zero)
    )
    tensors = {"codes": codes, "scale": scale, "zero": zeros, "form": form if function else None}
    return PackedWeight(format, columns, tensors | {"column_scale": scales})


def decoding_ms(base: Any, rounds: int = 3) -> dict[str, float]:
    """The median step of a model of `nn.Linear` layers: unquantized, with torchao's int4, and in each of `FORMS`.

    On CUDA the steps are replayed from graphs. `base` is left as it is, and one quantized copy is held beside it.
    """
    device = next(base.parameters()).device

    def median_ms(model: Any) -> float:
        return statistics.median(step_ms(model, cuda_graphs=device.type == "cuda") for _ in range(rounds))

    copy = quantize(base, bits=4, **RIVAL["torchao int4"])
    times = {"unquantized": median_ms(base), "torchao int4": median_ms(copy)}
    layers = [module for module in copy.modules() if isinstance(module, QuantizedLinear)]
    for name, form in FORMS.items():
        for one in layers:
            one.stored = random_weight(one.out_features, one.in_features, device, **form)
        times[name] = median_ms(copy)
    return times


def report_decoding(times: dict[str, float]) -> bool:
    """Prints what `decoding_ms` gave, and returns whether no form is slower than torchao's int4."""
    met = {name: times[name] <= times["torchao int4"] for name in FORMS}
    verdicts = {name: f"≤ torchao int4: {'met' if good else 'MISSED'}" for name, good in met.items()}
    table = [[name, ms, ms / times["unquantized"], verdicts.get(name, "")] for name, ms in times.items()]
    print(tabulate(table, ["", "ms", "ratio", "target"], floatfmt=".2f"))
    return all(met.values())


def gpu() -> bool:
    """Needs about 35 GB on the GPU."""
    if not torch.cuda.is_available():
        sys.exit("this part needs a CUDA device")
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return report_decoding(decoding_ms(base))


def code() -> bool:
    """Both kernels' innermost loops, for Llama-3-8B's widest layer. The target is that no register spills."""
    if not importlib.util.find_spec("triton"):
        sys.exit("this part needs Triton")
    from quant.formats.kernels.gpu import four_bit_call, general_call
    from quant.formats.kernels.gpu.assembly import assemble

    rows, columns, table, met = 4096, 14336, [], True
    x, out = (torch.empty(size, dtype=torch.bfloat16, device="meta") for size in (columns, rows))
    for capability, (name, form) in itertools.product((80, 90), FORMS.items()):
        weight = random_weight(rows, columns, x.device, **form)
        for call in (general_call(weight, 0, rows, x, None, out), four_bit_call(weight, x, None, out)):
            assert call is not None
            found, weights = assemble(call, capability), call.step // (32 * call.warps)
            loads = [one for one in found.loop if one.startswith("LDG")]
            bits = sorted({int(re.search(r"\d+|$", one)[0] or 32) for one in loads})  # type: ignore[index]
            counts = len(found.loop), found.count("LDS", "STS", "SHFL"), found.count("BAR")
            table.append(
                [
                    *(f"sm_{capability}", name, call.kernel.__name__),
                    *(counts[0] / weights, counts[1] / weights, 256 * counts[2] / weights),
                    *(found.registers, found.spilled_bytes, " ".join(map(str, bits))),
                ]
            )
            met &= not found.spilled_bytes
    per_weight = ["instructions\na weight", "shared or shuffled\na weight", "barriers for\n256 weights"]
    print(tabulate(table, ["", "", "", *per_weight, "registers", "spilled", "loads' bits"], floatfmt=".2f"))
    return met


def main() -> None:
    parts = {part.__name__: part for part in (layer, widths, model, quality, gpu, code)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts, nargs="?")
    asked = parser.parse_args().part
    possible = {"gpu": torch.cuda.is_available(), "code": importlib.util.find_spec("triton") is not None}
    names = [asked] if asked else [name for name in parts if possible.get(name, True)]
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
