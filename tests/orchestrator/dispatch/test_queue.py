from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.dispatch.queue import TaskQueue
from orchestrator.tasks import Hardware, Task, WorkerInfo

WORKERS = [WorkerInfo(Hardware("cpu", "1", "1", "1"), f"host{n}", n, 1) for n in range(4)]
A, B, C, _ = WORKERS


def task(model="m", cost=1.0, **fields):
    trial = SimpleNamespace(model=SimpleNamespace(fingerprint=model), dtype="float32")
    return Task("run", trial, print, cost=cost, **fields)


def queue_of(*tasks):
    queue = TaskQueue()
    queue.add(tasks)
    return queue


def test_long_tasks_start_first():
    queue = queue_of(task(cost=1), task(cost=9), task(cost=4))
    assert [queue.take(A, 1)[0].cost for _ in range(3)] == [9, 4, 1]
    assert queue.take(A, 1) is None


def test_a_worker_stays_on_its_model_until_that_is_done():
    queue = queue_of(*(task(model, cost) for model, cost in [("big", 3), ("small", 2)] * 3))
    order = [queue.take(worker, 2)[0].model[0] for worker in (A, B, B, A, B, B)]
    assert order == ["big", "small", "small", "big", "small", "big"]


def test_one_model_is_spread_over_all_workers_with_even_shares_of_siblings():
    queue = queue_of(*(task(fit_key="fit") for _ in range(19)))
    assert [1 + len(queue.take(worker, 4)[1]) for worker in WORKERS] == [5, 5, 5, 4]


def test_siblings_go_to_the_worker_that_fitted_them_unless_another_would_idle():
    queue = queue_of(*(task(fit_key="fit") for _ in range(6)))
    _, siblings = queue.take(A, 1)
    assert len(siblings) == 5
    assert queue.take(A, 1) == (siblings[0], [])
    assert queue.take(B, 2) == (siblings[3], [siblings[4]])


def test_tasks_of_other_fits_or_models_are_no_siblings():
    queue = queue_of(
        task(fit_key="a"),
        task(fit_key="b"),
        task("other", 0.1, fit_key="a"),
        task(fit_key="a"),
        task(cost=0.5),
    )
    first, siblings = queue.take(A, 1)
    assert [(each.model, each.fit_key) for each in siblings] == [(first.model, "a")]


def test_a_task_follows_the_worker_that_holds_its_fit():
    queue = queue_of(task(), task())
    queue.take(A, 2), queue.take(B, 2)
    later, other = task(cost=9, follows=B), task()
    queue.add([later, other])
    assert (queue.take(A, 2)[0], queue.take(B, 2)[0]) == (other, later)


def test_a_barred_node_gets_none_of_that_model():
    queue = queue_of(task("unseen", 9), task("seen"))
    queue.bar(("unseen", "float32"), A.node)
    assert queue.take(A, 2)[0].model[0] == "seen"
    assert queue.take(A, 2) is None
    assert queue.take(C, 2)[0].model[0] == "unseen"


@given(
    st.lists(
        st.tuples(st.sampled_from("xyz"), st.floats(0.1, 9), st.sampled_from([None, 1, 2])), max_size=40
    ),
    st.randoms(),
)
def test_each_task_comes_out_once_whoever_dies(shapes, rng):
    tasks = [task(model, cost, fit_key=fit_key) for model, cost, fit_key in shapes]
    queue, taken = queue_of(*tasks), []
    while queue:
        worker = rng.choice(WORKERS)
        taken.append(queue.take(worker, 4)[0])
        if rng.random() < 0.3:
            queue.forget(worker)
    assert sorted(map(id, taken)) == sorted(map(id, tasks))
    assert abs(queue.cost) < 1e-6
