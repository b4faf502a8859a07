import tree
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_mabuffers import EpisodeReplayBuffer
from rllib_mabuffers.algorithms.collect.runner import collect
from rllib_mabuffers.core import chunks

SMALL = {name: [8] for name in ("fcnet_hiddens", "head_fcnet_hiddens", "fusionnet_hiddens")}
LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
PATHS = ("collector", "rllib")


def by_halves(config):
    """The agents of `Uneven` on two modules."""
    return config.multi_agent(
        policies={"ab", "cd"}, policy_mapping_fn=lambda agent, *_: "ab" if agent < "c" else "cd"
    )


def on_path(config, path):
    """Naming RLlib's runner class makes it run its own loop."""
    config = config.copy(copy_frozen=False)
    if path == "rllib":
        kind = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
        config.env_runners(env_runner_cls=kind)
    return config


def runner_of(config, path="collector"):
    config = on_path(config.for_its_env(), path)
    return config.env_runner_cls(config=config, worker_index=0)


def filled(runner, fragments, path="collector", **options):
    """A buffer with the runner's next fragments, which the loop `path` must have made."""
    buffer = EpisodeReplayBuffer(100_000, **options)
    for _ in range(fragments):
        samples = collect(runner)
        assert all(isinstance(own, chunks.EpisodeChunk) == (path == "collector") for own in samples)
        buffer.add(samples)
    return buffer


def agents_of(episode):
    return getattr(episode, "agent_episodes", None) or {None: episode}


def figures(runner):
    """The runner's results that are no times, by their paths."""
    logger = MetricsLogger(root=True)
    logger.aggregate([runner.get_metrics()], key="runner")
    found = dict(tree.flatten_with_path(logger.peek("runner")))
    left_out = ("time", "connector", "env_to_module", "duration", "sample/", "throughput")
    paths = {"/".join(map(str, path)) + "/": value for path, value in found.items()}
    return {path: value for path, value in paths.items() if not any(n in path for n in left_out)}
