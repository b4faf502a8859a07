import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_mabuffers import MultiAgentEpisodeReplayBuffer, MultiAgentPrioritizedEpisodeReplayBuffer

CLASSES = [MultiAgentEpisodeReplayBuffer, MultiAgentPrioritizedEpisodeReplayBuffer]
P = "default_policy"


def prioritized(capacity=100, **options):
    defaults = {"alpha": 1, "beta": 1, "eps": 0, "seed": 0}
    return MultiAgentPrioritizedEpisodeReplayBuffer(capacity, **defaults | options)


def chunk(start, stop, id_="e", base=0, end=None, **fields):
    """Steps `start` to `stop` of one agent. Step t has the observation base + t and reward 1."""
    defaults = {
        "observations": [np.float32(base + t) for t in range(start, stop + 1)],
        "actions": list(range(start, stop)),
        "rewards": [1.0] * (stop - start),
        "terminated": end == "terminated",
        "truncated": end == "truncated",
    }
    return SingleAgentEpisode(id_, t_started=start, len_lookback_buffer=0, **defaults | fields)


def team(lives, modules=None, base=0):
    """A finished episode. Agent `a` takes `lives[a]` steps, and sees base + 100 a + t."""
    modules = modules or {agent: f"m{agent}" for agent in range(len(lives))}
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: modules[agent])
    episode.add_env_reset(observations={a: float(base + 100 * a) for a in range(len(lives))})
    for t in range(1, max(lives) + 1):
        alive = [agent for agent, life in enumerate(lives) if t <= life]
        episode.add_env_step(
            {agent: float(base + 100 * agent + t) for agent in alive},
            dict.fromkeys(alive, 0),
            dict.fromkeys(alive, 1.0),
            terminateds={agent: t == lives[agent] for agent in alive},
            extra_model_outputs={agent: {"state_out": {"h": np.full(2, t)}} for agent in alive},
        )
    return episode


def table(buffer, *columns, module=P, **request):
    """The distinct transitions of a small buffer, in order."""
    batch = buffer.sample_batch(4000, **request)[module]
    return sorted(set(zip(*(batch[name].tolist() for name in columns), strict=True)))
