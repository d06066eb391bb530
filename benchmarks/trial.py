"""A whole `woq` trial on a warm worker, against a bare transformers forward pass over the same tokens."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.real import Case, parser
from quant.data.windows import cut_windows
from quant.metrics.latency import timed
from quant.models.sources import fetch_model
from quant.runtime.session import Session

TARGET = 1.5


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tokens", type=int, default=16384)
    options = arguments.parse_args()
    case = Case(options, options.tokens)
    session, folder = Session(case.device), fetch_model(case.model)
    session.run(*case.trial(method="base"))

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(session.device)
    windows = cut_windows(
        AutoTokenizer.from_pretrained(folder), case.data.text, 512, "default", options.tokens, ""
    )

    @torch.inference_mode()
    def forward(ids: torch.Tensor, batch: int) -> float:
        batches = ids.to(session.device).split(batch)
        return timed(
            lambda: all(model(part, use_cache=False) is not None for part in batches), session.device
        )

    forward(windows[:1], 1)
    batch = min((1, 4), key=lambda size: forward(windows[:4], size))  # the floor is the faster of the two
    bare = forward(windows, batch)
    trial, rows = case.trial(method="woq", bits=4), []
    whole = timed(lambda: rows.append(session.run(*trial)), session.device)
    assert rows[0].status == "ok", rows[0].error
    print(f"{session.device_name}, {torch.get_num_threads()} threads, {windows.numel()} tokens")
    print(f"bare forward pass {bare / 1000:.1f} s (batch {batch}); whole trial {whole / 1000:.1f} s")
    print(f"ratio {whole / bare:.2f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
