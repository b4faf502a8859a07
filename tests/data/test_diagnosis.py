import json

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer, StepReplay
from rllib_mabuffers.cli import inspect_plot, inspection, main

from .helpers import flat


def troubled():
    """Four episodes, of which the first will have lost a step."""
    table = flat([3, 2, 4, 3], terminated=[0, 1, 3])
    table["observations"][7] = table["next_observations"][6] = np.nan
    table["next_observations"][4, 0] = np.inf
    return table | {"priority": np.arange(12.0) % 9 + 1}


def policy_in(buffer, directory, capsys):
    buffer.save(directory / "buffer")
    assert main(["inspect", str(directory / "buffer"), "--json"]) == 0
    (policy,) = json.loads(capsys.readouterr().out)["policies"].values()
    return policy


def assert_findings(policy):
    assert (policy["terminated"], policy["truncated"]) == (3, 1)
    assert [policy["returns"][name] for name in ("count", "min", "max")] == [3, 21, 93]
    assert [policy["lengths"][name] for name in ("min", "max")] == [2, 4]
    assert policy["action_counts"] == {"actions": {"0": 6, "1": 5}}
    assert policy["non_finite"]["obs"] == {"count": 2, "row": 6, "episode": 2, "step": 2}
    top = {"priority": 9, "reward": 23, "row": 7, "episode": 2, "step": 3}
    assert policy["highest_priorities"][0] == top


def test_the_findings_on_linked_rows(new, tmp_path, capsys):
    buffer = new(11)
    with pytest.warns(UserWarning, match="only its last 11"):
        buffer.add_dataset(troubled())
    policy = policy_in(buffer, tmp_path, capsys)
    assert_findings(policy)
    assert policy["non_finite"]["last obs"] == {"count": 1, "row": 3, "episode": 1, "step": 1}
    assert main(["inspect", str(tmp_path / "buffer"), "--plot", str(tmp_path / "plot.png")]) == 0
    assert "NOT FINITE: 2 in obs, first at episode 2, step 2" in capsys.readouterr().out


def test_the_findings_on_a_batch_buffer(tmp_path, capsys):
    names = ["obs", "actions", "rewards", "terminateds", "truncateds", "new_obs", "weights"]
    columns, buffer = (
        dict(zip(names, troubled().values(), strict=True)),
        MultiAgentPrioritizedReplayBuffer(11),
    )
    episodes, steps = flat([3, 2, 4, 3])["observations"].T.astype(int)
    buffer.add(SampleBatch(columns | {"eps_id": episodes, "t": steps}))
    assert_findings(policy_in(buffer, tmp_path, capsys))


def test_values_that_are_not_finite_are_found_in_shared_frames(tmp_path, capsys):
    frames, replay = (
        np.arange(6, dtype=np.float32) * np.ones((3, 3, 1), np.float32),
        StepReplay(9, frame_stack=2),
    )
    frames[0, 0, 3] = np.nan
    for t in range(4):
        replay.add(frames[..., t : t + 2], 0, 0, frames[..., t + 1 : t + 3], False, False)
    found = policy_in(replay, tmp_path, capsys)["non_finite"]
    assert found == {"obs": {"count": 2, "row": 2, "episode": 0, "step": 2}}


def test_panels_that_say_nothing_are_left_out(tmp_path):
    replay = StepReplay(9, alpha=1)
    for t in range(3):
        replay.add(t, 0.5 * t, 1.0, t + 1, False, False)
    replay.save(tmp_path / "buffer")
    contents = inspection.inspect(tmp_path / "buffer")
    panels = inspect_plot._panels(
        contents.summary["policies"]["steps"], contents.values["steps"], str
    )
    assert panels.keys() == {"ages", "actions"}


def test_agents_that_share_a_policy_are_named(tmp_path, capsys):
    replay = StepReplay(9, agents=["a", "b"], alpha=1)
    for t, alive in enumerate(["ab", "a", "a"]):
        obs, new_obs = ({agent: float(own) for agent in alive} for own in (t, t + 1))
        rewards = {agent: np.nan if agent == "b" else 0.0 for agent in alive}
        ended = {agent: agent == "b" for agent in alive}
        replay.add(
            obs, dict.fromkeys(alive, 0), rewards, new_obs, ended, dict.fromkeys(alive, False)
        )
    policy = policy_in(replay, tmp_path, capsys)
    assert policy["agent_rows"] == {"a": 3, "b": 1}
    assert policy["non_finite"]["rewards"]["agent"] == "b"
    assert main(["inspect", str(tmp_path / "buffer")]) == 0
    text = capsys.readouterr().out
    assert "Rows of its 2 agents: a: 3, b: 1" in text
    assert "first at episode 0, agent b, step 0" in text


def test_of_rows_with_one_priority_those_with_large_rewards_are_shown(tmp_path, capsys):
    table = flat([9], terminated=[0]) | {"priority": [1.0] + [2.0] * 8}
    table["rewards"][[0, 7]] = 900, -500
    (replay := StepReplay(9, alpha=1)).add_dataset(table)
    first = policy_in(replay, tmp_path, capsys)["highest_priorities"][0]
    assert (first["step"], first["reward"]) == (7, -500)
