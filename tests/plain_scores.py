"""Scores checkpoints with transformers alone, so that nothing of the project takes part.

Its one argument is a JSON file with `original`, `windows` of token ids, and `models` as [folder, dtype] pairs.
It prints a JSON list with the perplexity of each model and its KL from the original in float32.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def load(folder: str, dtype: str):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if any(report.values()):
        raise SystemExit(f"{folder} does not load whole: {report}")
    return model


def last_hidden_states(model, windows: torch.Tensor) -> list[torch.Tensor]:
    found = []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(
        lambda _, args: found.append(args[0][0, :-1].float()) or (args[0][:, :1],)
    ):
        for ids in windows:
            model(ids[None], use_cache=False)
    return found


def log_probabilities(model, hidden: torch.Tensor) -> torch.Tensor:
    """The head's product is taken in float32, as a row's is."""
    head = model.get_output_embeddings()
    bias = None if head.bias is None else head.bias.float()
    return torch.nn.functional.linear(hidden, head.weight.float(), bias).log_softmax(dim=-1)


@torch.no_grad()
def main(job: dict) -> list[dict[str, float]]:
    windows, original, scores = torch.tensor(job["windows"]), load(job["original"], "float32"), []
    expected = last_hidden_states(original, windows)
    for folder, dtype in job["models"]:
        model, sums = load(folder, dtype), torch.zeros(2, dtype=torch.float64)
        for ids, theirs, ours in zip(windows, expected, last_hidden_states(model, windows), strict=True):
            log_p, log_q = log_probabilities(original, theirs), log_probabilities(model, ours)
            kl = (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean()
            sums += torch.stack([kl, torch.nn.functional.nll_loss(log_q, ids[1:])])
        kl, loss = sums / len(windows)
        scores.append({"kl_divergence": kl.item(), "perplexity": loss.exp().item()})
    return scores


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
