import pytest

from quant.config.catalog import BUILT_IN
from quant.testing import CHECKS, check_method

CALIBRATED = {"weighted": True, "rounding": "gptq"}
METHODS = [
    {"method": "woq", "bits": 2},
    {"method": "woq", "bits": 8},
    {"method": "woq", "bits": 5, "group_size": 32, "symmetric": False, "clip": 0.001},
    {"method": "woq", "bits": 4, **CALIBRATED, "column_scales": True, "sequential": True},
    {"method": "woq", "target_bits": 4.5},
    {"method": "comb", "bits": 4, "function": "asinh"},
    {"method": "comb", "bits": 8, "function": "log(sin)", "params": "rnd_naive_t", "group_size": 64},
    {"method": "comb", "bits": 3, "function": "tanh", **CALIBRATED, "column_scales": True},
    {"method": "ao_woq", "bits": 4},
    {"method": "ao_woq", "bits": 8},
    {"method": "ao_woq", "bits": 8, "group_size": 32},
    {"method": "hqq", "bits": 4},
    {"method": "nf4", "bits": 4},
    {"method": "fp8", "bits": 8},
    {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False},
    {"method": "awq", "bits": 4, "column_scales": True},
    {"method": "fp8", "rounding": "gptq"},
    {"method": "nvfp4"},
    {"method": "mxfp4", **CALIBRATED},
]
SLOW_METHODS = [{"method": "comb", "bits": 4, "function": "auto", **CALIBRATED, "sequential": True}]


def label(settings):
    return "-".join(name if value is True else str(value) for name, value in settings.items() if value)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "settings", [*METHODS, *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW_METHODS)], ids=label
)
def test_contract(settings, check, device):
    check_method(only=check, device=device, **settings)


def test_every_method_that_quantizes_is_under_the_contract():
    # The others need files of their own, and have tests of their own.
    others = {"base", "gguf", "llama_quantize", "imatrix", "checkpoint", "mlx", "mlx_convert"}
    assert {settings["method"] for settings in METHODS} == BUILT_IN.keys() - others
