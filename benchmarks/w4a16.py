"""Our W4A16 against auto-round's tuning, in symmetric groups of 64 and on the four unseen texts.

Both are calibrated on the text that the model wrote, and scored in float32 by plain loops. The exit status is 1 unless
ours is ahead on every text and auto-round had at least our CPU time, which `--iters` decides.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tabulate import tabulate

from benchmarks import few_bits, llama_cpp, unseen
from benchmarks.unraced import Candidate

OURS = {"method": "awq", "bits": 4, "group_size": 64, "rounding": "gptq"}


def main() -> None:
    parser = few_bits.parser(__doc__, "HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--iters", type=int, default=50, help="auto-round's steps for each block")
    parser.add_argument("--batch-size", type=int, default=2, help="its documents for each step")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / Path(options.model).name
        candidate = Candidate(options.model, folder, OURS, options.effort)
        flags = ["--iters", options.iters, "--batch-size", options.batch_size]
        made = few_bits.auto_round(
            options, folder, f"w4a16-{options.iters}x{options.batch_size}.safetensors", *flags
        )
        started = time.process_time()
        ours, seconds = candidate.quantized(), time.process_time() - started
        original, theirs = llama_cpp.original_model(options.model), llama_cpp.load_float32(options.model)
        assert not theirs.load_state_dict(load_file(made.path), strict=False).unexpected_keys
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        texts = unseen.unseen_windows(
            tokenizer, llama_cpp.texts(options)[0], options.windows, folder / "texts"
        )
        table = []
        for name, windows in texts.items():
            their_kl, kl = (
                llama_cpp.score(original, each, torch.tensor(windows)).kl for each in (theirs, ours)
            )
            table.append([name, their_kl, kl, kl / their_kl])
    print(tabulate(table, ["text", "auto-round", "ours", "ratio"], floatfmt=".3g"))
    print(f"Ours took {seconds / 60:.1f} CPU minutes, and auto-round {made.seconds / 60:.1f}.")
    sys.exit(0 if made.seconds >= seconds and all(ratio < 1 for *_, ratio in table) else 1)


if __name__ == "__main__":
    main()
