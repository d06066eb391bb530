"""Keeps as many Ray actors as the cluster has room for and the queue needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orchestrator.cluster.cluster import Cluster
from orchestrator.cluster.joined import on_node
from orchestrator.dispatch.causes import death_cause
from orchestrator.dispatch.worker import Worker
from orchestrator.planning.machine import Node
from orchestrator.tasks import Outcome, WorkerInfo
from orchestrator.text import duration
from quant.errors import DeviceError

SURVEY_SECONDS = 2.0
START_SECONDS = 900.0
"""The longest that a placed worker may take to import its libraries and open its device."""
EMPTY_SECONDS = 60.0
"""Without --wait, a run ends this long after it has lost its last usable node."""
PROGRESS_GROUP = "progress"
"""An actor answers about its progress on a thread of its own. All its other calls share one thread."""
_BUSY_NOTICE_SECONDS = 20.0
_SPARE_DEMAND = 8
_DEATHS_AT_START = 5


@dataclass(eq=False)
class Member:
    """One actor. A `broken` one could not start, and is kept so that its GPU is not handed out again."""

    actor: Any
    state: Literal["pending", "starting", "ready", "broken"] = "pending"
    awaited: Any = None
    """The reference of the call that it is working on."""
    since: float = 0.0
    node: Node | None = None
    info: WorkerInfo | None = None
    dataset: str | None = None
    """The label of the data that it holds."""
    question: Any = None
    """The reference of an unanswered question about its current task's progress."""
    asked: float = 0.0
    failure: str | None = None
    """Why it did not start."""


class Pool:
    """Starts, replaces and releases workers. Actors that no node has room for tell the autoscaler to add nodes."""

    def __init__(
        self,
        cluster: Cluster,
        limit: int | None,
        wait: bool,
        wait_timeout: float | None,
        note: Callable[[str], None],
    ) -> None:
        self._wait_timeout = wait_timeout
        self._cluster, self._limit, self._wait, self._note = cluster, limit, wait, note
        as_actor = ray.remote(max_restarts=0, max_task_retries=0, concurrency_groups={PROGRESS_GROUP: 1})
        self._actor_class = as_actor(Worker)
        self.members: list[Member] = []
        self.nodes: list[Node] = []
        """The nodes that have room for a worker."""
        self.capacity = 0
        self._surveyed = self._stalled = 0.0
        self._deaths = 0
        self._last_failure = ""

    def resize(self, tasks: int, barred: int) -> None:
        """Asks for one worker for each task, up to a limit. The `barred` workers can take none, and do not count."""
        if time.monotonic() - self._surveyed > SURVEY_SECONDS:
            self._survey()
        broken = sum(member.state == "broken" for member in self.members)
        room = self.capacity if self._cluster.local else self.capacity + max(_SPARE_DEMAND, self.capacity)
        wanted = min(min(tasks, self._limit or tasks) + broken + barred, room)
        while len(self.members) < wanted:
            self.add()
        for state in ("pending", "starting"):
            for member in [member for member in reversed(self.members) if member.state == state]:
                if len(self.members) > wanted:
                    self.release(member)

    def add(self, node: Node | None = None) -> Member:
        """Asks Ray for one more worker, on this node or on any."""
        if not self._surveyed:
            self._survey()
        place = {"scheduling_strategy": on_node(node)} if node and not self._cluster.local else {}
        actor = self._actor_class.options(**self._cluster.actor_options(), **place).remote()
        self.members.append(member := Member(actor, awaited=actor.locate.remote(), node=node))
        return member

    def advance(self, member: Member) -> None:
        """Takes a worker through its start, now that its last call has ended."""
        try:
            answer = ray.get(member.awaited)
        except ray.exceptions.RayError as error:
            self._died_at_start(member, death_cause(error))
            return
        member.awaited = None
        if member.state == "pending":
            if not self._cluster.local and all(node.id != answer for node in self.nodes):
                self._survey()
            member.node = next(
                (node for node in self.nodes if self._cluster.local or node.id == answer), None
            )
            if member.node is None:
                self.release(member)  # the node has gone again
                return
            member.state, member.since = "starting", time.monotonic()
            member.awaited = member.actor.start.remote(self._cluster.setup(member.node))
        elif answer.fault:
            self._broke(member, answer)
        else:
            member.state, member.info, self._deaths = "ready", answer.value, 0

    def release(self, member: Member) -> None:
        """Ends a worker, which frees its GPU at once."""
        self.members.remove(member)
        ray.kill(member.actor)

    def watch(self) -> None:
        """Tells the user why there is no worker, and raises if there will never be one."""
        now = time.monotonic()
        for member in [m for m in self.members if m.state == "starting" and now - m.since > START_SECONDS]:
            self._died_at_start(member, f"it had not started after {duration(START_SECONDS)}")
        if any(member.state in ("starting", "ready") for member in self.members):
            self._stalled = 0.0
            return
        self._stalled = self._stalled or now
        broken = sum(member.state == "broken" for member in self.members)
        if broken and broken >= self.capacity:
            raise DeviceError(self._last_failure)
        if self._wait_timeout and not self._cluster.local and now - self._stalled > self._wait_timeout:
            cause = "other jobs may hold it" if self.capacity else self._cluster.unmet(self._cluster.nodes())
            raise DeviceError(
                f"the cluster gave no worker in {duration(self._wait_timeout)} (resources.wait_timeout): {cause}"
            )
        if not self.capacity:
            unmet = self._cluster.unmet(self._cluster.nodes())
            if not self._wait and now - self._stalled > EMPTY_SECONDS:
                raise DeviceError(
                    f"{unmet}. Run the same command to continue, and add --wait to wait for nodes"
                )
            self._note(f"waiting: {unmet}")
        elif now - self._stalled > _BUSY_NOTICE_SECONDS and not self._cluster.local:
            self._note(
                f"waiting for Ray to place a worker ({self._cluster.request}); other jobs may hold the cluster"
            )

    def _survey(self) -> None:
        self.nodes = self._cluster.usable(self._cluster.nodes())
        self.capacity = sum(
            map(self._cluster.workers_on if self._cluster.local else self._cluster.request.slots, self.nodes)
        )
        self._surveyed = time.monotonic()
        alive = {node.id for node in self.nodes}
        for member in [m for m in self.members if m.state == "broken" and m.node and m.node.id not in alive]:
            self.release(member)

    def _broke(self, member: Member, outcome: Outcome) -> None:
        assert member.node is not None
        member.state, member.failure = "broken", outcome.error
        self._last_failure = f"a worker on {member.node.name} cannot start: {outcome.error}"
        if len(self.members) > 1:
            self._note(self._last_failure)

    def _died_at_start(self, member: Member, cause: str) -> None:
        self.release(member)
        member.failure = f"it died as it started: {cause}"
        self._deaths += 1
        where = f" on {member.node.name}" if member.node else ""
        working = any(other.state == "ready" for other in self.members)
        if not working and self._deaths >= _DEATHS_AT_START + 2 * len(self.members):
            raise DeviceError(f"workers keep dying as they start, the last one{where}: {cause}")
        self._note(f"a worker{where} died as it started: {cause}")
