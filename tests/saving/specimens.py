"""A small used buffer of every kind, and further calls to make on it.

`python -m tests.saving.specimens` writes the fixtures that the current format version lacks.
"""

from examples import local_ray

import functools
import json
import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

import rllib_mabuffers
from rllib_mabuffers.core.snapshot import FORMAT_VERSION
from rllib_mabuffers.core.store import ITEMS

from ..batches.helpers import multi, steps
from ..episodes.helpers import chunk, team
from ..storage.test_frames import stacks

FIXTURES = Path(__file__).parent / "fixtures"


def batch_calls(buffer, turn):
    obs = stacks(4, shape=(2, 2, 1), seed=turn)
    a = steps(range(3), turn // 2, t=turn % 2 * 3, end=turn % 2, weights=[2, 3, turn])
    a.update(obs=obs[:3], new_obs=obs[1:], infos=np.array([{}, {"turn": (turn, "x")}, {}]))
    b = steps([turn, -turn], turn, agent=1, end=True, rewards=[0.5, turn])
    buffer.add(multi(a=a, b=b))
    sample = buffer.sample(3).policy_batches
    if hasattr(buffer, "update_priorities"):
        for policy, rows in sample.items():
            buffer.update_priorities({policy: (rows["batch_indexes"], rows["t"] + turn)})
    return {policy: dict(rows) for policy, rows in sample.items()}


def episode_calls(buffer, turn):
    if turn and hasattr(buffer, "update_priorities"):  # For the sample of the turn before.
        backend = getattr(buffer._backend, "_front_backend", buffer._backend)
        count = len(backend.history.latest("default_policy").ids)
        buffer.update_priorities(np.arange(count) + turn, "default_policy")
    finished = team([2, 1], base=turn)
    finished.id_ = f"team {turn}"
    buffer.add([finished, chunk(4 * turn, 4 * turn + 4)])
    sample = buffer.sample_batch(9, n_step=(1, 3), include_extra_model_outputs=True)
    return {module: dict(rows) for module, rows in sample.policy_batches.items()}


def league_calls(buffer, turn):
    """Each turn has a new opponent and new agent ids, so that the first are wholly evicted."""
    episode = MultiAgentEpisode(f"game {turn}", agent_to_module_mapping_fn=lambda a, _: a[:-1])
    agents = ["main" + str(turn % 10), f"past {turn % 9}x"]
    episode.add_env_reset(observations=dict.fromkeys(agents, 10.0 * turn))
    for t in range(1, 4):
        seen, acted = dict.fromkeys(agents, 10.0 * turn + t), dict.fromkeys(agents, t)
        episode.add_env_step(seen, acted, acted, terminateds={"__all__": t == 3})
    buffer.add(episode)
    sample = buffer.sample_batch(300, n_step=2, gamma=0.5).policy_batches
    names = ("batch_indexes", "obs", "new_obs", "rewards", "terminateds")
    return {
        module: [
            sorted(set(zip(*(rows[name].tolist() for name in names), strict=True))),
            buffer.get_added_timesteps(module),
            buffer.get_num_episodes_evicted(module),
        ]
        for module, rows in sample.items()
    }


def path_calls(buffer, turn):
    for t in range(3):
        buffer.add_sample([turn, t], [t], 0.5 * t, [turn, t + 1], t == 2)
    return buffer.random_batch(3)


def game_calls(buffer, turn):
    moves = 2 + turn % 3
    game = rllib_mabuffers.Game(
        observations=np.arange(moves + 1.0)[:, None] + turn,
        actions=np.arange(moves) % 2,
        rewards=np.ones(moves),
        root_values=np.arange(moves) / 2,
        policies=np.full((moves, 2), 0.5),
        to_plays=np.arange(moves + 1) % 2,
        metadata={"agent_id": f"agent {turn % 2}"},
        truncated=turn % 4 == 0,
    )
    buffer.save_game(game)
    sample = buffer.sample(3)
    buffer.update_priorities(sample["batch_indexes"], np.arange(3.0) + turn)
    return sample


def step_calls(buffer, turn):
    for t in range(3 * turn, 3 * turn + 3):
        obs, ends = np.array([[t, 0], [t, 1]], np.float32), [t % 4 == 3, False]
        buffer.add(obs, [t, -t], [1, t], obs + np.float32([1, 0]), ends, [False, t % 5 == 4])
    sample = buffer.sample(5, n_step=2)
    buffer.update_priorities(sample["batch_indexes"], np.arange(5.0) + turn)
    return sample


def still_scene(t):
    """A stack of four frames, in each of which one pixel differs from the background."""
    frames = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    frames[range(4), np.arange(t, t + 4)] = 255
    return frames.reshape(4, 16, 16)


DEMONSTRATIONS = {
    "obs": np.array([still_scene(t) for t in range(100, 104)]),
    "actions": np.arange(4),
    "rewards": np.ones(4),
    "terminateds": np.arange(4) == 3,
}


def frame_calls(buffer, turn):
    for t in range(3 * turn, 3 * turn + 3):
        buffer.add(still_scene(t), t, 0.5, still_scene(t + 1), False, t % 10 == 9)
    sample = buffer.sample(4, n_step=2)
    return sample | {name: zlib.crc32(sample[name].tobytes()) for name in ("obs", "new_obs")}


def update_all_steps(buffer, receipt, _):
    buffer.update_priorities(receipt.ids, np.arange(receipt.width) + receipt.ids[:, None])


def update_as_format_2(buffer, receipt, turn):
    """The releases that wrote format 2 set only a window's drawn step, as the fixture expects."""
    if turn % 2:
        update_all_steps(buffer, receipt, turn)
    else:
        entries, steps = np.nonzero(receipt.step_ids >= 0)
        buffer._backend.trajectories.update_plain(
            receipt.ids[entries], steps + receipt.ids[entries]
        )


def team_step_calls(buffer, turn, update=update_all_steps):
    if turn:  # For the sample of the turn before.
        update(buffer, buffer._backend.history.latest(ITEMS), turn - 1)
    for t in range(3 * turn, 3 * turn + 3):
        agents = ["a", "b"][: 1 + (t % 4 < 2)]
        obs, new_obs = (
            {agent: [n, place] for place, agent in enumerate(agents)} for n in (t, t + 1)
        )
        acted, ends = dict.fromkeys(agents, t), {"a": t % 4 == 3, "b": t % 4 == 1}
        buffer.add(obs, acted, acted, new_obs, ends, False, state=[t], new_state=[t + 1])
    samples = [buffer.sample(3, n_step=2), buffer.sample_sequences(2, 2, burn_in=1)]
    return samples + [buffer.sample_sequences(2) for _ in range(turn % 2)]


@dataclass
class Specimen:
    name: str
    kind: str
    options: dict
    calls: object

    def new(self):
        kind = getattr(rllib_mabuffers, self.kind)
        return kind(**self.options, **{} if self.kind == "ShardedReplay" else {"seed": 5})

    def used(self):
        buffer = self.new()
        for turn in range(7):
            self.calls(buffer, turn)
        return buffer

    def further(self, buffer):
        return [self.calls(buffer, turn) for turn in range(7, 13)]


def batches(name, kind="MultiAgentPrioritizedReplayBuffer", **options):
    return Specimen(name, kind, {"capacity": 13, **options}, batch_calls)


def episodes(name, kind="MultiAgentPrioritizedEpisodeReplayBuffer", **options):
    return Specimen(name, kind, {"capacity": 17, **options}, episode_calls)


TEAM = {"capacity": 13, "agents": ["a", "b"], "alpha": 1}
SPECIMENS = [
    batches("uniform", "MultiAgentReplayBuffer"),
    batches("prioritized", beta=[[0, 0.2], [50, 1]]),
    batches("lockstep", replay_mode="lockstep", replay_sequence_length=2),
    batches("sequences", storage_unit="sequences", replay_sequence_length=3, replay_burn_in=1),
    batches("whole_episodes", storage_unit="episodes"),
    batches("frames", frame_stack=4),
    Specimen(
        "compressed",
        "StepReplay",
        {"capacity": 13, "frame_stack": 4, "compress": True, "demonstrations": DEMONSTRATIONS},
        frame_calls,
    ),
    batches("mixin", "MultiAgentMixInReplayBuffer", replay_ratio=0.5),
    episodes("episodes", "MultiAgentEpisodeReplayBuffer"),
    episodes("prioritized_episodes"),
    episodes("synchronized", replay_mode="synchronized"),
    Specimen("league", "MultiAgentPrioritizedEpisodeReplayBuffer", {"capacity": 8}, league_calls),
    Specimen(
        "games",
        "GameReplay",
        {"window_size": 5, "unroll_steps": 2, "td_steps": 2, "discount": 0.9, "alpha": 1},
        game_calls,
    ),
    Specimen(
        "steps",
        "StepReplay",
        {"capacity": 13, "num_envs": 2, "autoreset": "next_step", "alpha": 1},
        step_calls,
    ),
    Specimen(
        "team", "StepReplay", TEAM, functools.partial(team_step_calls, update=update_as_format_2)
    ),
    Specimen("team_windows", "StepReplay", TEAM, team_step_calls),
    Specimen("paths", "PathReplayBuffer", {"max_replay_buffer_size": 8}, path_calls),
    Specimen(
        "ensemble",
        "EnsembleReplayBuffer",
        {"max_replay_buffer_size": 8, "num_ensemble": 3},
        path_calls,
    ),
]


SHARDED = Specimen(
    "sharded",
    "ShardedReplay",
    {"replay_buffer_config": {"capacity": 26, "seed": 5}, "num_shards": 2},
    batch_calls,
)
SHARDED_EPISODES = Specimen(
    "sharded_episodes",
    "ShardedReplay",
    {
        "replay_buffer_config": {
            "type": "PrioritizedEpisodeReplayBuffer",
            "capacity": 34,
            "seed": 5,
        },
        "num_shards": 2,
    },
    episode_calls,
)
WITH_FIXTURES = [*SPECIMENS, SHARDED, SHARDED_EPISODES]


def as_plain(results):
    """Results as JSON holds them, with floats rounded past what platforms disagree on."""
    text = json.dumps(results, default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda number: round(float(number), 6))


def write_fixtures():
    directory = FIXTURES / f"v{FORMAT_VERSION}"
    directory.mkdir(exist_ok=True)
    local_ray.start()
    for specimen in WITH_FIXTURES:
        buffer, path = specimen.used(), directory / specimen.name
        if not path.with_suffix(".zip").exists():
            buffer.save(path.with_suffix(".zip"))
        _write_once(path.with_suffix(".state"), pickle.dumps(buffer.get_state()))
        if specimen.kind != "ShardedReplay":  # Its pickle only refers to running actors.
            _write_once(path.with_suffix(".pickle"), pickle.dumps(buffer))
        results = json.dumps(as_plain(specimen.further(buffer)))
        _write_once(path.with_suffix(".json"), results.encode())


def _write_once(path, content):
    if not path.exists():
        path.write_bytes(content)


if __name__ == "__main__":
    write_fixtures()
