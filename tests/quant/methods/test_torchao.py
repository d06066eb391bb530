"""The methods that torchao implements, against torchao used directly and against their formulas."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_, to_nf4

from quant import quantize
from quant.config import DatasetConfig, EvalConfig, MethodConfig, ModelConfig
from quant.config.trial import make_trial
from quant.data import load_data
from quant.errors import DeviceError, UnsupportedError
from quant.formats import torchao as ao_weights
from quant.formats.torchao import INT4_FUSED_TOKENS, Int4Weight
from quant.models.memory import held_bytes
from quant.models.sources import resolve_model
from quant.packing import pack, unpack
from quant.runtime.session import Session
from tests.quant.formats.kernels.counting import device_work
from tests.tiny import tiny_trial


def layers(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:])).requires_grad_(False)


@pytest.mark.parametrize(
    "method, bits, config, dtype",
    [
        ("ao_woq", 8, Int8WeightOnlyConfig(set_inductor_config=False), torch.float32),
        ("ao_woq", 4, PrototypeInt4WeightOnlyConfig(64, "tinygemm", False), torch.bfloat16),
        ("hqq", 4, PrototypeInt4WeightOnlyConfig(64, "hqq", False), torch.bfloat16),
        ("fp8", 8, Float8WeightOnlyConfig(set_inductor_config=False), torch.float32),
    ],
)
def test_outputs_are_those_of_torchao_itself(method, bits, config, dtype):
    model = layers(128, 192, 32)
    theirs = copy.deepcopy(model).to(dtype)
    quantize_(theirs, config)
    x = torch.randn(3, 128).to(dtype)
    assert torch.equal(quantize(model, method, bits=bits)(x), theirs(x))


def test_nf4_takes_a_shape_that_torchaos_default_refuses():
    model = layers(576, 192)
    with pytest.raises(AssertionError):
        to_nf4(model[0].weight)
    assert torch.equal(
        quantize(model, "nf4")[0].weight, to_nf4(model[0].weight, 64, 64).get_original_weight()
    )


def test_int4_restores_to_the_nearest_of_16_levels_between_each_groups_ends():
    model = layers(64, 21)
    stored = quantize(model, "ao_woq", bits=4, group_size=32)[0].stored
    groups = model[0].weight.view(21, 2, 32)
    step = (groups.amax(-1) - groups.amin(-1))[..., None] / 15
    assert (
        (stored.restore().view_as(groups) - groups).abs() <= 0.7 * step
    ).all()  # half, and bfloat16's rounding


def times_the_identity(stored, numbers):
    """The matrix that torch's own kernel multiplies by, with these scales and zeros."""
    shape = stored.rows, stored.columns, 4, stored.group_size
    tensor = Int4Weight(*shape, qdata=stored.qdata, scale_and_zero=numbers.contiguous()).wrap(torch.bfloat16)
    return nn.functional.linear(
        torch.eye(stored.columns, dtype=torch.bfloat16, device=numbers.device), tensor
    ).T


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("columns, rows", [(32, 1), (96, 40), (128, 64), (64, 150), (1152, 229)])
def test_int4_codes_are_those_that_torchs_kernel_reads(device, columns, rows):
    stored = quantize(layers(columns, rows).to(device), "ao_woq", bits=4, group_size=32)[0].stored
    numbers, parts = stored.scale_and_zero, stored.portable()
    codes = times_the_identity(stored, numbers.new_tensor([1, 0]).expand_as(numbers)) + 8
    assert torch.equal(unpack(parts["codes"], 4, columns), codes.to(torch.uint8))
    assert torch.equal(Int4Weight.from_portable(rows, columns, 4, 32, **parts).restore(), stored.restore())
    theirs = times_the_identity(stored, numbers)
    torch.testing.assert_close(stored.restore_as(torch.bfloat16), theirs, rtol=2**-7, atol=0)


