"""Word error rate of a Whisper model, which counts characters in a language without spaces."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jiwer
import torch
from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.data import Clip
from quant.data.audio import samples
from quant.data.words import ENGLISH, needs_own_normalizer, spoken_units
from quant.errors import InputError
from quant.models.head import float32_logits
from quant.progress import advance

COLLAPSE_WER, COLLAPSE_GAP = 0.9, 0.5
_FIRST_CLIPS = 4
_TOKENS_PER_SECOND = 25  # several times what the fastest speech needs
_PROMPT_TOKENS = 4


class _BrokenError(Exception):
    """Generation was stopped, for the reason given."""


@dataclass
class Transcription:
    """Word errors and reference words of each clip so far."""

    errors: list[int] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    broken: str | None = None

    def wer(self, clips: int | None = None) -> float:
        return sum(self.errors[:clips]) / max(1, sum(self.words[:clips]))


def normalize(tokenizer: Any, text: str, language: str) -> list[str]:
    """Words under Whisper's own normalizer, by which "SIXTY MILES" is "60 miles."."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    if language.lower() in ENGLISH:
        return EnglishTextNormalizer(tokenizer.english_spelling_normalizer or {})(text).split()
    return tokenizer.basic_normalize(text).split()


def word_errors(spoken: Sequence[str], heard: Sequence[str]) -> int:
    """Substitutions, deletions and insertions."""
    counts = jiwer.process_words(" ".join(spoken), " ".join(heard))
    return counts.substitutions + counts.deletions + counts.insertions


def features(processor: Any, clip: Clip, whole: bool = True) -> tuple[dict[str, Tensor], float]:
    """The model's input for a clip, and the clip's seconds. Unless `whole`, it is cut at 30 s."""
    extractor = processor.feature_extractor
    audio = samples(clip, extractor.sampling_rate)
    long = whole and len(audio) > extractor.n_samples
    options = {"truncation": False, "padding": "longest"} if long else {}
    inputs = extractor(
        audio,
        sampling_rate=extractor.sampling_rate,
        return_tensors="pt",
        return_attention_mask=True,
        **options,
    )
    return dict(inputs), len(audio) / extractor.sampling_rate


def language_options(generation_config: Any, language: str) -> dict[str, str]:
    """What `generate` must be told. An English-only model refuses to be told anything."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    multilingual = getattr(generation_config, "is_multilingual", False)
    known = getattr(generation_config, "lang_to_id", {}) if multilingual else {"<|en|>"}
    if f"<|{code}|>" not in known:
        raise InputError(
            f"eval.language is {language!r}, which the model does not know; use a code such as 'en'"
        )
    return {"language": code, "task": "transcribe"} if multilingual else {}


def transcribe(model: Any, processor: Any, clip: Clip, language: str) -> str:
    """Greedy decoding of a whole clip, bounded in tokens and in passes over the audio."""
    inputs, seconds = features(processor, clip)
    span = processor.feature_extractor.chunk_length
    room = model.config.max_target_positions - _PROMPT_TOKENS
    passes: Iterator[int] = iter(range(4 * math.ceil(seconds / span) + 4))

    def count_pass(*_: object) -> None:
        # A long clip is followed by the model's own timestamps, which a broken model hardly advances.
        if next(passes, None) is None:
            raise _BrokenError(f"the model does not get to the end of {clip.name}")

    def check_finite(_: nn.Module, args: object, logits: Tensor) -> None:
        if not logits.isfinite().all():
            raise _BrokenError("the output is not finite")

    encoder, head = model.get_encoder(), model.get_output_embeddings()
    with (
        encoder.register_forward_pre_hook(count_pass),
        head.register_forward_hook(check_finite),
        float32_logits(model),
    ):
        tokens = model.generate(
            inputs["input_features"].to(model.device, model.dtype),
            attention_mask=inputs["attention_mask"].to(model.device),
            do_sample=False,
            num_beams=1,
            max_new_tokens=min(room, 16 + int(_TOKENS_PER_SECOND * seconds)),
            return_timestamps=seconds > span,
            force_unique_generate_call=seconds <= span,
            **language_options(model.generation_config, language),
        )
    return processor.tokenizer.decode(tokens[0], skip_special_tokens=True)


@torch.inference_mode()
def score(
    model: Any, processor: Any, clips: Sequence[Clip], language: str, reference: Transcription | None = None
) -> Transcription:
    """Transcribes every clip, or the first ones if the model has collapsed."""
    found = Transcription()
    own = needs_own_normalizer(language, (clip.transcript for clip in clips))
    units = spoken_units if own else partial(normalize, processor.tokenizer)
    for clip in clips:
        advance(len(found.words), len(clips))
        try:
            heard = transcribe(model, processor, clip, language)
        except _BrokenError as error:
            heard, found.broken = "", str(error)
        spoken, words = (units(text, language) for text in (clip.transcript, heard))
        found.errors.append(word_errors(spoken, words))
        found.words.append(len(spoken))
        # One clip on which a sound model repeats itself must not end its trial.
        capped = Transcription(list(map(min, found.errors, found.words)), found.words)
        if found.broken or (reference and len(found.words) >= _FIRST_CLIPS and _collapsed(capped, reference)):
            break
    return found


def _collapsed(found: Transcription, reference: Transcription) -> bool:
    return found.wer() >= max(COLLAPSE_WER, reference.wer(len(found.words)) + COLLAPSE_GAP)


def record(into: Measurement, found: Transcription, reference: Transcription) -> None:
    """Fills in a row's speech columns."""
    into.wer, into.eval_samples = found.wer(), len(found.words)
    into.clip_errors, into.clip_words = list(found.errors), list(found.words)
    if found.broken or _collapsed(found, reference):
        against = (
            f"WER is {found.wer():.3g}, against the unquantized model's {reference.wer(len(found.words)):.3g}"
        )
        into.status, into.error = "collapsed", found.broken or against
