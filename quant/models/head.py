"""Running a language model's body and its head apart, with the head's product in float32."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quant.models.footprint import HEAD_PART
from quant.models.modules import QuantizedLinear
from quant.models.streaming import Lockstep, bypassed, device_of, find_blocks, replaced_forward
from quant.models.swap import shallow_copy
from quant.products import linear


def predates_ampere(device: torch.device) -> bool:
    """Such a GPU, as the T4 is, has neither bfloat16 of its own nor flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def multiplies_into_float32(matrix: Tensor) -> bool:
    """Whether `torch.mm` can take this as it is and give float32, as it can for 16 bits on a recent GPU."""
    return not matrix.is_cpu and matrix.element_size() == 2 and not predates_ampere(matrix.device)


def product_by_parts(
    hidden: Tensor, rows_of: Callable[[slice], Tensor], rows: int, bias: Tensor | None
) -> Tensor:
    """The float32 product with a matrix of which only a part is widened at a time, in a backward pass too."""

    def product(hidden: Tensor, part: slice) -> Tensor:
        return linear(hidden, rows_of(part))

    hidden, step = hidden.float(), max(1, HEAD_PART // hidden.shape[-1])
    again = partial(checkpoint, product, use_reentrant=False, preserve_rng_state=False)
    run: Callable[..., Tensor] = again if torch.is_grad_enabled() else product
    logits = torch.cat([run(hidden, slice(start, start + step)) for start in range(0, rows, step)], dim=-1)
    return logits if bias is None else logits + bias.float()


def float32_head(head: nn.Module) -> Callable[[Tensor], Tensor]:
    """The head's function, with a product that is never rounded to 16 bits.

    Logits lie far from 0 in many models, where 16 bits cannot tell likely tokens apart. In bfloat16, that
    rounding alone takes pythia-70m from a perplexity of 70 to over 300.
    """
    if type(head).forward not in (nn.Linear.forward, QuantizedLinear.forward):
        widened = shallow_copy(head).float()
        return lambda hidden: widened(hidden.float())
    weight: Any = head.weight
    weight = weight.float() if weight.is_cpu else weight
    bias: Any = head.bias
    bias = None if bias is None else bias.float()

    def product(hidden: Tensor) -> Tensor:
        if weight.dtype == torch.float32:
            return linear(hidden.float(), weight, bias)
        if hidden.dtype != weight.dtype or hidden.requires_grad or not multiplies_into_float32(weight):
            return product_by_parts(hidden, weight.__getitem__, len(weight), bias)
        logits = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        return (logits if bias is None else logits.add_(bias)).unflatten(0, hidden.shape[:-1])

    return product


def float32_logits(model: Any) -> contextlib.AbstractContextManager[None]:
    """Within this, the model's own `forward` takes its head's product in float32."""
    head = model.get_output_embeddings()
    return replaced_forward(head, float32_head(head))


class SplitModel:
    """A causal model as `hidden(ids)` and `logits(hidden)`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.head: nn.Module = model.get_output_embeddings()
        self.product = float32_head(self.head)
        self.vocabulary: int = model.get_output_embeddings().out_features
        self.device = device_of(model)
        self._linear: bool | None = None
        self._block_outputs: dict[nn.Module, Any] = {}

    @property
    def linear(self) -> bool:
        """Whether the head's output is the logits, which some models scale or cap. Any pass finds that out."""
        if self._linear is None:
            self.hidden([torch.zeros(1, 2, dtype=torch.long, device="cpu")], lambda _: None)
        return bool(self._linear)

    def hidden(self, batches: Sequence[Tensor], advanced: Callable[[float], None]) -> list[Tensor]:
        """For each batch, what the head is given at each position but the last: [positions, width].

        Several batches go through the model block by block, and `advanced` is told the share that is done.
        """
        found: list[Tensor] = []
        probe = torch.linspace(-64, 64, self.vocabulary, device=self.device)  # any scale or cap changes it

        def keep(hidden: Tensor) -> Tensor:
            found.append(hidden[:, :-1].flatten(0, 1))
            return probe.expand(len(hidden), 1, -1).clone()

        def run(ids: Tensor) -> None:
            logits = self.model(input_ids=ids.to(self.device), use_cache=False).logits
            if self._linear is None:
                self._linear = torch.equal(logits[0, 0].float(), probe)

        blocks = list(find_blocks(self.model)) if len(batches) > 1 else []
        with (
            replaced_forward(self.head, keep),
            Lockstep(blocks, [partial(run, ids) for ids in batches]) as passes,
        ):
            done = 0
            while passes.advance():
                advanced(min(1.0, done / len(blocks)))
                done += 1
        return found

    def finish(self, output: Tensor) -> Tensor:
        """From a head's output [positions, vocabulary] to logits."""
        if self.linear:
            return output
        # Whatever the model does behind its head, it does to this output when we run it on one token.
        # What its blocks make of that token does not matter, so they run only the first time.
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        outputs = self._block_outputs
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced_forward(self.head, lambda _: output[None]))
            for block in find_blocks(self.model):
                if block in outputs:
                    stack.enter_context(bypassed(block, outputs[block]))
                else:
                    stack.enter_context(block.register_forward_hook(lambda m, _, y: outputs.update({m: y})))
            return self.model(input_ids=token, use_cache=False).logits[0].float()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.product(hidden))
