"""Keeps the tokens that a module of stacked experts is given, and sends some of them through any of its experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

_CALL_TOKENS, _CALL_EXPERTS = 1024, 32  # transformers makes a mask of their product times all the experts


class Routing:
    """It knows the two ways in which transformers calls experts, and keeps nothing of any other call.

    Most modules take the tokens, each one's experts and their weights. Llama 4's takes all the tokens once for each
    expert, times weights that are mostly zero.
    """

    def __init__(self, module: nn.Module, experts: int) -> None:
        self.module, self._experts = module, experts
        self._tokens: tuple[list[Tensor], list[Tensor]] = [], []
        self._call: tuple[list[Tensor], Any] | None = None

    def see(self, args: Any, kwargs: Any, held_out: bool) -> None:
        given, layout = tree_flatten((args, kwargs))
        if not all(isinstance(each, Tensor) and each.ndim == 2 for each in given):
            return
        if len(given) == 1 and len(given[0]) % self._experts == 0:
            tokens = given[0].unflatten(0, (self._experts, -1)).sum(dim=0)
        elif len(given) == 3 and given[1].shape == given[2].shape and not given[1].is_floating_point():
            tokens = given[0].clone()
        else:
            return
        self._tokens[held_out].append(tokens)
        self._call = [each.new_empty(0) for each in given], layout

    def count(self, held_out: bool) -> int:
        return sum(map(len, self._tokens[held_out]))

    def sample(self, held_out: bool, most: int) -> Tensor:
        """Some of the tokens, drawn the same on every device."""
        tokens = torch.cat(self._tokens[held_out])
        order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0), device="cpu")
        return tokens[order[:most].to(tokens.device)]

    def send(self, tokens: Tensor, experts: Sequence[int]) -> None:
        """Runs at least these experts on all these tokens, with the module's own code."""
        assert self._call is not None
        like, layout = self._call

        def call(*given: Tensor) -> None:
            args, kwargs = tree_unflatten(given, layout)
            self.module(*args, **kwargs)

        for part in tokens.split(_CALL_TOKENS):
            if len(like) == 1:
                call(part.repeat(self._experts, 1))
                continue
            for some in torch.tensor(experts, device="cpu").to(like[1]).split(_CALL_EXPERTS):
                call(part, some.repeat(len(part), 1), like[2].new_ones(len(part), len(some)))
