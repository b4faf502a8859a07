from examples import local_ray

import gc
import inspect
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.core.contract", "tests.joint.world")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# Each of RLlib's connectors calls `inspect.stack()`, which reads the source around every frame.
# Where a frame has no file, as pytest's first ones, it searches all modules every time.
inspect.stack.__defaults__ = (0,)
inspect.modulesbyfile |= dict.fromkeys(["<string>", "<frozen runpy>"], "__main__")


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all of torch's and Ray's objects.


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture
def ray_running():
    """A local Ray, shared by the tests that need one."""
    import ray

    if not ray.is_initialized():
        local_ray.start(num_cpus=8, object_store_memory=500 * 2**20)


def pytest_sessionfinish():
    import ray

    ray.shutdown()
