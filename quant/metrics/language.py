"""Perplexity, accuracy and KL divergence of a causal language model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.crew import shared
from quant.metrics.layout import FIRST_WINDOWS, Batch, Layout, Windows, widest
from quant.models.head import SplitModel, float32_head
from quant.models.original import Original
from quant.models.streaming import is_streamed
from quant.models.swap import adjusted_weights
from quant.progress import advance

COLLAPSE_RATIO = 100.0
_FEWEST_CHAT_POSITIONS = 512  # two short answers are too little to stop a trial by
_MOST_TOKENS, _MOST_LOGITS = 1 << 14, 1 << 28  # a GPU gains nothing past these
_FEWEST_LOGITS = 1 << 22  # with fewer, a GPU would wait for its launches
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
            tokens = _power_of_two(
                free / 2 / original.footprint.token_bytes(dtype.itemsize, window), _MOST_TOKENS
            )
            logits = max(_FEWEST_LOGITS, _power_of_two(free / 2 / _LOGIT_BYTES, _MOST_LOGITS))
        if not is_streamed(model):
            return cls(tokens, logits)
        width = model.get_output_embeddings().in_features
        waiting = _WAITING_COPIES * max(tokens, FIRST_WINDOWS * window) * width * dtype.itemsize
        return cls(tokens, logits, max(1, int(free / 2 / waiting)))


def _power_of_two(size: float, most: int) -> int:
    return 1 << max(0, int(min(size, most)).bit_length() - 1) if size >= 1 else 1


@dataclass
class Scores:
    """One value for each scored position, in the layout's order and in host memory."""

    nll: Tensor
    top1: Tensor
    kl: Tensor


@dataclass
class Reference:
    """What is kept of the unquantized model's pass: far less than its logits, which follow from it exactly."""

    layout: Layout
    scores: Scores
    placed: Layout
    """The layout again. This and the tensors below are on the device if it has room for them."""
    hidden: Tensor
    """[scored positions, width]."""
    log_partition: Tensor
    """The log-sum-exp of each position's logits."""
    mean_row: Tensor | None
    """pᵀW: the head's rows averaged by the position's probabilities, where the head is linear and float32."""
    name: str | None = None
    """What a crew knows the model and the windows by."""

    @property
    def nbytes(self) -> int:
        return self.hidden.nbytes * (1 if self.mean_row is None else 2)


