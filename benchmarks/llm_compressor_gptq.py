"""Quantizes a model with llm-compressor's GPTQ, and saves the restored weights for `benchmarks.peers`.

llm-compressor needs an older transformers than ours, so this file imports nothing of the project and runs
in an environment of its own:

    python -m venv ~/llmc && ~/llmc/bin/pip install 'llmcompressor==0.15.*'
    ~/llmc/bin/python benchmarks/llm_compressor_gptq.py wikitext-2/validation.parquet OUTPUT_FOLDER

The folder is a plain float32 checkpoint. `peer.json` in it says what made it and how many bits a weight
takes in llm-compressor's own format: the codes, a 16-bit scale for each group, and a packed zero point.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path

import pyarrow.parquet as pq
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

BITS = 4


def calibration_windows(tokenizer, path: Path, count: int, window: int) -> Dataset:
    """Evenly spaced windows of the text, whose rows are joined with a blank line."""
    text = "\n\n".join(pq.read_table(path)["text"].to_pylist())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens[: len(tokens) // window * window].view(-1, window)
    chosen = windows[torch.linspace(0, len(windows) - 1, count).round().long()]
    return Dataset.from_dict({"input_ids": chosen, "attention_mask": torch.ones_like(chosen)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path, help="a Parquet file with a `text` column")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window", type=int, default=512)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    weights = QuantizationArgs(num_bits=BITS, symmetric=False, strategy="group", group_size=args.group_size)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    started = time.perf_counter()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=calibration_windows(tokenizer, args.calibration, args.windows, args.window),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=args.windows,
        max_seq_length=args.window,
        shuffle_calibration_samples=False,
    )
    seconds = time.perf_counter() - started

    # GPTQ leaves the restored weights in place. A fresh model takes them without the hooks and scales.
    quantized = model.state_dict()
    layers = [name.removesuffix("_scale") for name in quantized if name.endswith(".weight_scale")]
    if not layers:
        raise SystemExit("llm-compressor quantized no layer")
    for name in layers:
        groups = quantized[name].view(-1, args.group_size).sort().values
        if (groups.diff() != 0).sum(1).max() >= 2**BITS:
            raise SystemExit(f"{name} has more than {2**BITS} values in a group")
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    plain.load_state_dict({name: quantized[name] for name in plain.state_dict()})
    plain.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    summary = {
        "quantizer": f"llm-compressor {version('llmcompressor')} GPTQ, group {args.group_size}, asymmetric",
        "model": args.model,
        "layers": len(layers),
        "bits_per_weight": BITS + (16 + BITS) / args.group_size,
        "quantize_s": round(seconds, 1),
    }
    (args.output / "peer.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(summary)


if __name__ == "__main__":
    main()
