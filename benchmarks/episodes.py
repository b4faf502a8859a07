"""The prioritized episode buffer beside RLlib's: adding one-step chunks, sampling, updating."""

from examples import demo, local_ray

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from .common.measure import in_turn
from .common.report import Ratio, begin, print_table

AGENTS, LENGTH = range(4), 100


def chunks(size: int) -> Iterator[MultiAgentEpisode]:
    """Episodes of four agents with a module each, cut as an env runner cuts them."""
    obs = dict(enumerate(np.random.default_rng(0).random((len(AGENTS), 16), np.float32)))
    while True:
        episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: f"m{agent}")
        episode.add_env_reset(observations=obs)
        for t in range(1, LENGTH + 1):
            actions, rewards = dict.fromkeys(AGENTS, 1), dict.fromkeys(AGENTS, 1.0)
            episode.add_env_step(obs, actions, rewards, terminateds={"__all__": t == LENGTH})
            if t % size == 0:
                chunk, episode = episode, episode if t == LENGTH else episode.cut(1)
                yield chunk.to_numpy()


def filled(package: Any, capacity: int) -> Any:
    buffer = package.MultiAgentPrioritizedEpisodeReplayBuffer(capacity, alpha=0.6)
    whole = next(chunks(LENGTH))
    for number in range(capacity // LENGTH + 1):
        whole.id_ = str(number)
        buffer.add(whole)
    return buffer


def adding(source: Iterator[Any], buffers: dict[str, Any]) -> dict[str, float]:
    """Microseconds a chunk. A round is long enough for RLlib to evict in it."""
    times = {name: [] for name in buffers}
    for _ in range(15):
        episode = list(itertools.islice(source, LENGTH))
        for name, buffer in buffers.items():
            start = time.perf_counter()
            for chunk in episode:
                buffer.add([chunk])
            times[name].append((time.perf_counter() - start) / LENGTH * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def adding_from_runner(config: Any, theirs: type) -> dict[str, float]:
    """The same for the chunks of a real env runner, which carry spaces and model outputs."""
    algo = config.build_algo()
    ours = rllib_mabuffers.MultiAgentPrioritizedEpisodeReplayBuffer
    buffers = {"RLlib, 10^4": theirs(10**4), "ours, 10^4": ours(10**4)}
    episodes = algo.env_runner.sample(num_timesteps=11_000)
    for buffer, episode in itertools.product(buffers.values(), episodes):
        buffer.add(episode)
    times = adding(itertools.chain.from_iterable(iter(algo.env_runner.sample, None)), buffers)
    algo.stop()
    return times


def report(title: str, times: dict[str, float]) -> None:
    base = next(iter(times.values()))
    print_table([title, "µs", "RLlib / this"], [[n, t, Ratio(base / t)] for n, t in times.items()])


def main() -> None:
    begin(__doc__)
    small, large = (filled(rllib_mabuffers, capacity) for capacity in (10**4, 10**6))
    theirs = filled(rllib, 10**4)
    errors = itertools.cycle(np.random.default_rng(0).random((1009, 256)))
    request = {"n_step": 3, "gamma": 0.99, "beta": 0.4}

    def by_episodes(buffer: Any) -> None:
        buffer.sample(256, **request)
        for agent in AGENTS:
            buffer.update_priorities(next(errors), f"m{agent}")

    def by_columns(buffer: Any) -> None:
        batches = buffer.sample_batch(256, **request).policy_batches
        buffer.update_priorities(
            {m: (b["batch_indexes"], next(errors)) for m, b in batches.items()}
        )

    sampling = {
        "RLlib, 10^4, sample": lambda: by_episodes(theirs),
        "ours, 10^4, sample": lambda: by_episodes(small),
        "ours, 10^4, sample_batch": lambda: by_columns(small),
        "ours, 10^6, sample_batch": lambda: by_columns(large),
    }
    report("sample 4 x 256 and update", in_turn(sampling, seconds=0.3))
    buffers = {"RLlib, 10^4": theirs, "ours, 10^4": small, "ours, 10^6": large}
    report("add a step: 4 agents, no spaces", adding(chunks(1), buffers))
    local_ray.start()
    config = demo.cartpoles("RLlib", 3, 10**4)
    report(
        "add a step: CartPole, 3 agents",
        adding_from_runner(config, rllib.MultiAgentPrioritizedEpisodeReplayBuffer),
    )
    config = DQNConfig().environment("CartPole-v1")
    report(
        "add a step: CartPole, 1 agent",
        adding_from_runner(config, rllib.PrioritizedEpisodeReplayBuffer),
    )


if __name__ == "__main__":
    main()
