"""`quantsweep auto --for vllm` against llm-compressor's GPTQ, on the four unseen texts.

llm-compressor gets the calibration text that `auto` used, and stores 4 bits in asymmetric groups of 64. It runs under
the Python that --peer names: benchmarks/llm_compressor_gptq.py says how to install it. transformers loads our export,
and both are scored in float32 by plain loops. The exit status is 1 unless ours is ahead on every text.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tabulate import tabulate

from benchmarks import llama_cpp, real, unseen
from benchmarks.watched import calibration_tokens, run_auto

RECIPE = "w4a16-gptq"


def main() -> None:
    parser = real.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--peer", type=Path, default=Path.home() / "llmc/bin/python")
    parser.add_argument("--windows", type=int, default=3, help="of each text")
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    options = parser.parse_args()
    if not options.peer.exists():
        parser.error(f"there is no {options.peer}; give --peer a Python that has llm-compressor")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / Path(options.model).name
        usage = run_auto(options.model, folder, "--for", "vllm")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        texts = unseen.unseen_windows(
            tokenizer, llama_cpp.texts(options)[0], options.windows, folder / "texts"
        )
        (tokens := folder / "tokens.json").write_text(
            json.dumps({"calibration": calibration_tokens(folder), "texts": texts})
        )
        script = Path(__file__).with_name("llm_compressor_gptq.py")
        flags = ["--tokens", "--model", options.model, "--recipes", RECIPE]
        subprocess.run([options.peer, script, tokens, folder / "peer", *flags], check=True, stdout=sys.stderr)
        theirs = json.loads((folder / "peer" / f"{RECIPE}.json").read_text())
        original, ours = llama_cpp.original_model(options.model), llama_cpp.load_float32(str(folder / "out"))
        table = []
        for name, windows in texts.items():
            kl = llama_cpp.score(original, ours, torch.tensor(windows)).kl
            their_kl = theirs["texts"][name]["kl_divergence"]
            table.append([name, their_kl, kl, kl / their_kl])
    print(tabulate(table, ["text", theirs["quantizer"], "auto", "ratio"], floatfmt=".3g"))
    print(f"auto took {usage.cpu_seconds / 60:.1f} CPU minutes, and the peer {theirs['quantize_s'] / 60:.1f}")
    sys.exit(0 if all(ratio < 1 for *_, ratio in table) else 1)


if __name__ == "__main__":
    main()
