"""A sweep and its exports, made as a user would make them, in this process."""

import torch

from orchestrator import load_results, run_sweep
from orchestrator.cli import main
from tests.tiny import write_text

IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))


def sweep(folder, model, *methods, **spec):
    """The rows of one model, `base` first and then in the order of their method and params."""
    scored, other = (str(write_text(folder / f"{seed}.txt", seed, words=80)) for seed in (0, 1))
    spec = {"models": [model if isinstance(model, dict) else str(model)], "methods": list(methods)} | spec
    spec |= {"datasets": [scored], "calibration": {"path": other, "windows": 4}}
    run_sweep(spec | {"eval": {"window": 64, "max_tokens": 128}}, folder / "results", in_process=True)
    rows = load_results(folder / "results", bulky=True)
    assert set(rows.status) == {"ok"}, list(rows.error)
    return list(rows.sort_values(["method", "params"]).itertuples())


def command(*words):
    try:
        main(list(map(str, words)))
    except SystemExit as end:
        return end.code or 0
    return 0


def export(folder, row, format):
    out = folder / f"{row.trial_id}-{format}"
    assert command("export", row.trial_id, out, "--format", format, "--results", folder / "results") == 0
    return out


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids, use_cache=False).logits.float()


def perplexity(model, tokenizer, folder):
    """That of the windows which `sweep` scores, by a plain loop."""
    ids = torch.tensor(tokenizer((folder / "0.txt").read_text()).input_ids[:128]).view(2, 64)
    return torch.nn.functional.cross_entropy(logits(model, ids)[:, :-1].mT, ids[:, 1:]).exp().item()
