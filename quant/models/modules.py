"""The modules that replace a model's layers once they are quantized."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quant.stored import StoredWeight, narrowed


class _QuantizedModule(nn.Module):
    """Holds no floating-point weight. Its empty buffer `like` follows `model.to()`, and gives the type to restore."""

    like: Tensor

    def __init__(self, like: Tensor, transposed: bool) -> None:
        super().__init__()
        self.transposed = transposed
        self.register_buffer("like", like.new_empty(0), persistent=False)

    def laid_out(self, stored: StoredWeight) -> Tensor:
        """Restores a matrix in the type and layout of the one that it replaced."""
        matrix = stored.restore_as(self.like.dtype)
        return matrix.T if self.transposed else matrix


class QuantizedLinear(_QuantizedModule):
    """Replaces an `nn.Linear` or, when it is transposed, GPT-2's `Conv1D`."""

    def __init__(
        self,
        stored: StoredWeight,
        bias: Tensor | None,
        like: Tensor,
        transposed: bool,
        was_linear: bool = True,
    ) -> None:
        super().__init__(like, transposed)
        self.stored = stored
        self.bias = bias
        self.was_linear = was_linear
        """Whether it replaced an `nn.Linear` itself, and no other class that multiplies like one."""
        self.in_features, self.out_features = stored.columns, stored.rows

    @property
    def weight(self) -> Tensor:
        """Restores the matrix for model code that reads a layer's weight instead of calling the layer."""
        return self.laid_out(self.stored)

    def forward(self, x: Tensor) -> Tensor:
        return self.stored(x, self.bias)


class QuantizedEmbedding(_QuantizedModule):
    """Replaces an `nn.Embedding`, and restores only the rows that are looked up."""

    embed_scale: Tensor | None

    def __init__(self, stored: StoredWeight, like: Tensor, embed_scale: Tensor | float | None = None) -> None:
        """Gemma's embeddings multiply each row that is looked up by an `embed_scale`."""
        super().__init__(like, transposed=False)
        self.stored = stored
        scale = None if embed_scale is None else torch.as_tensor(embed_scale, device=like.device)
        self.register_buffer("embed_scale", scale, persistent=False)
        self.num_embeddings, self.embedding_dim = stored.rows, stored.columns

    @property
    def weight(self) -> Tensor:
        return self.laid_out(self.stored)

    def forward(self, ids: Tensor) -> Tensor:
        rows = narrowed(self.stored.restore_rows(ids.flatten()), self.like.dtype).view(*ids.shape, -1)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(rows.dtype)


class QuantizedExperts(_QuantizedModule):
    """Replaces a fused [experts, out, in] parameter, which a model either indexes or passes to torch whole."""

    def __init__(self, stored: Sequence[StoredWeight], like: Tensor, transposed: bool) -> None:
        super().__init__(like, transposed)
        self.stored = nn.ModuleList(stored)

    def __getitem__(self, expert: int | Tensor) -> "_Expert":
        return _Expert(self, self.stored[int(expert)])  # type: ignore[arg-type]

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def shape(self) -> torch.Size:
        first: Any = self.stored[0]
        sizes = (first.columns, first.rows) if self.transposed else (first.rows, first.columns)
        return torch.Size((len(self.stored), *sizes))

    def tensor(self) -> Tensor:
        """Restores all the experts into one tensor."""
        return torch.stack([self[expert].tensor() for expert in range(len(self.stored))])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.bmm and isinstance(args[1], cls) and args[1].transposed:
            return torch.stack([stored(x) for stored, x in zip(args[1].stored, args[0], strict=True)])
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Expert:
    """One expert's matrix. A product with it goes to the stored weight; any other use restores it."""

    def __init__(self, owner: QuantizedExperts, stored: StoredWeight) -> None:
        self.owner, self.stored = owner, stored

    def tensor(self) -> Tensor:
        return self.owner.laid_out(self.stored)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(args) > 1 and isinstance(args[1], cls):
            products = ("matmul", "__matmul__") if args[1].owner.transposed else ("linear",)
            if func.__name__ in products:
                return args[1].stored(args[0], *args[2:], **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


QuantizedModule = QuantizedLinear | QuantizedEmbedding | QuantizedExperts


def quantized_modules(model: nn.Module) -> dict[str, QuantizedModule]:
    """Returns the quantized layers by path. A shared layer appears under each of its paths."""
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if isinstance(module, QuantizedModule)}


def stored_in(layer: QuantizedModule) -> list[StoredWeight]:
    return list(layer.stored) if isinstance(layer, QuantizedExperts) else [layer.stored]  # type: ignore[arg-type]


def unquantized(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's state without its stored weights. Tensors that are tied are the same object."""
    stored = tuple(f"{path}.stored." for path in quantized_modules(model))
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not name.startswith(stored)
    }
