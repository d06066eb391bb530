"""The rules by which a search with a goal decides what to score, apart from who computes the scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.choice.goal import Goal, Scored
from orchestrator.choice.pick import choose
from orchestrator.planning.reuse import OUT_OF_TIME
from orchestrator.run.search.race import Drop
from orchestrator.spec import Search


@dataclass(eq=False)
class Candidate(Scored):
    """One trial, and what is known of it so far. Its windows are those of the validation text."""

    name: str
    tuned: list["Candidate"] = field(default_factory=list)
    """The same trial with more steps of `tune`. These are scored only if this one is a finalist."""
    forecast: float | None = None
    """An estimate of its KL that needs no quantizing."""
    kept: bool = False
    """Whether it is quantized anyway. It then races whatever its forecast, if it is within the size."""
    asked: bool = False
    """Whether it was sent to be scored. It has no `window_kl` if that failed, or if the time ran out."""


@dataclass
class Contest:
    """Finds the lowest KL within `max_size_mb` or, given `max_kl`, the smallest file within that."""

    rules: Search
    entrants: list[Candidate]
    finalists: list[Candidate] = field(default_factory=list)
    """Once the waves are over, it holds the best version of each finalist, with the pick first."""
    goal: Goal = field(init=False)
    """What the pick must meet."""
    unopposed: Candidate | None = field(init=False)
    """The only candidate for one of several sizes. No score on the validation text could change that pick."""

    def __post_init__(self) -> None:
        self.goal = Goal.of_search(dict(self.rules))
        allowed = [each for each in self.entrants if self.goal.allows(each)]
        alone = self.rules.sizes_mb and len(allowed) == 1 and not (allowed[0].tuned or allowed[0].asked)
        self.unopposed = allowed[0] if alone else None

    def waves(self) -> Iterator[list[Candidate]]:
        """Yields the candidates to score next. The caller fills in their scores before it goes on."""
        if self.unopposed:
            self.finalists = [self.unopposed]
            return
        while wave := self._next_wave():
            yield self._asked(wave)
        if self.goal.fastest and self.goal.max_kl is None:
            self.goal = replace(self.goal, max_kl=self._bar(), confidence=None)
        leaders = self._leaders()
        if wave := [version for leader in leaders if self.goal.allows(leader) for version in leader.tuned]:
            yield self._asked(wave)
        best = (choose([leader, *leader.tuned], self.goal).ranked[0] for leader in leaders)
        self.finalists = choose(best, self.goal).ranked

    @property
    def met(self) -> bool:
        """Whether the pick is within the limits."""
        return bool(self.unopposed or (self.finalists and self.goal.meets(self.finalists[0])))

    def drops(self) -> list[Drop]:
        """Says of each candidate that is no finalist why not."""
        drops = []
        for entrant in self.entrants:
            for version in (entrant, *entrant.tuned):
                if version not in self.finalists:
                    drops.append(self._drop(version, entrant))
        return drops

    @cached_property
    def _screen(self) -> float:
        return self.rules.screen or math.inf

    def _asked(self, wave: list[Candidate]) -> list[Candidate]:
        for candidate in wave:
            candidate.asked = True
        return wave

    def _scored(self) -> list[Candidate]:
        return [each for each in self.entrants if each.loss < math.inf and self.goal.loads(each)]

    def _bar(self) -> float | None:
        """The KL of the best kept candidate or, if none that fits is as good, the lowest of those."""
        kept = [each.loss for each in self._scored() if each.kept]
        fitting = [each.loss for each in self._scored() if self.goal.allows(each)]
        return max(min(kept), min(fitting)) if kept and fitting else None

    def _next_wave(self) -> list[Candidate]:
        left = [each for each in self.entrants if not each.asked and self.goal.loads(each)]
        if self.goal.fastest and (wave := [each for each in left if each.kept or self.goal.allows(each)]):
            return wave
        sure = [each for each in left if each.forecast is None or (each.kept and self.goal.allows(each))]
        known = [each for each in left if each.forecast is not None and self.goal.allows(each)]
        scored = [each for each in self._scored() if self.goal.allows(each)]
        if self.rules.max_kl is not None:
            wave = self._near_the_limit(known, scored, self.rules.max_kl)
        else:  # a forecast leaves out the harm of a quantized cache, so it ranks only those with the same one
            wave = [
                each
                for cache in dict.fromkeys(each.cache_mb for each in known)
                for each in self._near_the_best(
                    *([c for c in part if c.cache_mb == cache] for part in (known, scored))
                )
            ]
        if wave or sure or scored:
            return list(dict.fromkeys([*wave, *sure]))
        # Nothing fits, so the smallest is scored as the one that comes closest.
        smallest = min([*self._scored(), *left], key=lambda each: each.size_mb or 0.0, default=None)
        return [smallest] if smallest in left and smallest is not None else []

    def _near_the_best(self, left: list[Candidate], scored: list[Candidate]) -> list[Candidate]:
        """The best forecasts, one for each finalist, and those near the very best. Failed candidates do not count.

        Where the forecast is trusted, a candidate must be both.
        """
        forecasts = sorted(each.forecast for each in (*left, *scored) if each.forecast is not None)
        best = forecasts[: self.rules.finalists]
        rule = all if self.rules.trust_forecast else any
        return [
            each
            for each in left
            if rule([each.forecast in best, (each.forecast or 0) / self._screen <= best[0]])
        ]

    def _near_the_limit(
        self, left: list[Candidate], scored: list[Candidate], limit: float
    ) -> list[Candidate]:
        """Those that may meet the limit with a smaller file than any that is known to, up to the first that should."""
        known = [each for each in scored if each.forecast]

        def expected(candidate: Candidate) -> float:
            """Corrects the forecast by how far off it was for the scored candidate that is most like it."""
            forecast = candidate.forecast or 0.0
            if not known or not forecast:
                return forecast
            like = min(known, key=lambda each: abs(math.log((each.forecast or 1) / forecast)))
            return forecast * self.goal.upper_bound(like) / (like.forecast or 1)

        smallest = min((each.size_mb or 0 for each in scored if self.goal.meets(each)), default=math.inf)
        left = sorted(
            (each for each in left if (each.size_mb or 0) < smallest), key=lambda each: each.size_mb or 0
        )
        likely = next((each for each in left if expected(each) <= limit), None)
        if likely is not None and not known and self.rules.screen:
            return [likely]  # its score gives the forecasts their scale
        if likely is not None and self.rules.screen:
            left = left[: left.index(likely) + 1]
        if wave := [each for each in left if expected(each) / self._screen <= limit]:
            return wave
        closest = min(left, key=expected, default=None)
        if closest is None or any(
            self.goal.meets(c) or self.goal.upper_bound(c) <= expected(closest) for c in scored
        ):
            return []
        return [closest]

    def _leaders(self) -> list[Candidate]:
        """The best so far, and those that tuning may put ahead of it."""
        if not (ranked := choose(self._scored(), self.goal).ranked):
            return []
        best, others = ranked[0], [each for each in ranked[1:] if self.goal.allows(each)]
        if self.goal.fastest:
            rivals = others
        elif self.rules.max_kl is None or not self.goal.meets(best):
            rivals = [each for each in others if each.loss / self._screen <= best.loss]
        else:
            rivals = [
                each
                for each in others
                if (each.size_mb or 0) < (best.size_mb or 0)
                and self.goal.upper_bound(each) / self._screen <= self.rules.max_kl
            ]
        return [best, *rivals][: self.rules.finalists]

    def _drop(self, candidate: Candidate, entrant: Candidate) -> Drop:
        known = candidate if candidate.size_mb is not None else entrant
        pick = self.finalists[0] if self.finalists else None
        facts = {"file_size_mb": known.size_mb, "forecast_kl": entrant.forecast, "leader": pick and pick.name}
        if not self.goal.loads(known):
            stage, reason = "limit", f"{self.rules.runtime} does not load it"
        elif not self.goal.allows(known):
            cache = f", with a cache of {known.cache_mb:.6g} MB," if known.cache_mb else ""
            limit = "search.sizes_mb" if self.rules.sizes_mb else "search.max_size_mb"
            stage, reason = "limit", f"its file of {known.size_mb:.6g} MB{cache} is over {limit}"
        elif candidate.window_kl:
            stage, reason = "race", "its output on validation text is not finite"
            kl = candidate.loss if candidate.loss < math.inf else None
            facts |= {"windows": len(candidate.window_kl), "kl": kl, "leader_kl": pick and pick.loss}
            if pick and kl is not None:
                reason = (
                    f"KL {kl:.4g} at {known.size_mb:.6g} MB on {len(candidate.window_kl)} validation windows, "
                    f"against {pick.loss:.4g} at {pick.size_mb:.6g} MB for {pick.name}"
                )
        elif candidate.asked:
            stage, reason = "cut", f"not raced, because {OUT_OF_TIME}"
            facts["cut"] = OUT_OF_TIME
        elif candidate is not entrant:
            stage, reason = "tune", "only the finalists are tuned"
        else:
            stage, reason = "screen", f"its forecast KL of {entrant.forecast:.3g} at {known.size_mb:.6g} MB"
            reason += f" leaves it no chance against {pick.name}" if pick else " was not followed up"
        return Drop(candidate.name, reason, {"stage": stage, **facts})


def contests(rules: Search, entrants: list[Candidate]) -> list[Contest]:
    """One for each of `sizes_mb`, among the files that fit no smaller size. A size that adds no file has none."""
    if not (sizes := sorted(set(rules.sizes_mb))):
        return [Contest(rules, entrants)]
    fields: dict[float, list[Candidate]] = {size: [] for size in sizes}
    for each in entrants:
        fields[next((size for size in sizes if (each.size_mb or math.inf) <= size), sizes[-1])].append(each)
    first = next(size for size in sizes if fields[size])
    return [
        Contest(rules.model_copy(update={"max_size_mb": size}), own)
        for size, own in fields.items()
        if own or size < first
    ]
