import pytest
import torch

from quant import products
from quant.products import accurate_to, add_product, linear


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def either_library(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no oneDNN")
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: request.param)
    monkeypatch.setattr(products, "_has_bfloat16", lambda: True)
    monkeypatch.setattr(products, "_PART", 64 * 40)


@pytest.mark.parametrize(("accuracy", "tolerance"), [("plain", 1e-5), ("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [3, 300])
def test_products_and_gradients_are_those_of_float64(either_library, accuracy, tolerance, held, tokens):
    torch.manual_seed(0)
    x, bias = torch.randn(2, tokens, 40, requires_grad=True), torch.randn(600)
    weight = torch.randn(40, 600).to(held).T.requires_grad_(held == torch.float32)
    wanted, pull = [each for each in (x, weight) if each.requires_grad], torch.randn(2, tokens, 600)
    with accurate_to(accuracy):
        y = linear(x, weight, bias)
    exact = x.double() @ weight.double().T + bias
    found, expected = ([z, *torch.autograd.grad((z * pull).sum(), wanted)] for z in (y, exact))
    assert y.dtype == torch.float32
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_a_product_is_added_to_part_of_a_matrix(either_library):
    torch.manual_seed(0)
    total, x = torch.ones(8, 8), torch.randn(30, 8)
    with accurate_to("float32"):
        add_product(total[:3, 2:], x[:, :3].T, x[:, 2:])
    torch.testing.assert_close(total[:3, 2:], 1 + (x.T @ x)[:3, 2:])
    assert total[3:].eq(1).all() and total[:, :2].eq(1).all()
