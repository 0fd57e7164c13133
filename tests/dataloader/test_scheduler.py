import random

import pytest

from dataloader.engine.scheduler import BUDGET, Scheduler
from dataloader.worker.messages import Result, Status, Task


def scheduler_for(count, workers=2, **options):
    tasks = (Task(number, 0, None) for number in range(count))
    options = {"adaptive": True, "in_order": True, "rotate": False} | options
    return Scheduler(tasks, workers, 2, **options)


def answer(scheduler, worker, **fields):
    number = next(iter(scheduler.queues[worker]))
    scheduler.finish(Result(number, Status.BATCH, None, worker=worker, **fields))


@pytest.mark.parametrize("seed", range(50))
def test_every_task_is_delivered_once_under_any_timing(seed):
    rng = random.Random(seed)
    options = {name: rng.random() < 0.5 for name in ("adaptive", "in_order", "rotate")}
    scheduler, delivered = scheduler_for(200, rng.randint(1, 5), **options), []
    while not scheduler.done:
        scheduler.assign()
        if busy := [worker for worker, queue in enumerate(scheduler.queues) if queue]:
            answer(
                scheduler,
                rng.choice(busy),
                fetch=10 ** rng.uniform(-6, 0),
                nbytes=1 << rng.randrange(30),
            )
        while rng.random() < 0.7 and (result := scheduler.pop()):
            delivered.append(result.number)
    assert (delivered if options["in_order"] else sorted(delivered)) == list(range(200))


def test_the_first_round_is_dealt_in_rotation():
    dealt = scheduler_for(100, 3).assign()
    assert [[task.number for task in tasks] for tasks in dealt.values()] == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(("nbytes", "window"), [(1000, 64), (BUDGET // 10, 10), (BUDGET, 4)])
def test_a_straggler_is_overtaken_as_far_as_the_budget_allows(nbytes, window):
    scheduler, answered = scheduler_for(1000), 0
    while scheduler.assign() or scheduler.queues[1]:
        answer(scheduler, 1, fetch=0.1, nbytes=nbytes)
        answered += 1
    assert answered + len(scheduler.queues[0]) == window and scheduler.pop() is None
