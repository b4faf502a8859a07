import contextlib
import resource
import signal
import sys

import numpy as np
import ray
from ray.core.generated.gcs_pb2 import TaskEvents

import rllib_mabuffers

PACKAGE = rllib_mabuffers.__path__[0]


def assert_same(left, right):
    """Equal in structure, dtype and value."""
    if hasattr(left, "policy_batches"):
        assert left.count == right.count
        assert_same(left.policy_batches, right.policy_batches)
    elif isinstance(left, dict):
        assert left.keys() == right.keys()
        for key in left:
            assert_same(left[key], right[key])
    elif isinstance(left, tuple | list):
        assert type(left) is type(right)
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif isinstance(left, np.ndarray) and left.dtype == object:
        assert_same(left.tolist(), right.tolist())
    else:
        np.testing.assert_array_equal(left, right, strict=True)


@contextlib.contextmanager
def file_size_limit(size):
    """Writes beyond `size` bytes of any file fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def task_events():
    """Ray's record of tasks."""
    state = ray._private.state.state
    state.node_table()  # It connects on first use.
    accessor = getattr(state, "_global_state_accessor", None) or state.global_state_accessor
    return list(map(TaskEvents.FromString, accessor.get_task_events()))


def is_interrupted(call, after):
    """Run `call`, and press Ctrl-C once this package has made `after` calls of its own."""

    def count(frame, event, _):
        nonlocal after
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            after -= 1
            if after == 0:
                signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(count)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)
    return False
