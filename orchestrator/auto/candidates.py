"""Which trials `auto` lets compete for a goal. Their sizes come from the model's shapes alone."""

import contextlib
import math
import pkgutil
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.auto.request import Request, describe_memory
from orchestrator.choice.goal import Goal, OutOfReachError
from quant.config import MethodConfig
from quant.errors import InputError
from quant.targets.memory import Memory, foresee
from quant.targets.menu import Entry, Menu, Shapes
from quant.targets.registry import RUNTIMES

_RUNGS_PER_BIT = 6  # KL falls fourfold with each bit, and so by a fifth with each rung
_FAMILY_BITS = (2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class Candidates:
    """The entries of a search, and those of them that are scored in full for comparison."""

    goal: Goal
    """It has a limit, unless there are several or it prefers the fastest. One on bits has become one on the size."""
    entries: list[Entry]
    usual: Entry | None
    """The runtime's usual choice, unless it does not load that of this model."""
    usual_name: str
    trade_off: list[Entry] = field(default_factory=list)
    """Without a limit from the user, a smaller and a larger file show what other limits would give."""
    aim: str = ""
    """The request in words."""
    rules: dict[str, Any] = field(default_factory=dict)
    """The keys of the spec's `search` that the goal's limits leave out."""
    memory: Memory | None = None
    """What serving takes beside the weights, under `--fit` and for several sizes."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was left out."""

    @property
    def sizes_mb(self) -> list[float]:
        return self.rules.get("sizes_mb", [])


def choose_candidates(skeleton: Shapes, request: Request, local: bool = False) -> Candidates:
    """Raises `OutOfReachError` if even the smallest file is too large. A `local` run has this machine's programs."""
    runtime, gpu = request.goal.runtime, {"gpu": request.gpu} if request.gpu else {}
    menu: Menu = pkgutil.resolve_name(RUNTIMES[runtime].menu)(skeleton, runtime, local, **gpu)
    choose = _for_sizes if request.several else _for_memory if request.memory else _for_goal
    found = choose(skeleton, menu, request)
    everything = [*found.entries, *found.trade_off, *filter(None, [menu.usual])]
    distinct = {MethodConfig(**entry).model_dump_json(): entry for entry in everything}
    return replace(found, entries=list(distinct.values()), aim=found.aim or str(found.goal))


def _for_goal(skeleton: Shapes, menu: Menu, request: Request) -> Candidates:
    usual_bytes, goal = menu.usual_bytes, _in_megabytes(request.goal, skeleton.parameters)
    if request.is_plain:
        goal = replace(goal, max_size_mb=_megabytes(usual_bytes))
    budget = math.inf if goal.max_size_mb is None else round(goal.max_size_mb * 1e6)
    if budget < menu.smallest_bytes:
        raise _nothing_fits(f"{goal.max_size_mb:,.12g} MB", skeleton, menu, request)
    if goal.fastest:
        entries = _fast(menu, budget, request)
        return Candidates(goal, entries, menu.usual, menu.usual_name, rules={"prefer": "throughput"})
    one_bit = menu.weights // 8
    if goal.max_kl is None:
        entries = menu.within(int(budget))
    else:
        top = int(min(budget, menu.largest_bytes))
        sizes = [*range(menu.smallest_bytes, top, max(1000, one_bit // _RUNGS_PER_BIT)), top]
        entries = [menu.filling(size) for size in sizes]
    neighbours = (max(menu.smallest_bytes, usual_bytes - one_bit), usual_bytes + one_bit)
    trade_off = [menu.filling(size) for size in neighbours if request.is_plain and size != usual_bytes]
    return Candidates(goal, entries, menu.usual, menu.usual_name, trade_off)


def _fast(menu: Menu, budget: float, request: Request) -> list[Entry]:
    if not (fast := menu.fast()):
        raise OutOfReachError(
            f"{request.goal.runtime} has no scheme for this model whose products SM{request.gpu} speeds up. "
            "Leave out --prefer."
        )
    if (least := min(size for _, size in fast)) > budget:
        raise OutOfReachError(
            f"Nothing fast fits in {budget / 1e6:,.12g} MB. The smallest scheme whose products SM{request.gpu} "
            f"speeds up takes about {_megabytes(least):,.12g} MB."
        )
    return [entry for entry, size in fast if size <= budget]


def _for_memory(skeleton: Shapes, menu: Menu, request: Request) -> Candidates:
    """Each type of cache gets the best file that it leaves room for, until one leaves room for 8 bits."""
    assert request.memory and request.context
    memory = foresee(RUNTIMES[request.goal.runtime], skeleton.model, request.context, request.memory)
    limit = f"{describe_memory(request.memory)} of memory at a context of {request.context:,} tokens"
    # In whole kilobytes, so that a file which fills what a cache leaves is within the limit.
    room = (request.memory - (memory.buffers or 0)) // 1000 * 1000
    cache_mb, entries = {name: _megabytes(size) for name, size in memory.caches.items()}, list[Entry]()
    for name, size_mb in cache_mb.items():
        if (budget := room - round(size_mb * 1e6)) >= menu.smallest_bytes:
            entries.append(menu.filling(budget) | {"kv_cache": name})
        if budget >= menu.largest_bytes:
            break
    if not entries:
        raise OutOfReachError(
            f"Nothing fits in {limit}. The smallest file takes {describe_memory(menu.smallest_bytes)}, the smallest "
            f"KV cache {describe_memory(min(memory.caches.values()))}, and the buffers "
            f"{describe_memory(memory.buffers or 0)}. Give more memory, or a shorter --context."
        )
    goal, aim = replace(request.goal, max_size_mb=room / 1e6), f"the lowest KL within {limit}"
    return Candidates(goal, entries, menu.usual, menu.usual_name, [], aim, {"cache_mb": cache_mb}, memory)


def _for_sizes(skeleton: Shapes, menu: Menu, request: Request) -> Candidates:
    """Each size has one candidate, so that it is quantized once. A rung of the family has the 8-bit file's scales."""
    asked = {f"{size:,.12g} MB": size for size in request.sizes_mb}
    asked |= {f"{bits:.12g} bits": _size_at(bits, skeleton.parameters) for bits in request.bits}
    for bits in _FAMILY_BITS * request.family:
        asked[f"codes of {bits} bits"] = _megabytes(menu.largest_bytes - (8 - bits) * menu.weights // 8)
    missed = [name for name, size in asked.items() if round(size * 1e6) < menu.smallest_bytes]
    if not (sizes := sorted({size for name, size in asked.items() if name not in missed})):
        raise _nothing_fits(" or ".join(missed), skeleton, menu, request)
    note = (
        f"There is no file for {' or '.join(missed)}, since the smallest that {request.goal.runtime} loads of this "
        f"model takes {_megabytes(menu.smallest_bytes):,.12g} MB."
    )
    memory = None
    with contextlib.suppress(InputError):  # the card then says nothing of memory
        memory = foresee(RUNTIMES[request.goal.runtime], skeleton.model, request.context or 0)
    return Candidates(
        request.goal,
        [menu.filling(round(size * 1e6)) for size in sizes],
        menu.usual,
        menu.usual_name,
        aim=f"the lowest KL within each of {', '.join(f'{size:.12g}' for size in sizes)} MB",
        rules={"sizes_mb": sizes},
        memory=memory,
        notes=[note] * bool(missed),
    )


def _nothing_fits(limit: str, skeleton: Shapes, menu: Menu, request: Request) -> OutOfReachError:
    least_mb = _megabytes(menu.smallest_bytes)
    least_bits = math.ceil(8000 * least_mb * 1e6 / skeleton.parameters) / 1000
    in_bits = f", or {least_bits:g} bits for each weight" if request.goal.max_bits or request.bits else ""
    return OutOfReachError(
        f"Nothing fits in {limit}. The closest is the smallest file that {request.goal.runtime} "
        f"loads of this model, which takes {least_mb:,.12g} MB{in_bits}."
    )


def _in_megabytes(goal: Goal, weights: int) -> Goal:
    if goal.max_bits is None:
        return goal
    size_mb = _size_at(goal.max_bits, weights)
    return replace(goal, max_bits=None, max_size_mb=min(size_mb, goal.max_size_mb or math.inf))


def _size_at(bits: float, weights: int) -> float:
    """Turns a limit on the whole file's bits for each weight into one on its size, in whole kilobytes."""
    return math.floor(round(bits * weights / 8) / 1000) / 1000


def _megabytes(size: int) -> float:
    """Rounds up to a whole kilobyte."""
    return -(-size // 1000) / 1000