def _through(
    split: SplitModel,
    layout: Layout,
    batching: Batching,
    name: object,
    work: Callable[[Batch, Tensor], list[Tensor]],
) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Each batch of windows, and what `work` makes of the head's input at its scored positions.

    With a `name` for the model, the windows and the work, a crew divides the batches.
    """
    count, batches = len(layout.widths), list(layout.batches(batching.tokens))

    def run(together: list[Batch]) -> Iterator[list[Tensor]]:
        done, more = together[0].windows.start, together[-1].windows.stop - together[0].windows.start
        advance(done, count)
        ids = [layout.ids(batch) for batch in together]
        found = split.hidden(ids, lambda share: advance(done + int(share * more), count))
        for batch in together:
            yield work(batch, layout.pick(batch, found.pop(0)))

    parts = [batches[first : first + batching.passes] for first in range(0, len(batches), batching.passes)]
    named = None if name is None else lambda part: [name, batching.logits, repr(part)]
    return zip(batches, chain.from_iterable(shared(named, parts, run)), strict=True)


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
    model: Any,
    windows: Windows,
    batching: Batching | None = None,
    keep_on: torch.device | str = "cpu",
    name: str | None = None,
    halved: bool = False,
) -> Reference:
    """Scores the unquantized model, and keeps what its quantized copies are compared with."""
    split, layout, batching = (
        SplitModel(model),
        replace(Layout.of(windows), halved=halved),
        batching or Batching(),
    )
    placed = layout.to(keep_on)

    def columns_of(batch: Batch, hidden: Tensor) -> list[Tensor]:
        targets = placed.targets[batch.positions].to(split.device)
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
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    kept: list[Tensor] = []
    for batch, columns in _through(split, placed, batching, name, columns_of):
        positions = len(layout.targets)
        kept = kept or [part.new_empty(positions, *part.shape[1:], device=keep_on) for part in columns]
        for whole, part in zip(kept, columns, strict=True):
            whole[batch.positions] = part
    nll, top1, log_partition, states, *mean_row = kept
    scores = Scores(nll.cpu(), top1.cpu(), torch.zeros(nll.shape, dtype=torch.float64))
    return Reference(layout, scores, placed, states, log_partition, mean_row[0] if mean_row else None, name)


@torch.inference_mode()
def score(
    model: Any,
    reference: Reference,
    base_head: nn.Module,
    batching: Batching | None = None,
    stop_early: bool = True,
    name: str | None = None,
) -> Scores:
    """Scores a copy of the reference's model on the same windows, or on the first if it has collapsed.

    A crew divides the windows if the copy has a `name`.
    """
    split, batching = SplitModel(model), batching or Batching()
    same_head = type(split.head) is nn.Linear and split.head.weight.dtype == reference.hidden.dtype
    same_head = same_head and not adjusted_weights(split.head)
    base_product = split.product if same_head else float32_head(base_head)
    parts = []
    work = partial(_score_batch, split, reference, base_product, batching)
    for _, columns in _through(
        split, reference.placed, batching, name and reference.name and [name, reference.name], work
    ):
        parts.append(columns)
        scores = Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if stop_early and _surely_collapsed(scores, reference):
            break
    return scores


def _score_batch(
    split: SplitModel,
    reference: Reference,
    base_product: Callable[[Tensor], Tensor],
    batching: Batching,
    batch: Batch,
    hidden: Tensor,
) -> list[Tensor]:
    def fetch(kept: Tensor) -> Tensor:
        return kept[batch.positions].to(split.device)

    targets, base_hidden = fetch(reference.placed.targets), fetch(reference.hidden)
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
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def noise(wide: Original, original: Original, dtype: torch.dtype, windows: Windows) -> float:
    """The KL between the unquantized model in float32 and in `dtype`."""
    exact = wide.copy(dtype=torch.float32)
    reference = run_reference(exact, windows, Batching.fitting(wide, exact, widest(windows)))
    del exact
    model, head = original.copy(dtype=dtype), wide.model.get_output_embeddings()  # type: ignore[operator]
    batching = Batching.fitting(original, model, widest(windows))
    scores = score(model, reference, head, batching, stop_early=False)
    return window_values(scores.kl, reference.layout).mean().item()


def _surely_collapsed(scores: Scores, reference: Reference) -> bool:
    """A model near the line is scored in full: its first windows must not decide its status."""
    layout, losses = reference.layout, scores.nll.double() - reference.scores.nll[: len(scores.nll)].double()
    gaps = _evened(*layout.window_means(losses))
    if not gaps.isfinite().all():
        return True
    if len(gaps) < 2 or (layout.picks is not None and len(losses) < _FEWEST_CHAT_POSITIONS):
        return False
    return bool(gaps.mean() - 3 * gaps.std() / len(gaps) ** 0.5 > math.log(COLLAPSE_RATIO))


def worst_if_broken(values: Tensor) -> Tensor:
    """Means of a loss or a KL. One over output that is not finite is infinitely bad."""
    return values.nan_to_num(math.inf, math.inf, math.inf).clamp(min=0)


def window_values(values: Tensor, layout: Layout) -> Tensor:
    """For each window, a loss or KL that stands for it in means and paired statistics. For text it is its mean."""
    means, counts = layout.window_means(values)
    return _evened(worst_if_broken(means), counts)


def _evened(means: Tensor, counts: Tensor) -> Tensor:
    """Scales each window's distance from the mean over all tokens by its size, which linearizes that ratio.

    The plain mean of the result is then the mean over tokens, and its plain standard error is that mean's, for one
    trial and for the difference of two.
    """
    if counts.min() == counts.max() or not means.isfinite().all():
        return means
    overall = (means * counts).sum() / counts.sum()
    return overall + (means - overall) * counts / counts.mean()


def _percentile(values: Tensor, share: float) -> float:
    """Interpolates between neighbours, as `torch.quantile` does, but takes any count and infinite values."""
    place = share * (len(values) - 1)
    low, high = values.sort().values[[math.floor(place), math.ceil(place)]].tolist()
    return max(0.0, low if low == high else low + (high - low) * (place % 1))


def _by_position(kl: Tensor, contexts: Tensor) -> list[float]:
    """The means over contexts of 1 token, 2 to 3, 4 to 7 and so on. It is NaN where no token is scored."""
    bands = torch.frexp(contexts.double()).exponent.long() - 1
    return (bands.bincount(kl) / bands.bincount()).clamp(min=0).tolist()


def record(into: Measurement, scores: Scores, reference: Reference) -> None:
    """Fills in a row's language columns, from the windows that were scored."""
    layout, reached = reference.layout, slice(len(scores.nll))
    nll, kl, base_nll = (
        window_values(values, layout) for values in (scores.nll, scores.kl, reference.scores.nll[reached])
    )
    count = len(nll)
    perplexity, base_perplexity = nll.mean().exp().item(), base_nll.mean().exp().item()
    finite = ~scores.nll.isnan()  # the top token of logits that are not numbers means nothing

    into.perplexity, into.kl_divergence = perplexity, kl.mean().item()
    into.accuracy = ((scores.top1 == layout.targets[reached]) & finite).double().mean().item()
    into.top1_agreement = ((scores.top1 == reference.scores.top1[reached]) & finite).double().mean().item()
    into.eval_tokens = sum(layout.widths[:count]) if layout.picks is None else len(scores.nll)
    into.window_nll, into.window_kl = nll.tolist(), kl.tolist()
    token_kl = scores.kl.double().nan_to_num(math.inf, math.inf, math.inf)
    into.kl_p99 = _percentile(token_kl, 0.99)
    into.position_kl = _by_position(token_kl, layout.contexts()[reached])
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
