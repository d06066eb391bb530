"""Perplexity, accuracy and KL divergence of a causal language model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant.measurement import Measurement
from quant.metrics.head import SplitModel
from quant.swap import shallow_copy

COLLAPSE_RATIO = 100.0
_FIRST_WINDOWS = 2
_BATCH_TOKENS = 2048
_CHUNK_LOGITS = 1 << 25


@dataclass
class Scores:
    """One value for each scored position: [windows, window − 1], in host memory."""

    nll: Tensor
    top1: Tensor
    kl: Tensor


@dataclass
class Baseline:
    """What is kept of the unquantized model's pass: far less than its logits, which follow from it exactly."""

    windows: Tensor
    scores: Scores
    head: nn.Module
    hidden: Tensor
    """[windows, window − 1, width]."""
    log_partition: Tensor
    """The log-sum-exp of each position's logits."""
    mean_row: Tensor | None
    """pᵀW: the head's rows averaged by the position's probabilities, where the head is linear and float32."""

    @property
    def nbytes(self) -> int:
        return self.hidden.nbytes * (1 if self.mean_row is None else 2) + self.head.weight.nbytes  # type: ignore[operator,return-value]


def _batches(windows: Tensor) -> Iterator[slice]:
    """The first is small, so that a collapsed model costs little. They depend on the protocol alone."""
    yield slice(0, _FIRST_WINDOWS)
    step = max(1, _BATCH_TOKENS // windows.shape[1])
    for start in range(_FIRST_WINDOWS, len(windows), step):
        yield slice(start, start + step)


def _chunks(model: SplitModel, positions: int) -> Iterator[slice]:
    step = max(1, _CHUNK_LOGITS // model.vocabulary)
    return (slice(start, start + step) for start in range(0, positions, step))


def _reduce(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Loss, top token and log-sum-exp. Leaves `logits` holding each probability over the largest."""
    top, top1 = logits.max(dim=-1)
    right = logits.gather(-1, targets[:, None])[:, 0]
    rest = logits.sub_(top[:, None]).exp_().sum(dim=-1).log()
    return (top - right) + rest, top1, top.double() + rest.double()


@torch.inference_mode()
def run_baseline(model: Any, windows: Tensor) -> Baseline:
    """Scores the unquantized model, and keeps what its quantized copies are compared with."""
    split = SplitModel(model)
    parts = []
    for batch in _batches(windows):
        hidden = split.hidden(windows[batch])
        targets = windows[batch, 1:].flatten().to(split.device)
        exact = split.linear and hidden.dtype == torch.float32 and type(split.head) is nn.Linear
        for chunk in _chunks(split, len(hidden)):
            logits = split.logits(hidden[chunk])
            found = [*_reduce(logits, targets[chunk]), hidden[chunk]]
            if exact:
                # Subnormal numbers are too small to count, and make a CPU's product many times slower.
                weights = torch.threshold_(logits, 1e-20, 0.0)
                found.append(weights @ split.head.weight / weights.sum(dim=-1, keepdim=True))  # type: ignore[operator]
            parts.append([part.cpu() for part in found])
    nll, top1, log_partition, kept, *mean_row = (
        torch.cat(column).unflatten(0, (len(windows), -1)) for column in zip(*parts, strict=True)
    )
    scores = Scores(nll, top1, torch.zeros_like(log_partition))
    head = shallow_copy(split.head).cpu()
    return Baseline(windows, scores, head, kept, log_partition, mean_row[0] if mean_row else None)


@torch.inference_mode()
def score(model: Any, baseline: Baseline, stop_early: bool = True) -> Scores:
    """Scores a copy of the baseline's model on the same windows, or on the first if it has collapsed."""
    split = SplitModel(model)
    parts = []
    for batch in _batches(baseline.windows):
        parts.append(_score_batch(split, baseline, batch))
        scores = Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if stop_early and _surely_collapsed(scores, baseline):
            break
    return scores


def _score_batch(split: SplitModel, baseline: Baseline, batch: slice) -> list[Tensor]:
    def fetch(kept: Tensor) -> Tensor:
        return kept[batch].flatten(0, 1).to(split.device)

    hidden = split.hidden(baseline.windows[batch])
    targets, base_hidden = fetch(baseline.windows[:, 1:]), fetch(baseline.hidden)
    same_head = type(split.head) is nn.Linear and hidden.dtype == base_hidden.dtype
    mean_row = fetch(baseline.mean_row) if same_head and baseline.mean_row is not None else None
    base_head = split.head if same_head else shallow_copy(baseline.head).to(split.device)
    base_partition = fetch(baseline.log_partition)

    parts = []
    for chunk in _chunks(split, len(hidden)):
        logits = split.logits(hidden[chunk])
        if mean_row is None:
            log_p = split.finish(base_head(base_hidden[chunk])).log_softmax(dim=-1)
            gap = log_p - logits.log_softmax(dim=-1)
            kl = gap.mul_(log_p.exp()).masked_fill_(log_p == -math.inf, 0).sum(dim=-1).double()
        nll, top1, partition = _reduce(logits, targets[chunk])
        if mean_row is not None:
            # With logits z = W·h + b on both sides, KL = pᵀ(z − z') − lse(z) + lse(z'), and
            # pᵀ(z − z') = (pᵀW)·(h − h'). So the baseline's logits are never needed again.
            moved = base_hidden[chunk].double() - hidden[chunk].double()
            kl = (mean_row[chunk].double() * moved).sum(dim=-1) + partition - base_partition[chunk]
        parts.append((nll, top1, kl))
    shape = (-1, baseline.windows.shape[1] - 1)
    return [torch.cat(column).view(shape).cpu() for column in zip(*parts, strict=True)]


def _loss_gaps(scores: Scores, baseline: Baseline) -> Tensor:
    return (scores.nll.double() - baseline.scores.nll[: len(scores.nll)].double()).mean(dim=1)


def _surely_collapsed(scores: Scores, baseline: Baseline) -> bool:
    """A model near the line is scored in full: its first windows must not decide its status."""
    gaps = _loss_gaps(scores, baseline)
    if not gaps.isfinite().all():
        return True
    return len(gaps) > 1 and bool(gaps.mean() - 3 * gaps.std() / len(gaps) ** 0.5 > math.log(COLLAPSE_RATIO))


def window_means(values: Tensor) -> Tensor:
    """Each window's mean loss or KL. A window with output that is not finite is infinitely bad."""
    return values.double().mean(dim=1).nan_to_num(math.inf, math.inf, math.inf).clamp(min=0)


def record(into: Measurement, scores: Scores, baseline: Baseline) -> None:
    """Fills in a row's language columns, from the windows that were scored."""
    count = len(scores.nll)
    nll, kl, base_nll = map(window_means, (scores.nll, scores.kl, baseline.scores.nll[:count]))
    perplexity, base_perplexity = nll.mean().exp().item(), base_nll.mean().exp().item()
    finite = ~scores.nll.isnan()  # the top token of logits that are not numbers means nothing

    into.perplexity, into.kl_divergence = perplexity, kl.mean().item()
    into.accuracy = ((scores.top1 == baseline.windows[:count, 1:]) & finite).double().mean().item()
    into.top1_agreement = ((scores.top1 == baseline.scores.top1[:count]) & finite).double().mean().item()
    into.eval_tokens = baseline.windows[:count].numel()
    into.window_nll, into.window_kl = nll.tolist(), kl.tolist()
    if math.isfinite(base_perplexity):
        into.perplexity_delta = perplexity - base_perplexity
    if count > 1 and math.isfinite(perplexity + base_perplexity):
        # The delta method: each window's share in exp(mean loss), ours minus the baseline's.
        paired = perplexity * nll - base_perplexity * base_nll
        into.perplexity_delta_stderr = (paired.std() / count**0.5).item()

    if not nll.isfinite().all():
        into.status, into.error = "collapsed", "the output is not finite"
    elif perplexity > COLLAPSE_RATIO * base_perplexity:
        into.status = "collapsed"
        into.error = f"perplexity is {perplexity / base_perplexity:.3g} times the baseline's"
