"""Quantizes a model with llm-compressor's recipes and scores each, for `benchmarks.serving` and `benchmarks.peers`.

llm-compressor needs an older transformers than ours, so this file imports nothing of the project and runs
in an environment of its own:

    python -m venv ~/llmc && ~/llmc/bin/pip install 'llmcompressor==0.15.*'
    ~/llmc/bin/python benchmarks/llm_compressor_gptq.py wikitext-2/validation.parquet OUTPUT_FOLDER

Each recipe's model is scored in float32 as llm-compressor leaves it, with its own quantization of activations.
The scores go to OUTPUT_FOLDER/RECIPE.json, and a recipe that has such a file is not run again.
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
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, CALIBRATION_WINDOWS, SCORED_WINDOWS = 512, 16, 8
LAYERS = {"targets": "Linear", "ignore": ["lm_head"]}


def groups_of_64() -> list:
    weights = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=64)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return [GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])]


def gptq(scheme: str, smoothing: float | None = None) -> list:
    smoothed = [SmoothQuantModifier(smoothing_strength=smoothing)] if smoothing else []
    return [*smoothed, GPTQModifier(scheme=scheme, **LAYERS)]


# The word before the first hyphen is the scheme.
RECIPES = {
    "w4a16-gptq": groups_of_64,
    "nvfp4-gptq": lambda: gptq("NVFP4A16"),
    "w8a8-smoothquant0.8-gptq": lambda: gptq("W8A8", 0.8),
    "fp8-gptq": lambda: gptq("FP8_DYNAMIC"),
    "fp8-nearest": lambda: [QuantizationModifier(scheme="FP8_DYNAMIC", **LAYERS)],
    "w8a8-smoothquant0.5-gptq": lambda: gptq("W8A8", 0.5),
    "fp8-smoothquant0.5-gptq": lambda: gptq("FP8_DYNAMIC", 0.5),
    "w8a8-gptq": lambda: gptq("W8A8"),
}


def windows_of(tokenizer, path: Path) -> torch.Tensor:
    """The text, whose rows are joined with a blank line, in whole windows."""
    text = "\n\n".join(pq.read_table(path)["text"].to_pylist())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)


@torch.no_grad()
def scores(model, head, hidden: list[torch.Tensor], windows: torch.Tensor) -> dict[str, float]:
    """Perplexity, and the KL from the original, whose last hidden states and head are given."""
    sums = torch.zeros(3, dtype=torch.float64)
    for ids, states in zip(windows, hidden, strict=True):
        log_p = head(states).log_softmax(dim=-1)
        log_q = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(dim=-1)
        losses = [torch.nn.functional.nll_loss(each, ids[1:]) for each in (log_q, log_p)]
        sums += torch.stack([(log_p.exp() * (log_p - log_q)).sum(dim=-1).mean(), *losses])
    kl, loss, base_loss = sums / len(windows)
    return {
        "kl_divergence": kl.item(),
        "perplexity": loss.exp().item(),
        "base_perplexity": base_loss.exp().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path, help="a Parquet file with a `text` column")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, help="default: the test.parquet beside the calibration text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument(
        "--tokens", action="store_true", help="CALIBRATION is a JSON file from benchmarks.unseen_vllm"
    )
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.tokens:
        given = json.loads(args.calibration.read_bytes())
        chosen, texts = (
            torch.tensor(given["calibration"]),
            {k: torch.tensor(v) for k, v in given["texts"].items()},
        )
    else:
        every = windows_of(tokenizer, args.calibration)
        chosen = every[torch.linspace(0, len(every) - 1, CALIBRATION_WINDOWS).round().long()]
        test = args.data or args.calibration.with_name("test.parquet")
        texts = {"test": windows_of(tokenizer, test)[:SCORED_WINDOWS]}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with torch.no_grad():
        hidden = {
            text: [model.base_model(ids[None]).last_hidden_state[0, :-1] for ids in windows]
            for text, windows in texts.items()
        }
    head = model.get_output_embeddings()

    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.recipes:
        if (path := args.output / f"{name}.json").exists():
            continue
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        started = time.perf_counter()
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=Dataset.from_dict({"input_ids": chosen, "attention_mask": torch.ones_like(chosen)}),
            recipe=RECIPES[name](),
            num_calibration_samples=len(chosen),
            max_seq_length=WINDOW,
            shuffle_calibration_samples=False,
        )
        layers = [module for module in model.modules() if hasattr(module, "weight_scale")]
        if not layers or not all(getattr(module, "quantization_enabled", True) for module in layers):
            raise SystemExit(f"llm-compressor left the model unquantized in {name}")
        summary = {
            "quantizer": f"llm-compressor {version('llmcompressor')}",
            "model": args.model,
            "layers": len(layers),
            "quantize_s": round(time.perf_counter() - started, 1),
        }
        found = {text: scores(model, head, hidden[text], windows) for text, windows in texts.items()}
        summary |= {"texts": found} if args.tokens else found["test"]
        path.write_text(json.dumps(summary, indent=2) + "\n")
        print(name, summary, flush=True)


if __name__ == "__main__":
    main()
