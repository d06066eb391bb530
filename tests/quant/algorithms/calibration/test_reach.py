import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.calibration.statistics import hessians
from quant.algorithms.calibration.stream import Stream
from quant.config import MethodConfig
from quant.methods.contract import method_class
from quant.models.layers import find_layers
from quant.models.original import Original
from quant.runtime.pipeline import quantize_layers
from tests.tiny import tiny_config

CPU = torch.device("cpu")
NARROW = torch.tensor([3, 4, 5, 6]).repeat(2, 16)
BROAD = torch.randint(3, 256, (4, 64), generator=torch.Generator().manual_seed(0))


def build(arch, **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(arch, initializer_range=0.15, **config)).eval()


def quantized(model, ids=None, key=None, holds_out=True, **settings):
    config = MethodConfig(method="woq", **settings)
    original = Original(model, torch.float32, torch.float32, CPU)
    data = None if ids is None else Calibration([{"input_ids": ids}], key, holds_out=holds_out)
    result = quantize_layers(
        original, find_layers(model), method_class(config)(config, CPU, torch.float32), data
    )
    return result, result.model(original)


@torch.no_grad()
def rare_experts(model, ids):
    """The first block's expert matrices that get fewer than an eighth of the tokens, by the router's own choice."""
    block, picks = model.model.layers[0], []
    llama4 = hasattr(block, "feed_forward")
    router = block.feed_forward.router if llama4 else block.mlp.experts
    pick = (lambda _, args, out: out[1].topk(2).indices) if llama4 else (lambda _, args, out: args[1])
    with router.register_forward_hook(lambda *call: picks.append(pick(*call))):
        model(ids)
    counts = picks[0].flatten().bincount(minlength=16)
    experts = [
        layer for layer in find_layers(model) if layer.kind == "experts" and ".layers.0." in layer.name
    ]
    return [layer for layer in experts if counts[layer.expert] < ids.numel() / 8]


@torch.no_grad()
def kl(model, other):
    log_p, log_q = (m(BROAD).logits.log_softmax(dim=-1) for m in (model, other))
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean().item()


@pytest.mark.parametrize(
    ("arch", "more"),
    [("mixtral", {}), ("mixtral", {"sequential": True}), ("gpt_oss", {"tune": 4}), ("llama4", {})],
)
def test_rows_that_held_nothing_out_round_idle_and_rare_experts_plainly(arch, more):
    model = build(arch, num_local_experts=16, num_hidden_layers=1, intermediate_size=32)
    settings = dict(bits=4, symmetric=False)
    plain, _ = quantized(model, **settings)
    found, _ = quantized(model, NARROW, holds_out=False, rounding="gptq", damping=0.01, **settings, **more)
    same = [
        layer
        for layer, w in found.weights.items()
        if torch.equal(w.restore(), plain.weights[layer].restore())
    ]
    if "sequential" not in more:  # behind quantized attention, a few tokens are routed otherwise
        assert same == rare_experts(model, NARROW)
    assert same
    assert f"hardly reached {len(same)} layers ({same[0].name}, " in found.method.notes[0]


@pytest.mark.parametrize(
    ("arch", "more"),
    [("mixtral", {}), ("mixtral", {"sequential": True}), ("gpt_oss", {"tune": 2}), ("llama4", {})],
)
@torch.no_grad()
def test_borrowing_beats_plain_rounding_on_the_tokens_that_other_text_gives_a_rare_expert(arch, more):
    model = build(arch, num_local_experts=16, num_hidden_layers=1, intermediate_size=32)
    # Tokens vary in few directions, as a trained model's do, and the router all but shuns the first experts.
    table, block = model.get_input_embeddings().weight, model.model.layers[0]
    table.copy_(torch.randn(len(table), 8) @ torch.randn(8, table.shape[1]) + 0.5 * torch.randn_like(table))
    table[:, 0], table[200:, 0] = 8, -8
    mlp = block.feed_forward if arch == "llama4" else block.mlp
    (mlp.gate if arch == "mixtral" else mlp.router).weight[:3, 0] = -3
    for layer in find_layers(model):
        if "experts.gate_up_proj" in layer.name:
            # Each expert's activations go together in a way of their own, and only the router reads input 0.
            common = torch.randn(layer.rows, 3) @ torch.randn(3, layer.columns)
            layer.matrix(model).mul_(0.2).add_(common, alpha=0.08)[:, 0] = 0
    ids, other = BROAD % 197 + 3, BROAD % 56 + 200
    found, _ = quantized(model, ids, bits=3, symmetric=False, rounding="gptq", **more)
    plain, _ = quantized(model, bits=3, symmetric=False)
    shunned = [layer for layer in found.weights if layer.kind == "experts" and layer.expert < 3]
    assert len(shunned) == 6 and set(shunned) <= set(rare_experts(model, ids))
    inputs = {}
    Stream(model, find_layers(model), [{"input_ids": other}]).watch(inputs.__setitem__)
    for name in ("gate_up_proj", "down_proj"):
        ours, theirs = (
            sum(
                (inputs[layer] @ (each.weights[layer].restore() - layer.matrix(model)).T).square().sum()
                for layer in shunned
                if name in layer.name and layer in inputs
            )
            for each in (found, plain)
        )
        assert 0 < ours < 0.5 * theirs, name
    assert f"({shunned[0].name}, " in found.method.notes[0] and "borrows" in found.method.notes[0]
    assert not any("plainly" in note for note in found.method.notes)


def test_a_budget_spares_idle_experts_and_so_beats_a_smaller_even_width(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    model = build("mixtral", num_local_experts=16, intermediate_size=32)
    (mixed, copy), (again, _) = (quantized(model, NARROW, "on-disk", target_bits=7) for _ in range(2))
    assert min(mixed.weights[layer].bits for layer in rare_experts(model, NARROW)) >= 5
    assert kl(model, copy) < kl(model, quantized(model, bits=6)[1])
    assert "borrows" in mixed.method.notes[0]
    assert (again.method.notes, again.errors) == (mixed.method.notes, mixed.errors)


@pytest.mark.parametrize("sequential", [False, True])
def test_a_weight_that_is_used_without_calling_its_module_keeps_a_safe_width(sequential):
    class Reads(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return x @ self.inner.weight.T

    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Reads(mlp.down_proj)
    found, _ = quantized(model, BROAD, target_bits=4.5, sequential=sequential)
    assert found.method.widths["model.layers.0.mlp.down_proj.inner"] == 5
    assert ["1 layer (model.layers.0.mlp.down_proj.inner)" in note for note in found.method.notes] == [
        True
    ] * 2


def test_a_dense_model_is_reached_by_however_few_tokens():
    assert quantized(build("llama"), BROAD[:1, :4], target_bits=4.5, rounding="gptq")[0].method.notes == []


@torch.no_grad()
def test_layers_do_not_share_a_hessian_if_their_input_is_changed_in_place_between_them():
    class Doubles(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.a(x) + self.b(x.mul_(2))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Doubles()])

        def forward(self, x, use_cache):
            return self.blocks[0](x.clone())

    model, x = Model(), torch.randn(50, 8)
    found = {group[-1].name: h for group, h, _ in hessians(model, find_layers(model), [{"x": x}])}
    torch.testing.assert_close(found["blocks.0.b"], 4 * x.T @ x / 50)
