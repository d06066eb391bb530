"""A rotation, a refinement or a file's budget is added here, with no edit anywhere else."""

from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints

import pytest
import torch
import transformers

from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.gptq import HessianFactor
from quant.config import LayerSelection, MethodConfig, catalog
from quant.errors import UnsupportedError
from quant.formats.base import Format
from quant.methods.contract import method_class
from quant.methods.whole_file import Candidate, WholeFileMethod
from quant.methods.woq import Woq
from quant.models.memory import held_bytes
from quant.models.original import Original
from quant.runtime.pipeline import forecast_layers, quantize_layers

CPU, HEAD = torch.device("cpu"), 32
IDS = torch.randint(99, (16, 32), generator=torch.Generator().manual_seed(0))


class Rotation:
    """Turns each head's values, and turns them back in the layer that reads them."""

    def __init__(self, heads):
        turn = torch.linalg.qr(torch.randn(HEAD, HEAD, generator=torch.Generator().manual_seed(0))).Q
        self.turn = torch.block_diag(*[turn] * heads)

    def applied(self, layer, matrix, turn=None):
        turn = self.turn if turn is None else turn
        if layer.name.endswith("v_proj"):
            return turn @ matrix
        return matrix @ turn.T if layer.name.endswith("o_proj") else matrix

    def undone(self, layer, matrix):
        return self.applied(layer, matrix, self.turn.T)

    def statistics(self, layer, hessian, factor):
        if not layer.name.endswith("o_proj"):
            return hessian, factor
        hessian = self.turn @ hessian @ self.turn.T
        return hessian, HessianFactor.of(hessian)


def rotate(method, work):
    work.transforms.append(Rotation(work.original.model.config.num_attention_heads))


def refit(method, work):
    """Gives each row the scale of least squares for its codes."""
    for layer, stored in work.weights.items():
        codes, parameters = stored.decoded()
        now, wanted = stored.restore(), work.transformed(layer)
        parameters["scale"] *= ((now * wanted).sum(1) / now.square().sum(1))[:, None]
        work.store(layer, stored.with_tensors(stored.format.encode(codes, parameters)))


class Rotated(Woq):
    transform_steps = (rotate,)


class Refitted(Rotated):
    refine_steps = (refit,)


@dataclass(frozen=True)
class Affine(Format):
    @property
    def name(self):
        return f"A{self.bits}"

    def codebook(self):
        return range(2**self.bits)


class AffineFile(WholeFileMethod):
    def candidates(self, layer):
        formats = [Affine(bits, 32, has_offset=True) for bits in (2, 3, 4, 6, 8)]
        return {each.name: Candidate(each, layer.rows * each.row_bytes(layer.columns)) for each in formats}


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    points = EntryPoints(
        EntryPoint(name.lower(), f"{__name__}:{name}", catalog.ENTRY_POINT_GROUP)
        for name in ("Rotated", "Refitted", "AffineFile")
    )
    monkeypatch.setattr(catalog, "entry_points", lambda group: points)
    yield
    catalog.method_info.cache_clear()


@pytest.fixture
def original():
    torch.manual_seed(0)
    sizes = {"hidden_size": 2 * HEAD, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight[:, 3] *= 30
    return Original(model, torch.float32, torch.float32, CPU)


def through(pipeline, original, **settings):
    config = MethodConfig(**settings)
    method = method_class(config)(config, CPU, torch.float32)
    calibration = Calibration([{"input_ids": IDS}]) if config.calibrated else None
    result = pipeline(original, method.select(original.model, LayerSelection()), method, calibration)
    assert method.config is config
    return result


def drift(original, quantized):
    expected = original.model(IDS).logits
    return ((quantized.model(original)(IDS).logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "settings", [{}, {"rounding": "gptq"}, {"rounding": "gptq", "sequential": True}, {"tune": 2}], ids=str
)
def test_a_rotation_changes_the_stored_matrices_and_not_the_output(original, settings):
    quantized = through(quantize_layers, original, method="rotated", bits=8, **settings)
    turned = [
        layer.name[-6:]
        for layer, stored in quantized.weights.items()
        if (stored.restore() - original.weight(layer)).norm() > 0.5 * original.weight(layer).norm()
    ]
    assert turned == ["v_proj", "o_proj"]
    assert drift(original, quantized) < 0.02 and max(quantized.errors.values()) < 1e-3


def test_a_rotation_spreads_an_outlier_and_a_refinement_lowers_every_error(original):
    plain, rotated, refitted = (
        through(quantize_layers, original, method=name, bits=3).errors
        for name in ("woq", "rotated", "refitted")
    )
    (reader,) = (layer for layer in plain if layer.name.endswith("o_proj"))
    assert rotated[reader] < plain[reader]
    assert all(refitted[layer] < rotated[layer] for layer in plain)


def test_candidates_and_their_bytes_are_enough_to_fill_a_budget(original):
    small, large = (
        through(quantize_layers, original, method="affinefile", target_mb=mb) for mb in (0.025, 0.04)
    )
    for quantized, budget in ((small, 25_000), (large, 40_000)):
        size = held_bytes(*quantized.weights.values())
        assert 0.95 * budget < size == quantized.method.file_bytes(quantized.weights) <= budget
    model = small.model(original)
    assert model.get_input_embeddings().stored is model.get_output_embeddings().stored
    assert drift(original, large) < drift(original, small)
    blank, _ = through(forecast_layers, original, method="affinefile", target_mb=0.025)
    assert blank.method.types == small.method.types and len(set(small.method.types.values())) > 1
    # 47,296 weights take 3 bits each in groups of 32 with two 16-bit numbers.
    with pytest.raises(UnsupportedError, match=r"file takes 0\.018 MB"):
        through(quantize_layers, original, method="affinefile", target_mb=0.017)


def test_gptq_rounds_as_woq_does_when_told_to_and_keeps_its_settings(original):
    implied = through(quantize_layers, original, method="gptq", bits=3)
    assert implied.errors == through(quantize_layers, original, method="woq", bits=3, rounding="gptq").errors
