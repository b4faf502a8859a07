import numpy as np


def flat(lengths, terminated=(), following=True):
    """Episodes whose observations are (episode, step). Those not `terminated` are truncated."""
    episodes = np.arange(len(lengths)).repeat(lengths)
    steps = np.concatenate([np.arange(length) for length in lengths])
    last, ends = steps + 1 == np.take(lengths, episodes), np.isin(episodes, terminated)
    table = {
        "observations": np.stack([episodes, steps], 1).astype(np.float32),
        "actions": steps % 2,
        "rewards": 10.0 * episodes + steps,
        "terminals": last & ends,
        "timeouts": last & ~ends,
    }
    if following:
        table["next_observations"] = table["observations"] + np.float32([0, 1])
    return table


def transitions(buffer):
    """(obs, action, reward, next obs, terminated, truncated) of every row."""
    frame = buffer.to_pandas()
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
    return [tuple(np.asarray(own).tolist() for own in row) for row in frame[names].to_numpy()]


def rows_of(table):
    names = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
    return list(zip(*(table[name].tolist() for name in names), strict=True))


def sample_of(buffer, count, **options):
    if hasattr(buffer, "sample_batch"):
        return buffer.sample_batch(count, **options)["default_policy"]
    return buffer.sample(count, **options)


def update(buffer, ids, errors):
    if hasattr(buffer, "sample_batch"):
        buffer.update_priorities({"default_policy": (ids, errors)})
    else:
        buffer.update_priorities(ids, errors)