@pytest.mark.gpu
def test_int4_gives_long_and_short_inputs_the_same_product():
    layer = quantize(layers(1152, 229).cuda(), "ao_woq", bits=4)[0]
    x = torch.randn(2, INT4_FUSED_TOKENS, 1152, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(layer(x), torch.stack([layer(part) for part in x]), rtol=0.02, atol=0.01)


def test_an_int4_layout_that_mixes_bands_is_refused(monkeypatch):
    packed = ao_weights._int4_packed
    monkeypatch.setattr(ao_weights, "_int4_packed", lambda codes: packed(codes.flip(0)))
    with pytest.raises(DeviceError, match="cannot be read back"):
        ao_weights._int4_places.__wrapped__(64, 32, torch.device("cpu"))


def test_off_the_cpu_int4_is_restored_in_one_launch_for_long_inputs():
    pytest.importorskip("triton")
    codes = pack(torch.empty(1000, 4160, dtype=torch.uint8, device="meta"), 4)
    numbers = torch.empty(65, 1000, 2, dtype=torch.bfloat16, device="meta")
    stored = Int4Weight.from_portable(1000, 4160, 4, 64, codes=codes, scale_and_zero=numbers)
    x = numbers.new_empty(INT4_FUSED_TOKENS + 1, 4160)
    assert stored.portable()["codes"].shape == codes.shape  # learns the layout
    with device_work() as work:
        assert stored(x).shape == (len(x), 1000)
        assert stored.restore().shape == (1000, 4160)
    assert work == ["new_empty", "shuffled_kernel", "mm", "new_empty", "shuffled_kernel"]


def test_int4_that_was_moved_to_another_device_is_refused():
    stored = quantize(layers(64, 16), "ao_woq", bits=4)[0].stored.to("meta")
    for use in (stored.restore, stored.portable, lambda: stored(torch.empty(1, 64, device="meta"))):
        with pytest.raises(DeviceError, match="instead of moving it"):
            use()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_int8_does_not_overflow_float16_off_the_cpu(device):
    class OffTheCpu(torch.Tensor):
        is_cpu = False

    stored = quantize(layers(64, 16).half().to(device), "ao_woq", bits=8)[0].stored
    x = torch.full((1, 64), 2000, dtype=torch.float16, device=device)
    out = stored(x.as_subclass(OffTheCpu)).as_subclass(torch.Tensor)
    torch.testing.assert_close(out.float(), x.float() @ stored.restore().T, rtol=2e-3, atol=2)


@pytest.mark.parametrize("widths, size", [((256, 128, 16), 128), ((256, 192, 16), 64), ((96, 256, 16), 32)])
def test_int4_takes_the_largest_group_that_divides_every_width(widths, size):
    for layer in quantize(layers(*widths), "ao_woq", bits=4):
        assert 8 * held_bytes(layer.stored) / (layer.in_features * layer.out_features) == 4 + 32 / size


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"bits": 4, "group_size": 128}, "groups of 128 divide.*unquantized: 1$"),
        ({"bits": 8, "group_size": 128}, "groups of 128 divide.*unquantized: 1$"),
        ({"bits": 4, "group_size": 16}, "takes groups of 32, 64, 128, not 16"),
    ],
)
def test_what_torchao_would_pass_over_is_named(settings, message):
    with pytest.raises(UnsupportedError, match=message):
        quantize(layers(128, 192, 16), "ao_woq", **settings)


@pytest.mark.parametrize("method, bits", [("ao_woq", 4), ("ao_woq", 8), ("nf4", 4), ("fp8", 8)])
def test_casting_the_model_spares_the_stored_weights(method, bits):
    model = quantize(layers(64, 16), method, bits=bits)
    before = model[0].stored.restore()
    assert model.half()(torch.ones(1, 64).half()).dtype == torch.float16
    assert torch.equal(model[0].stored.restore(), before)


def test_the_row_says_what_torchao_did(gpt2_dir, text_file):
    row = Session("cpu").run(*tiny_trial(gpt2_dir, text_file, method="ao_woq", bits=4))
    assert (row.status, row.group_size, row.bits_per_weight) == ("ok", 64, 4.5)
    assert (row.compute_dtype, row.kernel) == ("bfloat16", "torchao-int4")
    total = transformers.AutoModelForCausalLM.from_pretrained(gpt2_dir).num_parameters()
    quantized = 2 * 12 * 64 * 64
    assert row.model_size_mb == pytest.approx((quantized * 4.5 / 8 + (total - quantized) * 2) / 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("method, kl, perplexity", [("ao_woq", 0.334, 30.25), ("hqq", 0.250, 27.48)])
def test_smollm2_scores_as_under_torchao_itself(shared, method, kl, perplexity):
    dataset = DatasetConfig(name="wikitext", path=str(shared / "data/wikitext-2/test.parquet"))
    data = load_data(dataset)
    trial = make_trial(
        resolve_model(ModelConfig(name="smol", path="HuggingFaceTB/SmolLM2-135M")),
        dataset,
        data.fingerprint,
        MethodConfig(method=method, bits=4),
        device="cpu",
        eval=EvalConfig(window=512, max_tokens=4096),
    )
    row = Session("cpu").run(trial, data)
    assert (row.group_size, row.bits_per_weight) == (64, 4.5)
    assert row.kl_divergence == pytest.approx(kl, rel=0.03)
    assert row.perplexity == pytest.approx(perplexity, rel=0.015)
