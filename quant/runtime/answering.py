"""Has the original and a quantized model reply to the prompts of `eval.answers`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from torch import nn

from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.crew import shared
from quant.data import ChatData, Data
from quant.data.conversations import ChatEncoder
from quant.data.corpus import given
from quant.data.questions import Question, built_in, from_chats
from quant.errors import InputError
from quant.formats.base import CodedWeight
from quant.metrics import answers
from quant.metrics.answers import Prompt, Reading, Reply
from quant.models.sampling import end_tokens, greedy
from quant.models.streaming import find_blocks, is_streamed, replaced_forward
from quant.products import accurate_to, linear
from quant.progress import advance, begin_pass, phase
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.writing import batch_tokens, question_ids

T = TypeVar("T")
_PROMPT_TOKENS = 16384  # in one batch, at most
_STEP_TOKENS = {
    "cpu": 16,
    "cuda": 256,
}  # a decoding step costs at least as much as so many tokens of a prompt


class _Asked(NamedTuple):
    """The prompts, and the original's replies."""

    source: str
    prompts: list[Prompt]
    replies: list[Reply]


def score_answers(
    into: Measurement,
    trial: Trial,
    loaded: LoadedModel,
    data: Data,
    model: nn.Module | None,
    name: str | None = None,
) -> None:
    """Fills in how a model replies. None stands for the original, whose replies a worker makes once."""
    assert trial.eval.answers
    positions = trial.model.max_positions
    limit = min(trial.eval.answer_tokens, positions // 2 if positions else trial.eval.answer_tokens)

    def ask() -> _Asked:
        with phase("reference"):
            source, prompts = _prompts(trial, loaded.preprocessor, data, positions and positions - limit)
            return _Asked(source, prompts, _original_replies(loaded, prompts, limit))

    with accurate_to("float32"):
        key = ("answers", loaded.key, trial.dataset_fingerprint, trial.protocol)
        asked = loaded.cache.get(
            key, ask, lambda found: sum(40 * (len(p.ids) + limit) for p in found.prompts)
        )
        prompts, replies, readings = asked.prompts, asked.replies, [Reading()] * len(asked.prompts)
        if len(prompts) < trial.eval.answers:
            into.note(
                f"It replied to {len(prompts)} prompts and not {trial.eval.answers}, since no more suit it."
            )
        if not prompts:
            return
        if model is not None:
            replies, readings = _compared(loaded, model, name, asked, limit)
    answers.record(into, prompts, replies, asked.replies, readings, asked.source, limit)


def _prompts(trial: Trial, tokenizer: Any, data: Data, longest: int | None) -> tuple[str, list[Prompt]]:
    """The first that the model can take, of the scored chats or else of the built-in ones."""
    encoder = ChatEncoder(tokenizer, 0, trial.eval.bos, "all")

    def taken(questions: Iterable[Question], most: int | None) -> list[Prompt]:
        fitting = (p for p in _encoded(encoder, questions) if 0 < len(p.ids) <= (most or len(p.ids)))
        return list(islice(fitting, trial.eval.answers))

    if isinstance(own := given(data), ChatData):
        most = min(filter(None, [longest, trial.eval.window]))
        if prompts := taken(from_chats(own.chats), most):
            return "chats", prompts
    suitable = (each for each in built_in() if not each.tools or _takes_tools(encoder, each))
    return "requests" if tokenizer.chat_template else "questions", taken(suitable, longest)


def _takes_tools(encoder: ChatEncoder, question: Question) -> bool:
    try:
        return bool(encoder.tokenizer.chat_template) and _ids(encoder, question) != _ids(
            encoder, question._replace(tools=None)
        )
    except InputError:
        return False


def _ids(encoder: ChatEncoder, question: Question) -> list[int]:
    if encoder.tokenizer.chat_template:  # a model that thinks first would spend all its tokens on that
        ids = encoder.prompt(question.messages, question.tools, enable_thinking=False)
    else:
        ids = question_ids(encoder.tokenizer, question.messages[-1]["content"])
    return encoder.started(ids)


def _encoded(encoder: ChatEncoder, questions: Iterable[Question]) -> Iterator[Prompt]:
    """Leaves out those that the template refuses, and repeats, which would narrow the intervals for nothing."""
    seen = set()
    for question in questions:
        try:
            ids = _ids(encoder, question)
        except InputError:
            continue
        if tuple(ids) not in seen:
            seen.add(tuple(ids))
            yield Prompt(ids, question.messages[-1]["content"], question.functions)


def _batches(loaded: LoadedModel, model: Any, prompts: Sequence[Prompt], limit: int) -> list[list[int]]:
    """Prompts share a batch while it fits, and while their padding costs less than the steps of another batch."""
    room, spare = batch_tokens(loaded, model) / 2, limit * _STEP_TOKENS[loaded.device.type]
    batches: list[list[int]] = []
    for n in sorted(range(len(prompts)), key=lambda n: len(prompts[n].ids)):
        width, last = len(prompts[n].ids), batches[-1] if batches else []
        padding, size = sum(width - len(prompts[other].ids) for other in last), len(last) + 1
        if last and padding <= spare and size * width <= _PROMPT_TOKENS and size * (width + limit) <= room:
            last.append(n)
        else:
            batches.append([n])
    return batches


def _replies(loaded: LoadedModel, model: Any, prompts: Sequence[Prompt], limit: int) -> list[Reply]:
    tokenizer, found = loaded.preprocessor, []
    ends = end_tokens(model, tokenizer)
    for ids in greedy(model, [prompt.ids for prompt in prompts], limit, ends):
        ended = ids[-1] in ends
        # A model may have more rows than its tokenizer has tokens.
        text = tokenizer.decode([token for token in ids[: len(ids) - ended] if token < len(tokenizer)])
        found.append(Reply(ids, text, ended))
    return found


def _in_batches(
    batches: list[list[int]],
    prompts: Sequence[Prompt],
    name: object,
    work: Callable[[list[int]], Sequence[T]],
) -> list[T]:
    """What `work` finds for each prompt. With a `name` for it, a crew divides the batches."""

    def counted(batch: list[int]) -> Sequence[T]:
        advance(sum(map(len, batches[: batches.index(batch)])), len(prompts))
        return work(batch)

    begin_pass("replies")
    named = None if name is None else lambda batch: [name, [prompts[n].ids for n in batch]]
    found = dict(zip(chain(*batches), chain.from_iterable(shared(named, batches, counted)), strict=True))
    return [found[n] for n in range(len(prompts))]


def _original_replies(loaded: LoadedModel, prompts: Sequence[Prompt], limit: int) -> list[Reply]:
    model, name = loaded.original.copy(), ["replies", repr(loaded.key), limit]
    batches = _batches(loaded, model, prompts, limit)
    return _in_batches(
        batches, prompts, name, lambda batch: _replies(loaded, model, [prompts[n] for n in batch], limit)
    )


def _compared(
    loaded: LoadedModel, model: Any, name: str | None, asked: _Asked, limit: int
) -> tuple[list[Reply], list[Reading]]:
    """A quantized model's replies, and what the original makes of them."""
    prompts, batches = asked.prompts, _batches(loaded, model, asked.prompts, limit)
    with contextlib.ExitStack() as stack:
        restore = cache(lambda: stack.enter_context(_restored(loaded, model)))

        def reply(batch: list[int]) -> list[Reply]:
            restore()
            return _replies(loaded, model, [prompts[n] for n in batch], limit)

        replies = _in_batches(batches, prompts, name and ["replies", name], reply)
    original: Any = loaded.original.copy()
    ends = end_tokens(original, loaded.preprocessor)

    def read(batch: list[int]) -> list[Reading]:
        parts: list[Any] = [[each[n] for n in batch] for each in (prompts, replies, asked.replies)]
        return answers.read_replies(original, ends, *parts)

    return replies, _in_batches(batches, prompts, name and ["readings", name], read)


@contextlib.contextmanager
def _restored(loaded: LoadedModel, model: Any) -> Iterator[None]:
    """Keeps as many restored matrices as there is room for. A batch would otherwise restore each at every step."""
    room = loaded.cache.unused if loaded.device.type == "cpu" else loaded.original.free_bytes(model) / 2
    dtype, blocks = model.config.dtype, () if is_streamed(model) else find_blocks(model)
    with contextlib.ExitStack() as stack:
        for stored in {each: None for block in blocks for each in block.modules()}:
            if isinstance(stored, CodedWeight):
                if (room := room - stored.rows * stored.columns * dtype.itemsize) < 0:
                    break
                stack.enter_context(replaced_forward(stored, partial(_product, stored.restore_as(dtype))))
        yield


def _product(matrix: Any, x: Any, bias: Any = None) -> Any:
    return linear(x, matrix, bias)
