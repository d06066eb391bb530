"""Quantizes a model with auto-round, for `benchmarks.few_bits` and `benchmarks.w4a16`.

It imports nothing of the project, and runs in an environment of its own:

    python -m venv ~/auto-round && ~/auto-round/bin/pip install 'auto-round==0.16.*' gguf sentencepiece
"""

import argparse
import json
from pathlib import Path

import torch
from auto_round import AutoRound, AutoScheme
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MIXED = ("GGUF:Q2_K_S", "GGUF:Q4_K_S")  # those of its README


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder")
    parser.add_argument("tokens", type=Path, help="a JSON file of calibration documents")
    parser.add_argument("output", type=Path)
    parser.add_argument("--bits", type=float, help="Write a GGUF file of its mixed scheme with so many bits.")
    parser.add_argument(
        "--iters", type=int, default=200, help="Otherwise tune W4A16 for so many steps a block."
    )
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()
    documents = torch.tensor(json.loads(args.tokens.read_bytes()))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer, texts = (
        AutoTokenizer.from_pretrained(args.model),
        args.tokens.with_name("auto_round_texts.json"),
    )
    # It takes only text, and drops what is too short. So each document runs on into the next, and is cut again.
    texts.write_text(json.dumps(tokenizer.batch_decode(torch.cat([documents, documents.roll(1, 0)], dim=1))))
    shared = {
        "tokenizer": tokenizer,
        "dataset": str(texts),
        "nsamples": len(documents),
        "seqlen": documents.shape[1],
        "batch_size": args.batch_size,
        "device_map": "cpu",
        "enable_torch_compile": False,
        "low_cpu_mem_usage": False,
        "amp": False,  # bfloat16 is many times slower on most processors
    }
    if args.bits:
        scheme = AutoScheme(
            args.bits,
            MIXED,
            nsamples=16,
            seqlen=documents.shape[1],
            low_gpu_mem_usage=False,
            low_cpu_mem_usage=False,
        )
        peer = AutoRound(model, scheme=scheme, iters=0, layer_config={"lm_head": "GGUF:Q6_K"}, **shared)
        peer.quantize_and_save(str(args.output.with_suffix("")), format="gguf:q2_k_s")
        (file,) = args.output.with_suffix("").rglob("*.gguf")
        file.rename(args.output)
    else:
        model, _ = AutoRound(model, scheme="W4A16", group_size=64, iters=args.iters, **shared).quantize()
        save_file(
            {name: weight.detach().contiguous() for name, weight in model.named_parameters()}, args.output
        )


if __name__ == "__main__":
    main()
