"""Perplexity, accuracy and KL divergence of a causal language model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.models.head import SplitModel, float32_head
from quant.models.original import Original
from quant.models.streaming import is_streamed
from quant.progress import advance

COLLAPSE_RATIO = 100.0
FIRST_WINDOWS = 2
_MOST_TOKENS, _MOST_LOGITS = 1 << 14, 1 << 28  # a GPU gains nothing past these
_LOGIT_BYTES = 20  # both models' logits and log-probabilities, with a mask
_WAITING_COPIES = 3  # of its hidden states that a pass holds while it waits in front of a block


@dataclass(frozen=True)
class Batching:
    """How much is computed at once. The defaults suit a CPU."""

    tokens: int = 2048
    """The tokens of one forward pass."""
    logits: int = 1 << 25
    """The logits that exist at a time."""
    passes: int = 1
    """The passes that go through the model together, so that a streamed block is uploaded once for them all."""

    @classmethod
    def fitting(cls, original: Original, model: Any, window: int) -> Self:
        """The largest batches that the device has room for beside this copy of the model.

        Each pass restores every quantized layer, which a large batch pays for. The sizes follow from the device and
        the trial, never from what ran before, and a CPU always takes the defaults.
        """
        free, dtype = original.free_bytes(model), next(model.parameters()).dtype
        tokens, logits = cls.tokens, cls.logits
        if original.device.type != "cpu":
            tokens = _power_of_two(free / 2 / original.footprint.token_bytes(dtype, window), _MOST_TOKENS)
            logits = _power_of_two(free / 2 / _LOGIT_BYTES, _MOST_LOGITS)
        if not is_streamed(model):
            return cls(tokens, logits)
        width = model.get_output_embeddings().in_features
        waiting = _WAITING_COPIES * max(tokens, FIRST_WINDOWS * window) * width * dtype.itemsize
        return cls(tokens, logits, max(1, int(free / 2 / waiting)))


def _power_of_two(size: float, most: int) -> int:
    return 1 << max(0, int(min(size, most)).bit_length() - 1) if size >= 1 else 1


@dataclass
class Scores:
    """One value for each scored position: [windows, window − 1], in host memory."""

    nll: Tensor
    top1: Tensor
    kl: Tensor


@dataclass
class Reference:
    """What is kept of the unquantized model's pass: far less than its logits, which follow from it exactly."""

    windows: Tensor
    scores: Scores
    tokens: Tensor
    """The windows again. This and the tensors below are on the device if it has room for them."""
    hidden: Tensor
    """[windows, window − 1, width]."""
    log_partition: Tensor
    """The log-sum-exp of each position's logits."""
    mean_row: Tensor | None
    """pᵀW: the head's rows averaged by the position's probabilities, where the head is linear and float32."""

    @property
    def nbytes(self) -> int:
        return self.hidden.nbytes * (1 if self.mean_row is None else 2)


