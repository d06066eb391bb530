"""Our calibrated methods beside torchao's and llm-compressor's, on 4,096 tokens in windows of 512.

`--peer FOLDER` adds the 4-bit scores that benchmarks/llm_compressor_gptq.py wrote.
With a Whisper model, --data and --calibration are audio, and the score is the word error rate.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.real import Case, parser
from benchmarks.serving import peer_scores
from quant.config.measurement import Measurement
from quant.runtime.session import Session

# Chosen on WikiText-2's validation text with SmolLM2-135M, and not changed for any other model or text.
OURS = {"method": "comb", "function": "asinh", "weighted": True, "rounding": "gptq", "column_scales": True}
ROWS: dict[str, dict[str, Any]] = {
    "base": {"method": "base"},
    "woq": {"method": "woq", "bits": 4},
    "ao_woq": {"method": "ao_woq", "bits": 4, "group_size": 64},
    "hqq": {"method": "hqq", "group_size": 64},
    "nf4": {"method": "nf4"},
    "gptq": {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False},
    "awq": {"method": "awq", "bits": 4, "group_size": 64, "symmetric": False, "column_scales": True},
    "ours-4": OURS | {"bits": 4},
    "ours-4.125": OURS | {"target_bits": 4.125},
    "ours-3.6": OURS | {"target_bits": 3.6},
}
TARGETS = [("ours-4.125", "peer", 0.6), ("ours-4.125", "ao_woq", 0.25), ("ours-3.6", "ao_woq", 1.0)]
COLUMNS = ("status", "bits_per_weight", "kl_divergence", "perplexity", "wer", "quantize_s")


def peer_row(case: Case, session: Session, folder: Path) -> Measurement:
    """llm-compressor's GPTQ, whose groups of 64 each have a 16-bit scale and a 4-bit zero point."""
    about = peer_scores(folder, session.run(*case.trial(method="base")))["w4a16-gptq"]
    print(f"peer: {about['quantizer']}")
    scores = {name: about[name] for name in ("kl_divergence", "perplexity", "quantize_s")}
    return Measurement(bits_per_weight=4 + 20 / 64, **scores)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peer", type=Path)
    arguments.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = arguments.parse_args()
    case = Case(options, 4096)
    session = Session(case.device)
    rows = {"peer": peer_row(case, session, options.peer)} if options.peer else {}
    for name in options.rows:
        row = rows[name] = session.run(*case.trial(**ROWS[name]))
        print(name, row.error or "", *(getattr(row, column) for column in COLUMNS), file=sys.stderr)

    print(f"{options.model} on {session.device_name}, {torch.get_num_threads()} threads")
    cells = [[name, *(getattr(row, column) for column in COLUMNS)] for name, row in rows.items()]
    print(tabulate(cells, ["", *COLUMNS], "github", floatfmt=".5g"))
    kl = {name: row.kl_divergence for name, row in rows.items() if row.kl_divergence}
    for ours, theirs, target in TARGETS:
        if ours in kl and theirs in kl:
            print(f"KL of {ours} over {theirs}: {kl[ours] / kl[theirs]:.3f} (target: at most {target})")


if __name__ == "__main__":
    main()
