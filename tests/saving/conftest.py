import warnings

import pytest


@pytest.fixture(autouse=True)
def _one_policy_has_no_frames():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "frame_stack=4 saves nothing")
        yield
