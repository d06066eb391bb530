"""Running a model block by block, whatever its architecture, so that it need not fit on the device.

Every pass runs the model's own `forward`, as a coroutine that stops in front of each block. Masks, positions and
shared keys and values therefore reach each block just as the model means them to.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from quant.models.modules import QuantizedExperts


def find_blocks(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The members of a model's outermost lists of modules, such as its decoder layers."""
    if listed and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield module
    elif not isinstance(module, QuantizedExperts):
        for child in module.children():
            yield from find_blocks(child, listed or isinstance(module, nn.ModuleList))


def device_of(model: nn.Module) -> torch.device:
    """Where a model computes. The blocks of a streamed model are elsewhere."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


class _Pager:
    """A hook that brings a block to the device as it is called, in place of the block that was there."""

    def __init__(self, place: Callable[[nn.Module], object]) -> None:
        self._place = place
        # Nothing here refers to a block strongly, since a cycle would keep the model's memory in use.
        self._block: weakref.ref[nn.Module] | None = None
        self._at_rest: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def __call__(self, block: nn.Module, args: object) -> None:
        previous = self._block() if self._block else None
        if previous is block:
            return
        for slots, tensors in self._at_rest:
            slots.update(tensors)
        if previous is not None:
            previous._apply(lambda tensor: tensor)  # a stored weight forgets what it made from its tensors
        self._block = weakref.ref(block)
        self._at_rest = [
            (slots, dict(slots)) for m in block.modules() for slots in (m._parameters, m._buffers)
        ]
        self._place(block)


def stream(model: nn.Module, place: Callable[[nn.Module], object]) -> None:
    """From now on, each block goes through `place` when it is called, and is put back when the next one is."""
    pager = _Pager(place)
    for block in find_blocks(model):
        block.register_forward_pre_hook(pager)


def is_streamed(model: nn.Module) -> bool:
    """Whether a model holds only one of its blocks on the device at a time."""
    return any(map(_pagers, find_blocks(model)))


@contextlib.contextmanager
def recomputed(model: nn.Module, always: bool = False) -> Iterator[None]:
    """Within this, gradients stream too: the backward pass brings each block back and runs it again.

    With `always`, it also runs a block again that stays on the device, which saves keeping its activations.
    """
    with contextlib.ExitStack() as stack:
        for block in find_blocks(model):
            if (pagers := _pagers(block)) or always:

                def forward(*args: Any, block: Any = block, pagers: Any = pagers, **kwargs: Any) -> Any:
                    for pager in pagers:
                        pager(block, args)
                    return type(block).forward(block, *args, **kwargs)

                stack.enter_context(
                    replaced_forward(block, partial(checkpoint, forward, use_reentrant=False))
                )
        yield


def _pagers(block: nn.Module) -> list[_Pager]:
    return [hook for hook in block._forward_pre_hooks.values() if isinstance(hook, _Pager)]


class Call(NamedTuple):
    """The call of a module, at which a pass is waiting."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def rehearse(self) -> Any:
        """Runs the module without moving the pass on. It gets copies, since a block may change its inputs."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))
        return self.module(*args, **kwargs)


class Lockstep:
    """Several passes through one model, which all go through a block before any enters the next."""

    def __init__(self, stops: Iterable[nn.Module], passes: Sequence[Callable[[], object]]) -> None:
        self._stops, self._passes = stops, [greenlet(_without_result(run)) for run in passes]
        for each in self._passes:
            each.gr_context = contextvars.copy_context()  # it would otherwise start with an empty one
        self.waiting: list[Call] = []
        """Where each pass stands. It is empty before the first `advance` and after the last."""
        self.running = 0
        """The number of the pass that runs, or ran last."""

    def __enter__(self) -> "Lockstep":
        self._hooks = [
            module.register_forward_pre_hook(self._wait, prepend=True, with_kwargs=True)
            for module in self._stops
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()
        self.waiting = []
        for unfinished in filter(None, self._passes):
            unfinished.throw()

    def _wait(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (current := getcurrent()) in self._passes:
            current.parent.switch(Call(module, args, kwargs))  # type: ignore[union-attr]

    def advance(self) -> bool:
        """Takes each pass, in order, to its next stop. Returns whether any has not ended."""
        self.waiting = []
        for number, each in enumerate(self._passes):
            self.running = number
            if not each.dead and (call := each.switch()) is not None:
                self.waiting.append(call)
        return bool(self.waiting)


def _without_result(run: Callable[[], object]) -> Callable[[], None]:
    def call() -> None:
        run()

    return call


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Makes a module compute something else for a while. Its hooks still run."""
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


@contextlib.contextmanager
def bypassed(block: nn.Module, output: Any) -> Iterator[None]:
    """Makes a block give this output at once, without being brought to the device."""
    hooks, block._forward_pre_hooks = block._forward_pre_hooks, type(block._forward_pre_hooks)()
    try:
        with replaced_forward(block, lambda *_, **__: output):
            yield
    finally:
        block._forward_pre_hooks = hooks
