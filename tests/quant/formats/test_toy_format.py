"""A new format in one file gets the shared algorithms, with no edit anywhere else."""

from importlib.metadata import EntryPoint, EntryPoints

import pytest
import torch

from quant.config import catalog
from quant.formats.base import Format
from quant.methods.codebook import CodebookMethod
from quant.runtime.session import Session
from quant.testing import check_method
from tests.tiny import tiny_trial


class Squares(Format):
    """Sign and magnitude, so the codebook does not ascend, and lopsided, so scales take either sign."""

    def codebook(self):
        half = 2 ** (self.bits - 1)
        return [n**1.25 for n in range(half)] + [-((n + 1) ** 1.25) for n in range(half)]


class Toy(CodebookMethod):
    supported_bits = (3, 4, 6)

    def formats(self, layer, bits):
        return [Squares(bits, group_size=32)]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    points = EntryPoints([EntryPoint("toy", f"{__name__}:Toy", catalog.ENTRY_POINT_GROUP)])
    monkeypatch.setattr(catalog, "entry_points", lambda group: points)
    yield
    catalog.method_info.cache_clear()


@pytest.fixture
def run(llama_dir, text_file, calibration_file):
    session = Session("cpu")
    return lambda **settings: session.run(
        *tiny_trial(llama_dir, text_file, calibration_file, method="toy", **settings)
    )


def test_weighted_fitting_and_gptq_rounding_each_lower_its_kl(run):
    rows = [run(bits=3), run(bits=3, weighted=True), run(bits=3, weighted=True, rounding="gptq")]
    assert [row.bits_per_weight for row in rows] == [3.5] * 3
    assert rows[0].kl_divergence > 1.1 * rows[1].kl_divergence > 1.2 * rows[2].kl_divergence > 0


def test_mixed_widths_fill_the_budget_and_beat_one_width(run):
    mixed, even = run(target_bits=4.5), run(bits=4)
    assert {layer["bits"] for layer in mixed.layer_errors} == {3, 4, 6}
    assert 4.45 < mixed.bits_per_weight <= even.bits_per_weight == 4.5
    assert mixed.kl_divergence < even.kl_divergence


def test_its_scales_take_both_signs():
    weight = torch.randn(8, 4, 32, generator=torch.Generator().manual_seed(0))
    assert set(
        Squares(4, 32).covering(weight.amin(-1), weight.amax(-1))["scale"].sign().flatten().tolist()
    ) == {-1, 1}


@pytest.mark.parametrize("settings", [{}, {"weighted": True, "rounding": "gptq"}])
def test_it_keeps_the_contract(settings):
    check_method("toy", bits=4, **settings)
