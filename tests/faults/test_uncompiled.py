"""With Numba's compiler switched off, as debuggers and coverage tools do, buffers act alike."""

import json
import warnings

import numpy as np

from rllib_mabuffers import StepReplay, load

from ..programs import run_python
from ..saving.specimens import SPECIMENS, as_plain, still_scene


def results():
    """What every kind of buffer samples, after it was saved to the working directory and loaded."""
    warnings.filterwarnings("ignore", ".* saves nothing")
    found = {}
    for specimen in SPECIMENS:
        specimen.used().save("buffer")
        found[specimen.name] = specimen.further(load("buffer"))
    replay = StepReplay(9, frame_stack=4, compress=True, seed=0)
    for t in range(12):  # These frames are channel-last, and their changes lie far apart.
        obs, new_obs = (np.tile(still_scene(n), (1, 8, 1)).T for n in (t, t + 1))
        replay.add(obs, t, 0.5, new_obs, False, False)
    replay.set_state(replay.get_state())
    return as_plain(found | {"large frames": replay.sample(3, n_step=2)})


PROGRAM = f"""
from examples import local_ray
import json, warnings
from {__name__} import results
from rllib_mabuffers.core.common.kernel import IS_COMPILED

assert not IS_COMPILED
warnings.simplefilter("error", RuntimeWarning)
print(json.dumps(results()))
"""


def test_every_kind_of_buffer_samples_what_it_does_when_compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled = results()
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert json.loads(run_python(["-c", PROGRAM], tmp_path).splitlines()[-1]) == compiled
