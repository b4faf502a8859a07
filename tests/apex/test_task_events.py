"""Ape-X's frequent calls leave nothing in Ray's record of tasks."""

import collections
import time

import pytest
import ray

from tests.algorithms.helpers import trained
from tests.apex.helpers import small
from tests.helpers import task_events

pytestmark = pytest.mark.usefixtures("ray_running")


def recorded_calls(actors):
    """How often Ray has recorded each method of `actors`."""
    # The driver reports its calls in order, so once these are on record, all earlier ones are.
    marks = [actor.__ray_call__.remote(lambda _: None) for actor in actors]
    ray.get(marks)
    ids, deadline = {actor._actor_id.binary() for actor in actors}, time.monotonic() + 60
    while True:
        tasks = [event.task_info for event in task_events()]
        if {mark.task_id().binary() for mark in marks} <= {task.task_id for task in tasks}:
            names = (task.name.rpartition(".")[2] for task in tasks if task.actor_id in ids)
            return collections.Counter(names)
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


@pytest.mark.slow
def test_feeding_and_updating_are_not_recorded():
    with trained(small(runners=1).learners(num_learners=1), 3) as (algo, result):
        assert result["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"] > 0
        groups = algo.env_runner_group, algo.learner_group
        calls = recorded_calls([a for g in groups for a in g._worker_manager.actors().values()])
    assert calls["__ray_call__"] == 2
    assert not calls.keys() & {"apply", "feed", "update"}
