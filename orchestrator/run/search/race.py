"""The rules of one race, apart from who computes its scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.choice.paired import standard_error, t_reach
from orchestrator.spec import Search


@dataclass(frozen=True)
class Drop:
    """Why a candidate was dropped from a race."""

    candidate: str
    reason: str
    evidence: dict[str, Any]


@dataclass
class Race:
    """Candidates by name, and what is known of each."""

    rules: Search
    alive: list[str]
    errors: dict[str, float] = field(default_factory=dict)
    """These are the errors of the candidates' fits on a sample of rows."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """These are the KLs of the windows so far. Position i is the same window for every candidate."""

    @property
    def decided(self) -> bool:
        """Whether only finalists are left."""
        return len(self.alive) <= self.rules.finalists

    def rounds(self) -> Iterator[tuple[int, int]]:
        """Yields the start and stop of each round's windows. Each round doubles their total."""
        start, stop = 0, self.rules.first_windows
        while start < self.rules.max_windows:
            yield start, stop
            start, stop = stop, min(2 * stop, self.rules.max_windows)

    def screen(self, groups: Sequence[Sequence[str]]) -> list[Drop]:
        """Drops fits far worse than the best of their group. Errors of two groups are not comparable."""
        assert self.rules.screen is not None
        drops = []
        for group in groups:
            known = sorted((name for name in group if name in self.errors), key=self.errors.__getitem__)
            for name in known[self.rules.finalists :]:
                error, best = self.errors[name], self.errors[known[0]]
                if error > self.rules.screen * best:
                    times = f"{error / best:.3g} times" if best and math.isfinite(error) else "far above"
                    reason = f"its fit error on a sample of rows is {times} that of {known[0]}"
                    facts = {"fit_error": _finite(error), "leader": known[0], "leader_fit_error": best}
                    drops.append(Drop(name, reason, {"stage": "screen", **facts}))
        return self._remove(drops)

    def judge(self) -> list[Drop]:
        """Drops the candidates that, by a one-sided paired t bound, cannot beat the last finalist by the margin."""
        drops = []
        for name, facts in self._challengers():
            if facts["kl"] is None:
                drops.append(Drop(name, "its output on validation text is not finite", facts))
            elif (
                facts["lower_bound"] is not None
                and facts["lower_bound"] >= -self.rules.margin * facts["leader_kl"]
            ):
                verdict = "worse" if facts["lower_bound"] > 0 else f"at best {self.rules.margin:.0%} better"
                drops.append(Drop(name, f"{_standing(facts)}: {verdict}", facts))
        return self._remove(drops)

    def close(self, why: str) -> list[Drop]:
        """Ends an undecided race, and ranks its candidates by the scores so far."""
        drops = []
        for name, compared in self._challengers():
            facts = compared | {"stage": "cut", "cut": why}
            standing = _standing(facts) if facts["kl"] is not None else "not raced"
            drops.append(Drop(name, f"{standing}: not ruled out when {why}", facts))
        return self._remove(drops)

    def _challengers(self) -> list[tuple[str, dict[str, Any]]]:
        """Compares each candidate behind the finalists with the last finalist."""
        ranked, places = self._ranked(), self.rules.finalists
        return [(name, self._compare(name, ranked[places - 1])) for name in ranked[places:]]

    def _ranked(self) -> list[str]:
        """Ranks by mean KL on the windows that all candidates have, then by fit error, and then in the spec's order."""
        common = min((len(self.scores[name]) for name in self.alive if self.scores.get(name)), default=0)

        def rank(name: str) -> tuple[float, float]:
            mean = _mean(self.scores.get(name, [])[:common])
            return math.inf if mean is None else mean, self.errors.get(name, math.inf)

        return sorted(self.alive, key=rank)

    def _compare(self, name: str, leader: str) -> dict[str, Any]:
        pairs = list(zip(self.scores.get(name, ()), self.scores.get(leader, ()), strict=False))
        own, theirs = _mean([pair[0] for pair in pairs]), _mean([pair[1] for pair in pairs])
        stderr = bound = None
        if len(pairs) > 1 and own is not None and theirs is not None:
            stderr = standard_error([a - b for a, b in pairs])
            bound = own - theirs - t_reach(stderr, len(pairs), self.rules.confidence)
        return {
            "stage": "race",
            "windows": len(pairs),
            "kl": own if theirs is not None else None,
            "leader": leader,
            "leader_kl": theirs,
            "stderr": stderr,
            "lower_bound": bound,
            "confidence": self.rules.confidence,
            "window_kl": [_finite(pair[0]) for pair in pairs],
            "leader_window_kl": [_finite(pair[1]) for pair in pairs],
            "fit_error": _finite(self.errors.get(name, math.nan)),
        }

    def _remove(self, drops: list[Drop]) -> list[Drop]:
        out = {drop.candidate for drop in drops}
        self.alive[:] = [name for name in self.alive if name not in out]
        return drops


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _mean(values: Sequence[float]) -> float | None:
    return _finite(sum(values) / len(values)) if values else None


def _standing(facts: Mapping[str, Any]) -> str:
    return (
        f"KL {facts['kl']:.4g} on {facts['windows']} validation windows, "
        f"against {facts['leader_kl']:.4g} for {facts['leader']}"
    )
