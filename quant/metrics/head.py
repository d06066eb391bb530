"""Running a language model's body and its head apart, so that only hidden states need be kept."""

from typing import Any

import torch
from torch import Tensor, nn


class SplitModel:
    """A causal model as `hidden(ids)` and `logits(hidden)`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.head: nn.Module = model.get_output_embeddings()
        self.vocabulary: int = model.get_output_embeddings().out_features
        self.device: torch.device = next(model.parameters()).device
        self.linear = True
        """Whether the head's output is the logits. Some models scale or cap it. Known after `hidden`."""

    def hidden(self, ids: Tensor) -> Tensor:
        """What the head is given for each position but the last: [windows · (window − 1), width]."""
        seen: dict[str, Tensor] = {}

        def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            seen["hidden"] = args[0]
            return args[0][:, :1]

        def after(_: nn.Module, args: object, output: Tensor) -> Tensor:
            # Values that any scale or cap would change.
            seen["probe"] = torch.linspace(-64, 64, output.shape[-1], device=output.device).to(output.dtype)
            return seen["probe"].expand_as(output).clone()

        with self.head.register_forward_pre_hook(before), self.head.register_forward_hook(after):
            logits = self.model(input_ids=ids.to(self.device), use_cache=False).logits
        self.linear = torch.equal(logits[0, 0].float(), seen["probe"].float())
        return seen["hidden"][:, :-1].flatten(0, 1)

    def finish(self, output: Tensor) -> Tensor:
        """From a head's output [positions, vocabulary] to logits, in float32."""
        if not self.linear:
            # Whatever the model does behind its head, it does to this output when we run it on one token.
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with self.head.register_forward_hook(lambda *_, given=output: given[None]):
                output = self.model(input_ids=token, use_cache=False).logits[0]
        return output.float()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.head(hidden))
