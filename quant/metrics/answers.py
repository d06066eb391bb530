"""How a model's greedy replies compare with the original's."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from quant.config.measurement import AnswerCounts, ChangedReply, Measurement
from quant.metrics.tool_calls import read_calls
from quant.models.head import SplitModel

_CLOSE_CALL = math.log(2)
_REPEATS, _LOOP_TOKENS = 3, 16
_POSITIONS = 256  # whose logits are held at a time
_Z = 1.959964
_KEPT_REPLIES, _KEPT_CHARACTERS = 16, 2000
# The worst comes first. Only the last two agree.
VERDICTS = ("loops", "never stops", "other call", "differs", "reworded", "identical")


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    """Its last turn, as it is shown."""
    functions: Sequence[str] = ()


class Reply(NamedTuple):
    ids: list[int]
    """With the token that ends it, if it has ended."""
    text: str
    ended: bool

    @property
    def loops(self) -> bool:
        """Whether it was cut off while it wrote one phrase over and over."""
        for period in range(1, len(self.ids) // _REPEATS + 1):
            tail = self.ids[-max(_REPEATS * period, _LOOP_TOKENS) :]
            if len(tail) >= _LOOP_TOKENS and tail[period:] == tail[:-period]:
                return not self.ended
        return False


class Reading(NamedTuple):
    """What the original makes of another model's reply."""

    likely: bool = True
    """Whether it finds every token at least half as likely as its own first choice."""
    missed_end: bool = False
    """Whether its first choice was to end the reply, at a token that is not that likely."""


def wilson(count: int, total: int) -> list[float]:
    """Wilson's 95% interval of a share."""
    middle, reach = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((middle + sign * reach) / (total + _Z**2) for sign in (-1, 1))
    return [low if count else 0.0, high if count < total else 1.0]


@torch.inference_mode()
def read_replies(
    original: Any,
    ends: Collection[int],
    prompts: Sequence[Prompt],
    replies: Sequence[Reply],
    own: Sequence[Reply],
) -> list[Reading]:
    """Runs the original over one batch of replies, each of which is judged from where it leaves the original's own."""
    found = [Reading()] * len(prompts)
    if not (changed := [n for n in range(len(prompts)) if replies[n].ids != own[n].ids]):
        return found
    texts = [torch.tensor(prompts[n].ids + replies[n].ids, device="cpu") for n in changed]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)  # no token attends to the padding after it
    model = SplitModel(original)
    (hidden,) = model.hidden([ids], lambda _: None)
    for n, text, states in zip(changed, texts, hidden.unflatten(0, (len(ids), -1)), strict=True):
        pairs = zip(replies[n].ids, own[n].ids, strict=False)
        start = len(prompts[n].ids) + next(place for place, (a, b) in enumerate(pairs) if a != b)
        preferred: list[int] = []
        for places in torch.arange(start, len(text), device="cpu").split(_POSITIONS):
            logits = model.logits(states[(places - 1).to(states.device)])
            best, choices = logits.max(dim=-1)
            gaps = best - logits.gather(1, text[places, None].to(logits.device))[:, 0]
            preferred += choices[~(gaps <= _CLOSE_CALL)].tolist()
        found[n] = Reading(not preferred, any(token in ends for token in preferred))
    return found


def _same_calls(prompt: Prompt, reply: Reply, original: Reply, reading: Reading) -> bool | None:
    """None if the original calls nothing, or if the limit cut a reply off before it could be told."""
    wanted, made = (read_calls(each.text, prompt.functions) for each in (original, reply))
    if not wanted.functions:
        return None
    return made.repeats(wanted) or (None if reading.likely and not (reply.ended or reply.loops) else False)


def _verdict(reply: Reply, original: Reply, reading: Reading, same_calls: bool | None) -> str:
    holds = (
        reply.loops and not original.loops,
        reading.missed_end and original.ended and not reply.ended,
        same_calls is False,
        not reading.likely,
        reply.ids != original.ids,
        True,
    )
    return VERDICTS[holds.index(True)]


def record(
    into: Measurement,
    prompts: Sequence[Prompt],
    replies: Sequence[Reply],
    originals: Sequence[Reply],
    readings: Sequence[Reading],
    source: str,
    limit: int,
) -> None:
    """Fills in a row's shares, the counts behind them, and the replies that changed most."""
    calls = list(map(_same_calls, prompts, replies, originals, readings))
    verdicts = list(map(_verdict, replies, originals, readings, calls))
    tally, total = Counter(verdicts), len(prompts)
    into.answer_counts = counts = AnswerCounts(
        source=source,
        token_limit=limit,
        prompts=total,
        identical=tally["identical"],
        agreeing=tally["identical"] + tally["reworded"],
        looping=tally["loops"],
        endless=tally["never stops"],
        mended=sum(theirs.loops and not ours.loops for ours, theirs in zip(replies, originals, strict=True)),
        cut=sum(not reply.ended for reply in replies),
        original_cut=sum(not reply.ended for reply in originals),
        original_looping=sum(reply.loops for reply in originals),
        calls=total - calls.count(None),
        same_calls=calls.count(True),
    )
    into.answer_agreement, into.answer_agreement_interval = _share(counts["agreeing"], total)
    into.answer_loops, into.answer_loops_interval = _share(counts["looping"] + counts["endless"], total)
    if counts["calls"]:
        into.tool_call_agreement, into.tool_call_agreement_interval = _share(
            counts["same_calls"], counts["calls"]
        )
    changed = [
        ChangedReply(
            verdict=verdict, prompt=_clipped(prompt.text), original=_shown(theirs), reply=_shown(ours)
        )
        for verdict, prompt, ours, theirs in zip(verdicts, prompts, replies, originals, strict=True)
        if verdict != "identical"
    ]
    into.changed_replies = sorted(changed, key=lambda each: VERDICTS.index(each["verdict"]))[:_KEPT_REPLIES]


def _share(count: int, total: int) -> tuple[float, list[float]]:
    return count / total, wilson(count, total)


def _shown(reply: Reply) -> str:
    return _clipped(reply.text if reply.ended else f"{reply.text}…")


def _clipped(text: str) -> str:
    half = _KEPT_CHARACTERS // 2
    return text if len(text) <= _KEPT_CHARACTERS else f"{text[:half]} … {text[-half:]}"
