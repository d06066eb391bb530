"""Figures from plain transformers loops in float32, on real models."""

import io

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant.config import DatasetConfig, ModelConfig
from quant.data import Clip, load_data
from quant.metrics import speech
from quant.models.loading import load_preprocessor, load_weights
from quant.models.sources import fetch_model, resolve_model
from quant.runtime.session import Session
from tests.tiny import tiny_trial

SMOL, DISTIL, WHISPER = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "openai/whisper-tiny"
PROTOCOL = {"window": 512, "max_tokens": 4096}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def session():
    return Session("cpu")


@pytest.fixture
def wikitext(shared):
    return shared / "data/wikitext-2/test.parquet"


@pytest.mark.parametrize(
    ("model", "bits", "perplexity", "accuracy", "kl"),
    [
        (DISTIL, None, 54.553, 0.3072, 0),
        pytest.param(SMOL, None, 20.846, 0.4183, 0, marks=slow),
        pytest.param(SMOL, 8, 20.936, 0.4181, 0.0049, marks=slow),
        pytest.param(SMOL, 6, 22.055, 0.4136, 0.0543, marks=slow),
        (SMOL, 4, 39.632, 0.3361, 0.642),
    ],
)
def test_language(session, wikitext, model, bits, perplexity, accuracy, kl):
    row = session.run(
        *tiny_trial(model, wikitext, eval=PROTOCOL, method="woq" if bits else "base", bits=bits)
    )
    assert row.perplexity == pytest.approx(perplexity, rel=5e-3 if bits else 5e-4)
    assert row.accuracy == pytest.approx(accuracy, abs=2e-3 if bits else 2e-4)
    assert row.kl_divergence == pytest.approx(kl, rel=0.02)
    assert row.bits_per_weight <= (bits or 32) + 0.1


def in_dtype(session, model, wikitext, dtype, tokens):
    trial, data, _ = tiny_trial(model, wikitext, eval={"window": 512, "max_tokens": tokens})
    return session.run(trial.model_copy(update={"dtype": dtype}), data)


def test_pythia_in_float16_has_its_float32_perplexity(session, wikitext):
    row = in_dtype(session, "EleutherAI/pythia-70m", wikitext, "float16", 1024)
    assert row.perplexity == pytest.approx(54.549, rel=0.01)
    assert 0.001 < row.kl_noise < 0.05


@slow
@torch.no_grad()
def test_distilgpt2_in_bfloat16_is_a_plain_loop_with_float32_logits(session, wikitext):
    model = AutoModelForCausalLM.from_pretrained(DISTIL, dtype=torch.bfloat16)
    text = "\n\n".join(pd.read_parquet(wikitext).text)[:20000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(DISTIL)(text).input_ids[:1024]).view(2, 512)
    logits = model.transformer(ids).last_hidden_state[:, :-1].float() @ model.lm_head.weight.float().T
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).exp().item()
    assert in_dtype(session, DISTIL, wikitext, "bfloat16", 1024).perplexity == pytest.approx(
        expected, rel=0.002
    )


@slow
def test_asinh_nearly_halves_the_kl_of_woq(session, wikitext):
    row = session.run(*tiny_trial(SMOL, wikitext, eval=PROTOCOL, method="comb", function="asinh", bits=4))
    assert row.kl_divergence <= 0.55 * 0.642
    assert row.bits_per_weight <= 4.125


@slow
def test_whisper(session, shared):
    assert session.run(*tiny_trial(WHISPER, shared / "data/librispeech")).wer == pytest.approx(
        0.1545, abs=0.005
    )


@slow
def test_a_clip_over_30_seconds_is_transcribed_whole(shared):
    clips = load_data(DatasetConfig(name="d", path=str(shared / "data/librispeech")), 5).clips
    audio = np.concatenate([soundfile.read(io.BytesIO(clip.audio))[0] for clip in clips])
    assert len(audio) > 45 * 16000
    soundfile.write(file := io.BytesIO(), audio, 16000, format="wav")
    whole = Clip("long.wav", file.getvalue(), " ".join(clip.transcript for clip in clips))
    model = resolve_model(ModelConfig(name="whisper", path=WHISPER))
    loaded, _ = load_weights(model, fetch_model(model), torch.float32)
    assert speech.score(loaded, load_preprocessor(model, fetch_model(model)), [whole], "en").wer() < 0.25
