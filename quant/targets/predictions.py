"""What a model predicts on one short text, by which its export is recognized under a runtime."""

import math
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from quant.config import Dtype, Frozen
from quant.models.head import float32_logits
from quant.models.streaming import device_of

# It has over 256 tokens in any vocabulary. It has no runs of spaces, which llama.cpp may split in its own way.
TEXT = (
    "The ferry leaves the north pier at 7:45 every morning, and it takes about 40 minutes to reach the island. "
    "In winter it carries little more than the mail, a few crates of milk and the teacher, who has made the "
    "crossing since 1998. She says that she doesn't mind the weather, because it gives her time to read. "
    'When a visitor asked, "Why not build a bridge?", the captain laughed and pointed at the water, which is '
    "too deep for that. To find the mean of a list of numbers, add them up and divide the sum by their count. "
    "In Python this is written as sum(values) / len(values), which fails if the list is empty. The mean of 12, "
    "15 and 33 is 20, but their median is only 15, since one large value pulls the mean upwards. Bread needs "
    "four things: flour, water, salt and yeast. Mix them in a bowl, knead the dough for ten minutes, and leave "
    "it in a warm place until it has doubled in size. The yeast feeds on sugar and gives off carbon dioxide, "
    "which is trapped in the dough and makes it rise. Then bake it in a hot oven until the crust is brown. "
    "The Moon has no light of its own, and shines only because it reflects the light of the Sun. It goes around "
    "the Earth once a month and always shows us the same side, so nobody had seen the other one until a probe "
    "sent back pictures of it. If you have any more questions about these things, please write to us again."
)
_WINDOWS, _WIDTH, _LIKELIEST = 2, 128, 8
_DEPTH = 10.0  # a token that is this many nats below the likeliest counts as no less likely than that


class Predictions(Frozen):
    """The scored model's likeliest tokens, at each position but the last in the second half of some windows."""

    text: str
    windows: list[list[int]] = Field(min_length=1)
    """The start of the text's tokens. If the tokenizer adds a BOS token, it replaces the first of each window."""
    likeliest: list[list[int]] = Field(min_length=1)
    log_probabilities: list[list[float]]
    tolerance: float
    """How far a runtime's log-probabilities may be from these, on average."""
    dtype: Dtype | None
    """What a folder is run in. It is None for a GGUF file, and for a folder that transformers does not load."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        width, kept = len(self.windows[0]), len(self.likeliest[0])
        positions = len(self.windows) * (width - 1 - width // 2)
        tables = [list(map(len, table)) for table in (self.windows, self.likeliest, self.log_probabilities)]
        if not kept or tables != [[width] * len(self.windows), *[[kept] * positions] * 2]:
            raise ValueError("their shapes do not agree")
        return self


def tolerance(least: float, kl: float, kl_noise: float, rounds_activations: bool) -> float:
    """How far a runtime's own arithmetic may move a log-probability, in a model with this KL from its original.

    A KL of x moves one by about √x. A coarser model is more sensitive, and rounded activations turn the smallest
    difference into one as large as their own error.
    """
    return least + (2 if rounds_activations else 0.25) * math.sqrt(kl) + 2 * math.sqrt(kl_noise)


def predict(
    model: Any, tokenizer: Any, longest: int | None, allowed: float, dtype: Dtype | None
) -> Predictions:
    """The predictions of a model that reads at most `longest` tokens."""
    encoded = tokenizer(TEXT, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    width = min(_WIDTH, longest or _WIDTH, len(ids) // _WINDOWS)
    windows = [ids[start : start + width] for start in range(0, _WINDOWS * width, width)]
    if encoded["special_tokens_mask"][0]:
        windows = [[ids[0], *window[1:]] for window in windows]
    values, tokens = torch.from_numpy(log_probabilities(model, windows)).topk(_LIKELIEST)
    return Predictions(
        text=TEXT,
        windows=windows,
        likeliest=tokens.tolist(),
        log_probabilities=values.double().nan_to_num(-99, neginf=-99).round(decimals=3).tolist(),
        tolerance=round(allowed, 3),
        dtype=dtype,
    )


@torch.no_grad()
def log_probabilities(model: Any, windows: list[list[int]]) -> np.ndarray:
    """[positions, vocabulary], at the positions that `Predictions` keeps."""
    ids = torch.tensor(windows, device=device_of(model))
    with float32_logits(model):
        logits = model(input_ids=ids, use_cache=False).logits
    return logits[:, ids.shape[1] // 2 : -1].flatten(0, 1).float().log_softmax(-1).cpu().numpy()


def has_same_tokens(predictions: Predictions, tokens: list[int]) -> bool:
    """Whether a runtime's tokens for the text are those of the windows."""
    width = len(predictions.windows[0])
    return all(
        window[1:] == tokens[number * width + 1 : (number + 1) * width]
        for number, window in enumerate(predictions.windows)
    )


def gap(predictions: Predictions, found: np.ndarray) -> float:
    """The mean distance, in nats, of a runtime's log-probabilities from those that were kept."""
    expected = np.array(predictions.log_probabilities)
    floor = expected[:, :1] - _DEPTH
    theirs = np.take_along_axis(found, np.array(predictions.likeliest), axis=1)
    return float(np.abs(np.maximum(theirs, floor) - np.maximum(expected, floor)).mean())
