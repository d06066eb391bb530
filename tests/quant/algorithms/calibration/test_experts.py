"""Experts that are worked on together get what each would get alone, and borrow only what they lack."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.auto.effort import EFFORTS
from orchestrator.auto.proposal import _for_layers
from quant.algorithms.calibration import experts, routing
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.gptq import FIRST_ROWS, HessianFactor
from quant.algorithms.shrinkage import factor_for
from quant.config import LayerSelection, MethodConfig
from quant.formats.gguf import GGUF_FORMATS
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job, method_class
from quant.methods.steps.harms import harms
from quant.methods.whole_file import Candidate, WholeFileMethod
from quant.methods.woq import Woq
from quant.methods.work import Work
from quant.models.layers import Layer, find_layers
from quant.models.original import Original
from quant.runtime.pipeline import quantize_layers
from tests.tiny import tiny_config

CPU = torch.device("cpu")
IDS = torch.randint(3, 256, (5, 48), generator=torch.Generator().manual_seed(0))
GPTQ = {"bits": 3, "group_size": 32, "rounding": "gptq"}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Blocks(WholeFileMethod):
    def candidates(self, layer):
        return {name: Candidate(GGUF_FORMATS.get(name), 1) for name in ("Q3_K", "IQ3_XXS", "F16")}


def method_of(cls=None, **settings):
    config = MethodConfig(**settings)
    return (cls or method_class(config))(config, CPU, torch.float32)


def original_of(arch="mixtral"):
    torch.manual_seed(0)
    sizes = {"num_local_experts": 8, "num_hidden_layers": 1, "intermediate_size": 32}
    model = AutoModelForCausalLM.from_config(tiny_config(arch, initializer_range=0.15, **sizes)).eval()
    return Original(model, torch.float32, torch.float32, CPU)


def problem(count=5, rows=12, columns=256):
    """The last expert's held-out inputs are like none that its Hessian saw."""
    generator = torch.Generator().manual_seed(0)
    weights, mixes, x = (
        torch.randn(count, *shape, generator=generator)
        for shape in ((rows, columns), (24, columns), (400, 24))
    )
    noise = torch.randn(count, 400, columns, generator=generator)
    x = (x @ mixes + noise * torch.arange(1.0, count + 1)[:, None, None]) * mixes[:, :1].exp()
    held_out = x[:, 300:].clone()
    held_out[-1] = noise[-1, 300:]
    layers = [Layer(f"w.{n}", "w", "experts", rows, columns, expert=n) for n in range(count)]
    return (
        layers,
        weights * 4.0 ** torch.arange(count)[:, None, None].clamp(max=2),
        x[:, :300].mT @ x[:, :300],
        held_out,
    )


def test_each_expert_gets_its_own_shrinkage_and_factor():
    _, _, hessians, held_out = problem()
    together = factor_for(hessians, held_out)
    for n, hessian in enumerate(hessians):
        alone = factor_for(hessian, held_out[n])
        torch.testing.assert_close(vars(together[n]), vars(alone), rtol=1e-3, atol=1e-4)
    last = together.order[:, -1:]  # nothing makes up for its error
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    added = (together.cost - diagonal).gather(1, last)[:, 0] / diagonal.median(dim=1).values
    assert len(set(added.round(decimals=1).tolist())) > 1


