"""Whether time, memory and disk follow what is held, however many modules and agents there are."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_mabuffers import MultiAgentPrioritizedEpisodeReplayBuffer as Buffer

from .common.measure import in_new_process, in_turn, resident
from .common.report import Ratio, begin, print_table

CAPACITY, LENGTH, TURNS = 20_000, 100, 200
OBS = np.random.default_rng(0).random((LENGTH + 1, 128), np.float32)


def episode_of(steps: int) -> SingleAgentEpisode:
    return SingleAgentEpisode(
        observations=list(OBS[: steps + 1]),
        actions=[0] * steps,
        rewards=[1.0] * steps,
        terminated=True,
        len_lookback_buffer=0,
    ).to_numpy()


def turns(buffer: Any, modules: int, adds_a_turn: int) -> Iterator[None]:
    """Modules take turns at adding episodes. Each item that is taken is one turn."""
    episode = episode_of(LENGTH)
    for module in itertools.cycle(range(modules)):
        episode.module_id = episode.agent_id = f"m{module}"
        for _ in range(adds_a_turn):
            buffer.add(episode)
        yield


def footprint(modules: int, adds_a_turn: int, on_disk: bool) -> float:
    """Resident or disk MB after 200 capacities' worth of steps."""
    list(itertools.islice(turns(Buffer(1000), 2, 10), 3))  # Loads the kernels.
    with tempfile.TemporaryDirectory() as directory:
        before = resident()
        buffer = Buffer(CAPACITY, storage_dir=directory if on_disk else None)
        count = TURNS * CAPACITY // LENGTH // adds_a_turn
        list(itertools.islice(turns(buffer, modules, adds_a_turn), count))
        files = sum(file.stat().st_size for file in Path(directory).iterdir())
        return (files if on_disk else resident() - before) / 1e6


def modules_table(title: str, adds_a_turn: int) -> None:
    """The two buffers fill alternately, and are timed once each module has had a turn."""
    counts, adds = (2, 200), CAPACITY // LENGTH
    players = {modules: turns(Buffer(CAPACITY), modules, adds_a_turn) for modules in counts}
    times: dict[int, list[float]] = {modules: [] for modules in counts}
    for _, modules in itertools.product(range(TURNS + 30), counts):
        start = time.perf_counter()
        list(itertools.islice(players[modules], adds // adds_a_turn))
        times[modules].append((time.perf_counter() - start) / adds * 1e6)
    few, many = (
        [
            statistics.median(times[modules][TURNS:]),
            *(in_new_process(footprint, modules, adds_a_turn, disk) for disk in (False, True)),
        ]
        for modules in counts
    )
    header = [title, "µs an add", "resident MB", "MB in storage_dir"]
    ratios = map(Ratio, np.divide(many, few))
    print_table(header, [["2 modules", *few], ["200 modules", *many], ["ratio", *ratios]])


def updating(policies: int) -> Any:
    """A call that updates one synchronized sample of 32 env steps, policy by policy."""
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent)
    zeros = dict.fromkeys(range(policies), 0)
    episode.add_env_reset(observations=zeros)
    for _ in range(32):
        episode.add_env_step(zeros, zeros, zeros)
    buffer, ids = Buffer(replay_mode="synchronized"), np.arange(32)
    buffer.add(episode)

    def update() -> None:
        for policy in range(policies):
            buffer.update_priorities({policy: (ids, ids + 1.0)})

    return update


def reporting(agents: int) -> Any:
    """`get_metrics` of a buffer of 20 steps that has seen so many agent ids."""
    buffer, episode = Buffer(20), episode_of(5)
    for episode.agent_id in range(agents):
        buffer.add(episode)
    return buffer.get_metrics


def main() -> None:
    begin(__doc__)
    modules_table("each fills the buffer in turn", CAPACITY // LENGTH)
    modules_table("each adds one episode in turn", 1)
    calls = {f"update {n:,} policies one by one": updating(n) for n in (100, 1000)}
    calls |= {f"get_metrics after {n:,} agent ids": reporting(n) for n in (20, 2000)}
    print_table(["call", "ms"], [[name, time / 1e3] for name, time in in_turn(calls).items()])


if __name__ == "__main__":
    main()
