import io
import math

import numpy as np
import pytest
import soundfile
from transformers import AutoProcessor, WhisperForConditionalGeneration

from quant.config.measurement import Measurement
from quant.data import Clip
from quant.errors import InputError
from quant.metrics import speech


@pytest.fixture
def whisper(whisper_dir):
    return WhisperForConditionalGeneration.from_pretrained(whisper_dir), AutoProcessor.from_pretrained(
        whisper_dir
    )


def clip(seconds, transcript="one small step"):
    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(0).normal(0, 0.1, int(16000 * seconds)), 16000, format="wav")
    return Clip("noise.wav", file.getvalue(), transcript)


@pytest.mark.parametrize(
    ("reference", "heard", "errors"),
    [
        ("SIXTY MILES", " 60 miles.", 0),
        ("MISTER HALE", "Mr. Hale", 0),
        ("the cat sat down", "a cat down there", 3),
        ("the cat sat", "", 3),
        ("", "some words", 2),
    ],
)
def test_word_errors_are_counted_after_normalizing(whisper, reference, heard, errors):
    words = [speech.normalize(whisper[1].tokenizer, text, "en") for text in (reference, heard)]
    assert speech.word_errors(*words) == errors


def test_wer_is_over_the_corpus_not_a_mean_of_clips():
    row, found = Measurement(), speech.Transcription([1, 0], [1, 9])
    speech.record(row, found, found)
    assert (row.wer, row.status) == (0.1, "ok")


def test_a_babbling_model_is_stopped_after_its_first_clips(whisper):
    row, reference = Measurement(), speech.Transcription([0] * 10, [3] * 10)
    speech.record(row, speech.score(*whisper, [clip(0.2)] * 10, "en", reference), reference)
    assert (row.status, row.eval_samples) == ("collapsed", 4)
    assert row.wer >= 1


def test_output_that_is_not_finite_collapses_at_once(whisper):
    whisper[0].model.decoder.layer_norm.weight.data[0] = math.nan
    found = speech.score(*whisper, [clip(1)] * 3, "en")
    assert (found.broken, found.errors) == ("the output is not finite", [3])


def test_a_broken_model_does_not_crawl_through_a_long_clip_without_end(whisper):
    model, processor = whisper
    first = model.generation_config.no_timestamps_token_id + 1
    script = iter([first, 70, first + 1, first + 1, model.config.eos_token_id] * 10_000)  # 0.02 s a pass

    def scripted(_, args, logits):
        logits[..., next(script)] = 1e4

    model.proj_out.register_forward_hook(scripted)
    assert "does not get to the end" in speech.score(model, processor, [clip(40)], "en").broken


def test_an_unknown_language_is_refused(whisper):
    assert speech.language_options(whisper[0].generation_config, "English")["language"] == "en"
    with pytest.raises(InputError, match="'klingon'"):
        speech.language_options(whisper[0].generation_config, "klingon")


@pytest.mark.parametrize(
    ("language", "spoken", "heard", "counts"),
    [("zh", "我们去公园", "我们去公元。", (1, 5)), ("hi", "मेरा नाम", "मेरी नाम", (1, 2))],
)
def test_errors_are_counted_in_the_languages_own_units(whisper, monkeypatch, language, spoken, heard, counts):
    monkeypatch.setattr(speech, "transcribe", lambda *_: heard)
    found = speech.score(*whisper, [clip(0.1, spoken)], language)
    assert (*found.errors, *found.words) == counts