def test_only_the_expert_that_needs_it_is_factored_in_float64():
    good = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    close = next(
        matrix
        for n in range(1, 999)
        for b in [torch.tensor(1 + n / 1000)]
        for matrix in [torch.stack([b * b / 3, b, b, torch.tensor(3.0)]).view(2, 2).flip(0, 1)]
        if torch.linalg.cholesky_ex(matrix.flip(0, 1)).info
        and not torch.linalg.cholesky_ex(matrix.flip(0, 1).double()).info
    )
    both = HessianFactor.of(torch.stack([good, close]), damping=0.0)
    assert torch.equal(both.carry[0], HessianFactor.of(good, 0.0).carry)
    assert both.cost[1, 0].item() == pytest.approx((close.double().det() / close[1, 1]).item(), rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gptq", "bits": 3, "group_size": 48, "symmetric": False, "clip": 0.01, "damping": None},
        {"method": "woq", "weighted": True, "column_scales": True, **GPTQ},
        {"method": "woq", "weighted": True, "column_scales": True, "bits": 3},
        {"method": "awq", **GPTQ},
        {"method": "nvfp4", "weighted": True, "rounding": "gptq"},
        {"method": "fp8", "rounding": "gptq"},
        {"method": "comb", "function": "auto", "column_scales": True, "bits": 3, "rounding": "gptq"},
        {"method": "gguf", "target_mb": 1, "cls": Blocks},
    ],
    ids=lambda settings: settings["method"],
)
def test_together_each_expert_is_stored_as_it_would_be_alone(settings, monkeypatch):
    (layers, weights, hessians, held_out), method = problem(), method_of(**settings)
    method.types = dict(
        zip([each.name for each in layers], ["Q3_K", "F16", "IQ3_XXS", "IQ3_XXS", "Q3_K"], strict=True)
    )
    method.survey(layers, lambda layer: torch.ones(1) * (99 if layer.expert > 1 else 30))
    # Under so little damping, GPTQ harms the last one.
    factor, bits = factor_for(hessians, held_out, 1e-4), method.config.bits or 0
    jobs = [Job(layer, weights[n], bits, hessians[n], factor[n]) for n, layer in enumerate(layers)]
    alone, singles, real = [method.quantize(job) for job in jobs], [], method.quantize
    monkeypatch.setattr(method, "quantize", lambda job: singles.append(job) or real(job))
    for job, ours, theirs in zip(jobs, method.quantize_together(jobs), alone, strict=True):
        assert (ours.function, ours.format_name) == (theirs.function, theirs.format_name)
        assert (ours.restore() - theirs.restore()).norm() <= 0.2 * (theirs.restore() - job.weight).norm()
        assert all(part.untyped_storage().nbytes() == part.nbytes for part in ours.buffers())
    assert len(singles) == isinstance(method, Blocks)  # the one in float16


def test_only_the_expert_that_gptq_harms_is_rounded_plainly():
    (layers, weights, hessians, held_out), method = problem(), method_of(method="woq", **GPTQ)
    factor = factor_for(hessians, held_out, 1e-4)
    jobs = [Job(layers[n], weights[n], 3, hessians[n], factor[n]) for n in (0, 4)]
    same = [
        torch.equal(stored.restore(), method.quantize(Job(job.layer, job.weight, 3)).restore())
        for job, stored in zip(jobs, method.quantize_together(jobs), strict=True)
    ]
    assert same == [False, True]


@pytest.mark.parametrize("overridden", ["quantize", "fit"])
def test_a_plug_in_gets_one_matrix_at_a_time(overridden):
    seen = []

    def watched(self, job, *more):
        seen.append((job.layer, job.weight.shape, job.hessian.shape, job.factor.order.shape))
        return getattr(Woq, overridden)(self, job, *more)

    original, method = (
        original_of(),
        method_of(type("PlugIn", (Woq,), {overridden: watched}), method="woq", **GPTQ),
    )
    quantize_layers(
        original, layers := find_layers(original.model), method, Calibration([{"input_ids": IDS}])
    )
    assert seen == [
        (each, (each.rows, each.columns), (each.columns,) * 2, (each.columns,)) for each in layers
    ]


def test_harms_are_the_same_together_and_one_by_one(monkeypatch):
    original, method = original_of(), method_of(method="woq", target_bits=4, weighted=True, rounding="gptq")
    work = Work(
        original=original, layers=find_layers(original.model), calibration=Calibration([{"input_ids": IDS}])
    )
    together = harms(method, work)
    monkeypatch.setattr(CodebookMethod, "stacks", lambda *_: False)
    for layer, table in harms(method, work).items():
        assert together[layer] == pytest.approx(table, rel=1e-3)


