"""Whole episodes of a team: ours beside a bare NumPy gather and TorchRL's slice sampler.

All three give the same padded columns. The gather knows that no agent dies, and draws evenly.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rllib_mabuffers import StepReplay

from .common.measure import in_turn, resident
from .common.report import Ratio, begin, print_table

AGENTS, OBS, STATE, ACTIONS = 5, 80, 120, 11
EPISODES, LONGEST, BATCH = 5000, 120, 32
Episode = dict[str, np.ndarray]
_SEEN = ("obs", "action_mask", "state")


def lengths_of(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(20, LONGEST + 1, count)


def episodes(count: int) -> Iterator[Episode]:
    """Every column has a row for each step, and one more for the last observation."""
    rng = np.random.default_rng(1)
    for length in lengths_of(count):
        rows = length + 1, AGENTS
        yield {
            "obs": rng.random((*rows, OBS), np.float32),
            "action_mask": rng.random((*rows, ACTIONS)) < 0.7,
            "state": rng.random((length + 1, STATE), np.float32),
            "actions": rng.integers(ACTIONS, size=rows),
            "rewards": rng.random(rows, np.float32),
            "terminateds": np.repeat(np.arange(length + 1)[:, None] == length - 1, AGENTS, 1),
            "truncateds": np.zeros(rows, bool),
        }


def team_steps(count: int) -> Iterator[dict[str, Any]]:
    """The arguments of `StepReplay.add` for each step of `count` episodes."""
    for own in episodes(count):
        for t in range(len(own["obs"]) - 1):
            obs, new_obs = ({n: own[n][at] for n in ("obs", "action_mask")} for at in (t, t + 1))
            step = {name: own[name][t] for name in own if name not in _SEEN}
            state, new_state = own["state"][t : t + 2]
            yield step | {"obs": obs, "new_obs": new_obs, "state": state, "new_state": new_state}


def ours(count: int) -> Callable[[], Any]:
    replay = StepReplay(int(lengths_of(count).sum()), agents=range(AGENTS), alpha=0.6)
    for step in team_steps(count):
        replay.add(**step)
    return lambda: replay.sample_sequences(BATCH)


def numpy_gather(count: int) -> Callable[[], Any]:
    lengths, rng = lengths_of(count), np.random.default_rng(0)
    starts, size = np.cumsum(lengths + 1) - lengths - 1, (lengths + 1).sum()
    # The last row stays zero, and is the padding.
    ring = {n: np.zeros((size + 1, *v.shape[1:]), v.dtype) for n, v in next(episodes(1)).items()}
    for start, own in zip(starts, episodes(count), strict=True):
        for name, values in own.items():
            ring[name][start : start + len(values)] = values

    def sample() -> Episode:
        drawn = rng.integers(count, size=(BATCH, 1))
        offsets = np.arange(lengths[drawn].max() + 1)
        real = offsets[:-1] < lengths[drawn]
        seen = np.where(offsets <= lengths[drawn], starts[drawn] + offsets, size)
        steps = np.where(real, seen[:, :-1], size)
        batch = {n: column.take(seen if n in _SEEN else steps, 0) for n, column in ring.items()}
        return batch | {"loss_mask": real, "alive": real[..., None].repeat(AGENTS, -1)}

    return sample


def torchrl(count: int) -> Callable[[], Any]:
    import torch
    from tensordict import TensorDict
    from torchrl import data

    torch.set_num_threads(1)
    sampler = data.SliceSampler(
        num_slices=BATCH, traj_key="episode", strict_length=False, cache_values=True,
        truncated_key=None,
    )  # fmt: skip
    storage = data.LazyTensorStorage(int((lengths_of(count) + 1).sum()))
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH * (LONGEST + 1))
    for number, own in enumerate(episodes(count)):
        rows = len(own["obs"])
        columns = {"episode": np.full(rows, number), "t": np.arange(rows), **own}
        buffer.extend(TensorDict({n: torch.from_numpy(v) for n, v in columns.items()}, [rows]))

    def sample() -> Any:
        flat = buffer.sample()
        entries, offsets = (flat["t"] == 0).cumsum(0) - 1, flat["t"]
        shape, batch = (BATCH, int(offsets.max()) + 1), {}
        for name, values in flat.exclude("episode", "t").items():
            batch[name] = values.new_zeros(*shape, *values.shape[1:])
            batch[name][entries, offsets] = values
        return batch

    sample.unpadded = buffer.sample  # type: ignore[attr-defined]
    return sample


PEERS = {"ours": ours, "NumPy gather": numpy_gather, "TorchRL": torchrl}


def main() -> None:
    begin(__doc__)
    calls, memory = {}, {}
    for name, make in PEERS.items():
        make(40)()  # Imports and compiled code are not the episodes' memory.
        before, calls[name] = resident(), make(EPISODES)
        calls[name]()
        memory[name] = (resident() - before) / 1e6
    times = in_turn(calls | {"TorchRL, not padded": calls["TorchRL"].unpadded}, rounds=15)
    rows = [
        [name, t / 1e3, Ratio(t / times["ours"]), memory.get(name)] for name, t in times.items()
    ]
    print_table([f"{BATCH} whole episodes", "ms", "this / ours", "resident MB"], rows)


if __name__ == "__main__":
    main()
