"""The buffers whose exports by release 0.2 are in `fixtures`. Never change either."""

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import MultiAgentReplayBuffer, PrioritizedEpisodeReplayBuffer, StepReplay


def steps():
    replay = StepReplay(7, alpha=1)
    for t in range(9):
        obs, new_obs = (
            {"image": np.full((2, 3), n, np.uint8), "pair": (np.float16(n), n)} for n in (t, t + 1)
        )
        further = {"weight": t + 1, "terminal": t == 5, "env_id": t % 2, "note": f"é{t}"}
        replay.add(obs, t % 2, t / 2, new_obs, t == 3, t == 6, **further)
    return replay


def team():
    replay = StepReplay(9, agents=["a", 1], alpha=1)
    for t in range(4):
        obs, new_obs = ({"a": np.full((2, 2), n, np.float32), 1: n} for n in (t, t + 1))
        actions = {"a": np.float32([t, 0.5])} | ({1: t} if t < 2 else {})
        ends = {"a": t == 3, 1: t == 1}
        rewards = dict.fromkeys(actions, 1.0)
        replay.add(obs, actions, rewards, new_obs, ends, False, state=[t], new_state=[t + 1])
    return replay


def episodes():
    buffer = PrioritizedEpisodeReplayBuffer(9)
    episode = SingleAgentEpisode(
        observations=[0, 1, 2],
        actions=[0, 1],
        rewards=[1, 2],
        infos=[{}, {"said": "é"}, {"pair": (1, 2)}],
        extra_model_outputs={"action_logp": [-0.5, -1.5]},
        truncated=True,
        len_lookback_buffer=0,
    )
    buffer.add(episode, weight=3)
    return buffer


def batches():
    buffer, obs = MultiAgentReplayBuffer(9), np.arange(4, dtype=np.float32)[:, None]
    batch = {"obs": obs[:-1], "new_obs": obs[1:], "actions": [0, 1, 0], "rewards": [1.0, 2.0, 3.0]}
    batch["terminateds"] = [False, False, True]
    timed = batch | {"truncateds": [False] * 3, "eps_id": [7] * 3, "t": [0, 1, 2]}
    buffer.add(MultiAgentBatch({"a": SampleBatch(batch), "b": SampleBatch(timed)}, 3))
    return buffer


BUFFERS = {make.__name__: make for make in (steps, team, episodes, batches)}
