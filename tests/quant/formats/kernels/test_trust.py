"""A Triton kernel is checked on its first use. Here the real ones are made wrong, and run under the interpreter."""

import importlib.util
import inspect
import logging

import pytest
import torch

from quant.algorithms.gptq import HessianFactor
from quant.errors import DeviceError
from quant.formats.kernels import trust
from quant.formats.uniform import UniformFormat
from quant.packing import pack
from tests.pretend_cuda import pretend_cuda
from tests.quant.formats.kernels.interpreter import INTERPRETING, passed_under_the_interpreter
from tests.quant.formats.kernels.weights import random_weight
from tests.tiny import tiny_trial

pytest.importorskip("triton")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def restoring(device):
    return random_weight(9, 64, 8).to(device).restore_as(torch.float16)


def decoding(device):
    return random_weight(5, 64, 4).to(device)(normal(1, 64).to(device))


def rounding(device):
    weight, inputs, format = normal(4, 8).to(device), normal(16, 8).to(device), UniformFormat(2)
    levels = format.levels(format.covering(*weight[:, None].aminmax(dim=-1)))
    return HessianFactor.of(inputs.T @ inputs).round(weight, levels, 8)


def int4(device):
    from quant.formats.torchao import Int4Weight

    codes, numbers = pack((normal(16, 64) * 99).long().byte() % 16, 4), normal(2, 16, 2).bfloat16()
    return Int4Weight.from_portable(
        16, 64, 4, 32, codes=codes.to(device), scale_and_zero=numbers.to(device)
    ).restore()


# Each has the module that launches the kernel, the kernel, and a small slip in its source.
SLIPS = {
    restoring: ("", "packed_kernel", "(2 ** (BITS - 1) + _MAGIC)", "(2 ** (BITS - 1) - 1 + _MAGIC)"),
    decoding: ("", "four_bit_kernel", "5 if PLACE == 6 else 0", "5 if PLACE == 6 else 6"),
    rounding: (".rounding", "rounding_kernel", "place > midpoint", "place >= midpoint"),
    int4: (".shuffled", "shuffled_kernel", "(place & 1) * 4", "(1 - (place & 1)) * 4"),
}


def spoil(use, monkeypatch, folder, wrong=None):
    launcher, name, right, slip = SLIPS[use]
    launcher = importlib.import_module(f"quant.formats.kernels.gpu{launcher}")
    source = inspect.getsource(inspect.getmodule(getattr(launcher, name).fn))
    assert right in source
    (path := folder / "spoilt.py").write_text(source.replace(right, wrong or slip))
    spec = importlib.util.spec_from_file_location("spoilt", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(launcher, name, getattr(module, name))


def on_the_device(use):
    with pretend_cuda(), trust.noting(notes := {}):
        return use("cuda").cpu(), " ".join(notes.values())


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_the_checks_pass_under_the_interpreter():
    assert passed_under_the_interpreter(__file__, "real_kernel") == len(SLIPS) + 1


@pytest.mark.skipif(not INTERPRETING, reason="it is run under the interpreter")
@pytest.mark.parametrize("use", SLIPS)
def test_a_real_kernel_is_trusted_until_it_is_made_wrong(use, monkeypatch, tmp_path):
    expected, (found, notes) = use("cpu"), on_the_device(use)
    assert notes == ""
    torch.testing.assert_close(found, expected)
    spoil(use, monkeypatch, tmp_path)
    found, notes = on_the_device(use)
    assert "The plain path ran" in notes and "gives wrong values" in notes
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(not INTERPRETING, reason="it is run under the interpreter")
def test_a_real_kernel_that_does_not_compile(monkeypatch, tmp_path):
    spoil(restoring, monkeypatch, tmp_path, "tl.no_such_function()")
    found, notes = on_the_device(restoring)
    assert "restoring does not compile or run" in notes and "no_such_function" in notes
    assert torch.equal(found, restoring("cpu"))


@pytest.fixture
def stand_ins(monkeypatch):
    from tests.pretend_cuda import kernels

    monkeypatch.setattr(kernels, "STAND_INS", dict(kernels.STAND_INS))
    return kernels.STAND_INS


def test_a_variant_is_checked_once_and_a_forced_kernel_that_fails_is_an_error(stand_ins):
    launches, right = [], stand_ins["packed_kernel"]
    stand_ins["packed_kernel"] = lambda given: (launches.append(given.BITS), right(given))
    with pretend_cuda():
        for bits, seed in ((3, 0), (3, 1), (5, 0)):
            random_weight(4, 8, bits, seed=seed).cuda().restore()
        assert launches == [3, 3, 3, 5, 5]
        stand_ins["packed_kernel"] = lambda given: given.out.fill_(torch.nan)
        weight = random_weight(4, 8, 6).cuda()
        weight.kernel_choice = "triton"
        with pytest.raises(DeviceError, match=r"restoring gives wrong values \(32 of 32"):
            weight.restore()


def test_lack_of_memory_is_not_held_against_a_kernel():
    def exhausted():
        raise torch.OutOfMemoryError

    with pretend_cuda():
        with pytest.raises(torch.OutOfMemoryError):
            trust.fault("any", torch.device("cuda"), 0, exhausted)
        assert trust.fault("any", torch.device("cuda"), 0, lambda: None) is None


def test_each_row_that_took_the_plain_path_says_so(
    stand_ins, llama_dir, text_file, calibration_file, caplog, monkeypatch
):
    from quant.runtime.session import Session

    monkeypatch.setattr("quant.metrics.latency.STEPS", 3)
    monkeypatch.setenv("QUANTSWEEP_WEIGHTS_GB", "0")  # the kernels change here, and the machine does not

    def arguments(**settings):
        given = {"window": 16, "max_tokens": 64}
        return tiny_trial(llama_dir, text_file, calibration_file, "cuda", given, bits=4, **settings)

    trial, data, calibration = arguments(method="gptq")
    with pretend_cuda():
        healthy = Session("cuda").run(trial, data, calibration)
    stand_ins["rounding_kernel"] = lambda given: given.codes.zero_()
    stand_ins["four_bit_kernel"] = lambda given: 1 / 0
    with pretend_cuda(), caplog.at_level(logging.WARNING, "quant"):
        session = Session("cuda")
        session.race(trial, calibration, 0, 1, calibration)  # it is rounded here, and kept
        first, later = session.run(trial, data, calibration), session.run(*arguments(method="woq"))
    assert (healthy.kernel, first.kernel, first.kl_divergence) == ("triton", "plain", healthy.kl_divergence)
    for row in (healthy, first, later):
        assert (row.notes or "").count("GPTQ rounding gives wrong values") == (row is first)
        assert (row.notes or "").count("decoding does not compile or run") == (row is not healthy)
    assert caplog.text.count("The plain path ran") == 2
