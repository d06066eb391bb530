"""The contract that every quantization method keeps, as checks that any test runner can call.

    import pytest
    from quantsweep import CHECKS, check_method

    @pytest.mark.parametrize("check", CHECKS)
    def test_contract(check):
        check_method("mine", bits=4, only=check)

The checks use tiny random models, and need no download.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from quant.config import MethodConfig
from quant.errors import InputError, UnsupportedError, suggest
from quant.methods.contract import Job, method_class
from quant.models.layers import Layer, find_layers
from quant.models.memory import held_bytes
from quant.models.swap import stored_weights
from quant.runtime.apply import quantize
from quant.stored import StoredWeight, narrowed

__all__ = ["CHECKS", "check_method"]

_VOCABULARY = 96
_PARAMETER_BITS = 2.0  # what scales and the like may add to each weight


@dataclass(frozen=True)
class _Case:
    config: MethodConfig
    device: torch.device

    @property
    def bits(self) -> int:
        return self.config.bits or round(self.config.target_bits or 8)

    def model(self, family: str, **sizes: Any) -> Any:
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
        if family != "gpt2":
            sizes = {"intermediate_size": 128, "num_key_value_heads": 2, **sizes}
        config = transformers.AutoConfig.for_model(
            family, vocab_size=_VOCABULARY, bos_token_id=1, eos_token_id=2, initializer_range=0.05, **sizes
        )
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).to(self.device).eval()

    def tokens(self, windows: int) -> Tensor:
        return torch.randint(_VOCABULARY, (windows, 32), generator=_seeded(windows)).to(self.device)

    def quantized(self, model: nn.Module) -> Any:
        return quantize(model, calibration=self.tokens(8), **self.config.changed())

    def stored(self, matrix: Tensor, dtype: torch.dtype = torch.float32) -> tuple[StoredWeight, torch.dtype]:
        """Quantizes one matrix, and returns its stored weight with the type that the method computes in."""
        layer = Layer("layer", "layer", "linear", matrix.shape[0], matrix.shape[1])
        inputs = _normal(2 * layer.columns, layer.columns).to(self.device)
        inputs[:, 1] = 0  # a column that calibration never sees
        hessian = inputs.T @ inputs / len(inputs) if self.config.calibrated else None
        method = method_class(self.config)(self.config, self.device, dtype)
        method.prepare([layer])
        job = Job(layer, matrix.to(self.device, dtype).float(), self.bits, hessian)
        return method.quantize(job), method.compute_dtype

    def require_near(self, restored: Tensor, matrix: Tensor, what: str) -> None:
        """Allows three times the error of rounding normal weights to the nearest of evenly spaced levels."""
        error, allowed = _distance(restored, matrix), min(0.9, max(0.06, 5 / 2**self.bits))
        _require(
            error <= allowed, f"{what} is restored with a relative error of {error:.3g}, over {allowed:.3g}"
        )


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=_seeded(sum(shape)))


def _distance(actual: Tensor, expected: Tensor) -> float:
    _require(actual.shape == expected.shape, f"expected {tuple(expected.shape)}, got {tuple(actual.shape)}")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _product_is_that_of_the_restored_matrix(case: _Case) -> None:
    matrix = 0.02 * _normal(48, 256)
    for asked in (torch.float32, torch.bfloat16, torch.float16):
        stored, dtype = case.stored(matrix, asked)
        case.require_near(restored := stored.restore().double(), matrix, f"a matrix in {asked}")
        for shape in ((1, 1), (2, 9)):
            x, bias = (part.to(case.device, dtype) for part in (_normal(*shape, 256), 0.1 * _normal(48)))
            out = stored(x, bias)
            _require(out.dtype == dtype, f"a product with {dtype} inputs gives {out.dtype}")
            error = _distance(out, x.double() @ restored.T + bias.double())
            allowed = max(1e-5, 2 * torch.finfo(dtype).eps)
            _require(error <= allowed, f"in {dtype}, forward and restore differ by {error:.3g}")


def _codes_are_really_packed(case: _Case) -> None:
    stored, dtype = case.stored(matrix := 0.02 * _normal(64, 1024))
    stored(_normal(1, 1024).to(case.device, dtype))  # what it keeps from a product counts too
    held = 8 * held_bytes(stored) / matrix.numel()
    allowed = case.bits + max(_PARAMETER_BITS, 65 / (case.config.group_size or 1024))
    _require(stored.bits == case.bits, f"asked for {case.bits} bits, it reports {stored.bits}")
    _require(held <= allowed, f"it holds {held:.2f} bits a weight for codes of {case.bits}")
    _require(held >= case.bits, f"only {held:.2f} bits a weight are in tensors, where they can be counted")


def _extreme_rows_stay_finite(case: _Case) -> None:
    signs = _normal(128).sign()
    rows = {
        "zeros": 0 * signs,
        "a constant": 0 * signs + 0.5,
        "a negative constant": 0 * signs - 3,
        "1e-7": 1e-7 * signs,
        "±60000": 60000 * signs,
        "one outlier": torch.eye(128)[5] * 60000 + 1e-3 * signs,
    }
    for dtype in (torch.float16, torch.float32):
        for name, row in rows.items():
            beside_others = torch.cat([row[None], 0.02 * _normal(15, 128)])
            for matrix in (row.repeat(16, 1), beside_others):
                stored, compute = case.stored(matrix, dtype)
                restored = stored.restore()
                out = stored(1e-3 * torch.eye(128, dtype=compute, device=case.device)[:2])
                finite = narrowed(restored, compute).isfinite().all() and out.isfinite().all()
                _require(finite, f"a row of {name} in {dtype} gives values that are not finite")
                error = (restored[0].cpu() - row).norm() / (row.norm() + 0.1)
                _require(
                    error <= 0.9, f"a row of {name} in {dtype} is lost: its relative error is {error:.3g}"
                )


def _require_all_quantized(case: _Case, model: Any, count: int) -> None:
    """Checks that every layer is replaced, and that the logits are those of the restored weights."""
    quantized, layers = case.quantized(model), find_layers(model)
    stored = list(stored_weights(quantized))
    _require(
        len(stored) == count == len(layers), f"{len(stored)} of the model's {count} layers are quantized"
    )
    plain = copy.deepcopy(model)
    for layer, weight in zip(layers, stored, strict=True):
        if (
            not case.config.sequential and case.config.target_bits is None
        ):  # these do not aim at the least error here
            case.require_near(weight.restore(), layer.matrix(model), layer.name)
        layer.matrix(plain).copy_(weight.restore())
    error = _distance(quantized(case.tokens(2)).logits, plain(case.tokens(2)).logits)
    allowed = 1e-4 if quantized.dtype == torch.float32 else 0.1
    _require(error <= allowed, f"its logits are {error:.3g} from those of the restored weights")


def _conv1d_layers_are_quantized(case: _Case) -> None:
    _require_all_quantized(case, case.model("gpt2"), 4)


def _fused_experts_are_quantized(case: _Case) -> None:
    _require_all_quantized(case, case.model("mixtral", num_local_experts=3, num_experts_per_tok=2), 10)


def _awkward_widths_are_quantized_or_named(case: _Case) -> None:
    try:
        _require_all_quantized(case, case.model("llama", hidden_size=36, intermediate_size=77), 7)
    except UnsupportedError as error:
        _require("layers.0.mlp.down_proj" in str(error), f"the refusal does not name the layers: {error}")


def _tied_embeddings_are_left_alone(case: _Case) -> None:
    model = case.model("llama", tie_word_embeddings=True)
    quantized = case.quantized(model)
    table = quantized.get_input_embeddings().weight
    _require(quantized.get_output_embeddings().weight is table, "the head is no longer tied")
    _require(torch.equal(table, model.lm_head.weight.to(table.dtype)), "the embeddings have changed")


def _the_original_is_untouched(case: _Case) -> None:
    model = case.model("llama")
    before, precision = copy.deepcopy(model.state_dict()), torch.get_float32_matmul_precision()
    case.quantized(model)(case.tokens(1))
    after = model.state_dict()
    changed = [name for name in before if name not in after or not torch.equal(before[name], after[name])]
    _require(not changed, f"these tensors of the original have changed: {', '.join(changed)}")
    _require(
        torch.get_float32_matmul_precision() == precision, "it changes torch's precision for later trials"
    )


def _it_is_repeatable(case: _Case) -> None:
    model, logits = case.model("llama"), []
    for state in (1, 2):
        torch.manual_seed(state)
        logits.append(case.quantized(model)(case.tokens(1)).logits)
    _require(
        torch.equal(*logits), "two runs differ: draw random numbers from a generator seeded with self.seed"
    )


def _it_survives_copying_and_moving(case: _Case) -> None:
    stored, dtype = case.stored(0.02 * _normal(16, 128))
    x = _normal(1, 128).to(case.device, dtype)
    before = stored(x)
    _require(
        torch.equal(copy.deepcopy(stored).cpu().to(case.device)(x), before), "a copy gives other outputs"
    )


_CHECKS: dict[str, Callable[[_Case], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        _product_is_that_of_the_restored_matrix,
        _codes_are_really_packed,
        _extreme_rows_stay_finite,
        _conv1d_layers_are_quantized,
        _fused_experts_are_quantized,
        _awkward_widths_are_quantized_or_named,
        _tied_embeddings_are_left_alone,
        _the_original_is_untouched,
        _it_is_repeatable,
        _it_survives_copying_and_moving,
    )
}
CHECKS = tuple(_CHECKS)
"""The names of the checks."""


def check_method(method: str, *, only: str | None = None, device: str = "cpu", **settings: Any) -> None:
    """Raises `AssertionError` at the first check that a method fails.

    Args:
        method: Its name, as in a spec. A plug-in must be installed.
        only: One of `CHECKS`. None runs them all.
        device: `cpu` or `cuda`.
        **settings: One value for each setting, such as `bits=4`. A group size should divide 64.
    """
    if only is not None and only not in _CHECKS:
        raise InputError(f"unknown check {only!r}; {suggest(only, CHECKS)}")
    case = _Case(MethodConfig(method=method, **settings), torch.device(device))
    for name in CHECKS if only is None else [only]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                _CHECKS[name](case)
            except AssertionError as error:
                raise AssertionError(f"{method} fails {name}: {error}") from error