def _hidden_states(split: SplitModel, windows: Tensor, batching: Batching) -> Iterator[tuple[slice, Tensor]]:
    """Each batch of windows, and what the head is given for it. The first is small, so a collapse costs little."""
    count, step = len(windows), max(1, batching.tokens // windows.shape[1])
    starts = [0, *range(FIRST_WINDOWS, count, step), count]
    batches = [slice(*ends) for ends in pairwise(starts)]
    for first in range(0, len(batches), batching.passes):
        together = batches[first : first + batching.passes]
        done, more = together[0].start, together[-1].stop - together[0].start

        def advanced(share: float, done: int = done, more: int = more) -> None:
            advance(done + int(share * more), count)

        advanced(0)
        found = split.hidden([windows[batch] for batch in together], advanced)
        for batch in together:
            yield batch, found.pop(0)


def _chunks(model: SplitModel, positions: int, batching: Batching) -> Iterator[slice]:
    step = max(1, batching.logits // model.vocabulary)
    return (slice(start, start + step) for start in range(0, positions, step))


def _reduce(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Loss, top token and log-sum-exp. Leaves `logits` holding each probability over the largest."""
    top, top1 = logits.max(dim=-1)
    right = logits.gather(-1, targets[:, None])[:, 0]
    rest = logits.sub_(top[:, None]).exp_().sum(dim=-1).log()
    return (top - right) + rest, top1, top.double() + rest.double()


@torch.inference_mode()
def run_reference(
    model: Any, windows: Tensor, batching: Batching | None = None, keep_on: torch.device | str = "cpu"
) -> Reference:
    """Scores the unquantized model, and keeps what its quantized copies are compared with."""
    split, tokens, batching = SplitModel(model), windows.to(keep_on), batching or Batching()
    kept: list[Tensor] = []
    for batch, hidden in _hidden_states(split, tokens, batching):
        targets = tokens[batch, 1:].flatten().to(split.device)
        exact = split.linear and hidden.dtype == torch.float32 and type(split.head) is nn.Linear
        parts = []
        for chunk in _chunks(split, len(hidden), batching):
            logits = split.logits(hidden[chunk])
            found = [*_reduce(logits, targets[chunk]), hidden[chunk]]
            if exact:
                # Subnormal numbers are too small to count, and make a CPU's product many times slower.
                weights = torch.threshold_(logits, 1e-20, 0.0)
                found.append(weights @ split.head.weight / weights.sum(dim=-1, keepdim=True))  # type: ignore[operator]
            parts.append(found)
        columns = [
            torch.cat(column).unflatten(0, (-1, windows.shape[1] - 1)) for column in zip(*parts, strict=True)
        ]
        kept = kept or [part.new_empty(len(windows), *part.shape[1:], device=keep_on) for part in columns]
        for whole, part in zip(kept, columns, strict=True):
            whole[batch] = part
    nll, top1, log_partition, states, *mean_row = kept
    scores = Scores(nll.cpu(), top1.cpu(), torch.zeros(nll.shape, dtype=torch.float64))
    return Reference(windows, scores, tokens, states, log_partition, mean_row[0] if mean_row else None)


@torch.inference_mode()
def score(
    model: Any,
    reference: Reference,
    base_head: nn.Module,
    batching: Batching | None = None,
    stop_early: bool = True,
) -> Scores:
    """Scores a copy of the reference's model on the same windows, or on the first if it has collapsed."""
    split, batching = SplitModel(model), batching or Batching()
    same_head = type(split.head) is nn.Linear and split.head.weight.dtype == reference.hidden.dtype
    base_product = split.product if same_head else float32_head(base_head)
    parts = []
    for batch, hidden in _hidden_states(split, reference.tokens, batching):
        parts.append(_score_batch(split, hidden, reference, base_product, batch, batching))
        scores = Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if stop_early and _surely_collapsed(scores, reference):
            break
    return scores


def _score_batch(
    split: SplitModel,
    hidden: Tensor,
    reference: Reference,
    base_product: Callable[[Tensor], Tensor],
    batch: slice,
    batching: Batching,
) -> list[Tensor]:
    def fetch(kept: Tensor) -> Tensor:
        return kept[batch].flatten(0, 1).to(split.device)

    targets, base_hidden = fetch(reference.tokens[:, 1:]), fetch(reference.hidden)
    mean_row = None
    if base_product is split.product and reference.mean_row is not None:
        mean_row, base_partition = fetch(reference.mean_row), fetch(reference.log_partition)

    parts = []
    for chunk in _chunks(split, len(hidden), batching):
        logits = split.logits(hidden[chunk])
        if mean_row is None:
            log_p = split.finish(base_product(base_hidden[chunk])).log_softmax(dim=-1)
            gap = logits.log_softmax(dim=-1).sub_(log_p).masked_fill_(log_p == -math.inf, 0)
            kl = -gap.mul_(log_p.exp_()).sum(dim=-1).double()
        nll, top1, partition = _reduce(logits, targets[chunk])
        if mean_row is not None:
            # With logits z = W·h + b on both sides, KL = pᵀ(z − z') − lse(z) + lse(z'), and
            # pᵀ(z − z') = (pᵀW)·(h − h'). So the reference's logits are never needed again.
            moved = base_hidden[chunk].double() - hidden[chunk].double()
            kl = (mean_row[chunk].double() * moved).sum(dim=-1) + partition - base_partition[chunk]
        parts.append((nll, top1, kl))
    shape = (-1, reference.windows.shape[1] - 1)
    return [torch.cat(column).view(shape).cpu() for column in zip(*parts, strict=True)]


def noise(wide: Original, original: Original, dtype: torch.dtype, windows: Tensor) -> float:
    """The KL between the unquantized model in float32 and in `dtype`, on the first windows."""
    first, exact = windows[:FIRST_WINDOWS], wide.copy(dtype=torch.float32)
    reference = run_reference(exact, first, Batching.fitting(wide, exact, first.shape[1]))
    del exact
    model, head = original.copy(dtype=dtype), wide.model.get_output_embeddings()  # type: ignore[operator]
    scores = score(
        model, reference, head, Batching.fitting(original, model, first.shape[1]), stop_early=False
    )
    return window_means(scores.kl).mean().item()


def _loss_gaps(scores: Scores, reference: Reference) -> Tensor:
    return (scores.nll.double() - reference.scores.nll[: len(scores.nll)].double()).mean(dim=1)


def _surely_collapsed(scores: Scores, reference: Reference) -> bool:
    """A model near the line is scored in full: its first windows must not decide its status."""
    gaps = _loss_gaps(scores, reference)
    if not gaps.isfinite().all():
        return True
    return len(gaps) > 1 and bool(gaps.mean() - 3 * gaps.std() / len(gaps) ** 0.5 > math.log(COLLAPSE_RATIO))


def window_means(values: Tensor) -> Tensor:
    """Each window's mean loss or KL. A window with output that is not finite is infinitely bad."""
    return values.double().mean(dim=1).nan_to_num(math.inf, math.inf, math.inf).clamp(min=0)


def _percentile(values: Tensor, share: float) -> float:
    """Interpolates between neighbours, as `torch.quantile` does, but takes any count and infinite values."""
    place = share * (len(values) - 1)
    low, high = values.sort().values[[math.floor(place), math.ceil(place)]].tolist()
    return max(0.0, low if low == high else low + (high - low) * (place % 1))


def _by_position(kl: Tensor) -> list[float]:
    """The means over columns 0, 1 to 2, 3 to 6 and so on. Column c is predicted from c + 1 tokens."""
    bands = (kl[:, 2**n - 1 : 2 ** (n + 1) - 1] for n in range(kl.shape[1].bit_length()))
    return [band.mean().clamp(min=0).item() for band in bands]


def record(into: Measurement, scores: Scores, reference: Reference) -> None:
    """Fills in a row's language columns, from the windows that were scored."""
    count = len(scores.nll)
    nll, kl, base_nll = map(window_means, (scores.nll, scores.kl, reference.scores.nll[:count]))
    perplexity, base_perplexity = nll.mean().exp().item(), base_nll.mean().exp().item()
    finite = ~scores.nll.isnan()  # the top token of logits that are not numbers means nothing

    into.perplexity, into.kl_divergence = perplexity, kl.mean().item()
    into.accuracy = ((scores.top1 == reference.windows[:count, 1:]) & finite).double().mean().item()
    into.top1_agreement = ((scores.top1 == reference.scores.top1[:count]) & finite).double().mean().item()
    into.eval_tokens = reference.windows[:count].numel()
    into.window_nll, into.window_kl = nll.tolist(), kl.tolist()
    token_kl = scores.kl.double().nan_to_num(math.inf, math.inf, math.inf)
    into.kl_p99, into.position_kl = _percentile(token_kl.flatten(), 0.99), _by_position(token_kl)
    if math.isfinite(base_perplexity):
        into.perplexity_delta = perplexity - base_perplexity
    if count > 1 and math.isfinite(perplexity + base_perplexity):
        # The delta method: each window's share in exp(mean loss), ours minus the reference's.
        paired = perplexity * nll - base_perplexity * base_nll
        into.perplexity_delta_stderr = (paired.std() / count**0.5).item()

    if not nll.isfinite().all():
        into.status, into.error = "collapsed", "the output is not finite"
    elif perplexity > COLLAPSE_RATIO * base_perplexity:
        into.status = "collapsed"
        into.error = f"perplexity is {perplexity / base_perplexity:.3g} times the unquantized model's"
