import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from quant import quantize
from quant.config.measurement import Measurement
from quant.metrics import language
from tests.tiny import tiny_config

WINDOWS = torch.randint(3, 256, (7, 48), generator=torch.Generator().manual_seed(0))


def build(arch="llama", **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(arch, **config)).eval()


def logits(model):
    if model.dtype == torch.float32:
        return model(WINDOWS).logits
    return model.model(WINDOWS).last_hidden_state.double() @ model.lm_head.weight.double().T


def measure(model, base):
    row, reference = Measurement(), language.run_reference(base, WINDOWS)
    language.record(row, language.score(model, reference, base.lm_head), reference)
    return row


@pytest.mark.parametrize(
    ("arch", "dtype", "layers"),
    [
        ("llama", torch.float32, None),
        ("phi", torch.float32, None),  # a head with a bias
        ("gemma2", torch.float32, None),  # logits capped behind the head
        ("llama", torch.float32, {"include": ["*", "lm_head"]}),
        ("llama", torch.bfloat16, None),
        ("llama", torch.float16, {"include": ["*", "lm_head"]}),
    ],
)
def test_scores_equal_a_plain_loop_over_full_logits(arch, dtype, layers):
    base = build(arch).to(dtype)
    model = quantize(base, "woq", bits=4, layers=layers)
    with torch.no_grad():
        log_p, log_q = (logits(m)[:, :-1].double().log_softmax(dim=-1) for m in (base, model))
    targets = WINDOWS[:, 1:]
    base_loss, loss = (-x.gather(-1, targets[..., None]).mean(dim=(1, 2)) for x in (log_p, log_q))
    close = 1e-5 if dtype == torch.float32 else 1e-3

    row = measure(model, base)
    assert (row.status, row.eval_tokens) == ("ok", 7 * 48)
    assert row.perplexity == pytest.approx(loss.mean().exp().item(), rel=close)
    assert row.window_nll == pytest.approx(loss.tolist(), rel=close)
    assert row.kl_divergence == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), rel=5e-3)
    assert row.accuracy == (log_q.argmax(-1) == targets).double().mean().item()
    assert row.top1_agreement == pytest.approx(
        (log_q.argmax(-1) == log_p.argmax(-1)).double().mean().item(), abs=10 * close
    )
    delta = loss.mean().exp() - base_loss.mean().exp()
    assert row.perplexity_delta == pytest.approx(delta.item(), abs=300 * close)

    left_out = [(loss.sum() - loss) / 6, (base_loss.sum() - base_loss) / 6]
    jackknife = ((left_out[0].exp() - left_out[1].exp()).var(correction=0) * 6).sqrt()
    assert row.perplexity_delta_stderr == pytest.approx(jackknife.item(), rel=0.05)


def test_the_tail_of_kl_and_kl_by_position_equal_a_plain_loop():
    model = quantize(base := build(), "woq", bits=3)
    with torch.no_grad():
        log_p, log_q = (logits(m).double().log_softmax(dim=-1) for m in (base, model))
    bands = {}
    for p, q in zip(log_p, log_q, strict=True):
        for context in range(1, 48):
            kl = (p[context - 1].exp() * (p[context - 1] - q[context - 1])).sum().item()
            bands.setdefault(int(math.log2(context)), []).append(kl)
    row = measure(model, base)
    assert row.position_kl == pytest.approx([np.mean(band) for band in bands.values()], rel=1e-3)
    assert row.kl_p99 == pytest.approx(np.percentile(np.concatenate(list(bands.values())), 99), rel=1e-3)


@pytest.mark.parametrize("arch", ["phi", "gemma2"])
def test_logits_are_never_rounded_to_16_bits(arch):
    """Near 1000, bfloat16 has steps of 4. Adding a constant to all logits, or capping them, must lose nothing."""
    model = build(arch, final_logit_softcapping=1e6).bfloat16()
    before = measure(model, model).perplexity
    model.lm_head.bias = torch.nn.Parameter(torch.full((256,), 1000.0).bfloat16())
    assert measure(model, model).perplexity == pytest.approx(before, rel=1e-4)


def test_uniform_logits_give_the_vocabulary_size():
    model = build(tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    assert measure(model, model).perplexity == pytest.approx(256, rel=1e-6)


@pytest.mark.parametrize("arch", ["llama", "gemma2"])
def test_a_model_against_itself_has_no_divergence(arch):
    row = measure(model := build(arch), model)
    assert (row.kl_divergence, row.perplexity_delta, row.top1_agreement) == (0, 0, 1)


def test_a_collapsed_model_stops_early_with_its_own_true_numbers():
    broken = build()
    broken.model.norm.weight.data *= 200
    with torch.no_grad():
        loss = broken(WINDOWS[:2], labels=WINDOWS[:2]).loss.item()
    row = measure(broken, build())
    assert (row.status, row.eval_tokens) == ("collapsed", 2 * 48)
    assert math.log(row.perplexity) == pytest.approx(loss, rel=1e-5)


def test_output_that_is_not_finite_never_looks_good():
    broken = build()
    broken.model.layers[0].mlp.up_proj.weight.data[0, 0] = math.nan
    row = measure(broken, build())
    assert (row.status, row.perplexity, row.kl_divergence, row.accuracy) == (
        "collapsed",
        math.inf,
        math.inf,
        0,
    )
    assert (row.kl_p99, row.position_kl) == (math.inf, [math.inf] * 6)