@pytest.mark.parametrize("room", [1, 2_000_000])
def test_an_expert_has_its_own_tokens_and_as_many_of_its_blocks_as_it_lacks(room, monkeypatch):
    monkeypatch.setattr(experts, "_CPU_BATCH_BYTES", room)
    monkeypatch.setattr(routing, "_CALL_TOKENS", 100)
    monkeypatch.setattr(routing, "_CALL_EXPERTS", 3)
    original, calls = original_of(), []
    module = original.model.model.layers[0].mlp.experts
    with module.register_forward_pre_hook(lambda _, args: calls.append(args)):
        original.model(IDS[:4]), original.model(IDS[4:])
    calibration, layers = Calibration([{"input_ids": IDS}]), find_layers(original.model)
    batches = [each for each in calibration.hessians(original, layers) if each[0][0].kind == "experts"]
    assert [len(batch) for batch in batches] == ([1] * 16 if room == 1 else [4, 4, 8])
    lacking = set()
    for layer, found in (each for batch in batches for each in batch):
        more, moments = 0, []
        for x, chosen, _ in calls:
            if "down" in layer.name:
                gate, up = (x @ module.gate_up_proj[layer.expert].T).chunk(2, dim=1)
                x = torch.nn.functional.silu(gate) * up
            own = x[(chosen == layer.expert).any(dim=1)]
            if moments:  # the held-out tokens
                more = max(more * len(x) / 192, 32 - len(own))
            elif more := max(0, layer.columns - len(own)):
                lacking.add(layer)
            moments.append((own.T @ own + more * x.T @ x / len(x)) / (len(own) + more))
        rows = found.factor.held_out
        torch.testing.assert_close([found.hessian, rows.T @ rows], moments, rtol=1e-3, atol=1e-4)
        assert not rows[:FIRST_ROWS].any()
    assert calibration.reach.borrowing == lacking and 0 < len(lacking) < 16


@pytest.mark.parametrize("windows", [1, 5])
def test_experts_that_are_called_in_an_unknown_way_keep_to_their_own_tokens(windows, monkeypatch):
    monkeypatch.setattr(routing.Routing, "see", lambda *_: None)
    original, ids = original_of(), IDS[:windows] % 2 + 3
    layers = find_layers(original.model, LayerSelection(include=("*down_proj",)))
    found = quantize_layers(
        original, layers, method_of(method="woq", **GPTQ), Calibration([{"input_ids": ids}])
    )
    (note,) = found.method.notes
    assert "rounded plainly" in note and "8 layers" not in note


def test_an_idle_expert_borrows_the_mean_sensitivity_and_a_busy_one_keeps_its_own():
    original, ids = original_of(), IDS % 2 + 3
    layers = find_layers(original.model, LayerSelection(include=("*down_proj",)))
    own, borrowed = (
        torch.stack(
            [*Calibration([{"input_ids": ids}], holds_out=new).sensitivities(original, layers, 0).values()]
        )
        for new in (False, True)
    )
    idle, busiest = ~own.flatten(1).any(dim=1), own.sum(dim=(1, 2)).argmax()
    assert idle.any()
    for found, expected in ((borrowed[idle], own.mean(dim=0)), (borrowed[busiest], own[busiest])):
        assert (found - expected).norm(dim=-1).max() < 0.05 * expected.norm()


def test_no_hessian_of_an_expert_goes_to_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    original, method = original_of(), method_of(method="woq", **GPTQ)
    quantize_layers(original, find_layers(original.model), method, Calibration([{"input_ids": IDS}], "key"))
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2  # attention's two inputs


@pytest.mark.parametrize(("effort", "tokens"), [("low", 8192), ("medium", 32768), ("high", 131072)])
def test_auto_calibrates_on_more_tokens_when_each_expert_sees_a_sixteenth(effort, tokens):
    sizes = {"num_local_experts": 32, "num_experts_per_tok": 2, "hidden_size": 2048, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("mixtral", **sizes))
    found = _for_layers(EFFORTS[effort], SimpleNamespace(model=model, layers=find_layers(model)))
    assert found.calibration_windows * found.window == tokens
