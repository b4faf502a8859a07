"""RLlib's option names, in all the spellings that its configs use."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from ..core import options, prioritization

DEFAULT_BETA = 0.4
"""Used for `sample(beta=None)`, which RLlib calls once a change of type drops its own default."""

_PRIORITY_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "alpha": options.number,
    "beta": options.schedule,
    "eps": options.number,
}
_PRIORITY_KEYS = {p + name for name in _PRIORITY_PARSERS for p in ("", "prioritized_replay_")}
_IDLE_ALPHAS = (0, 0.6, 1)
"""The alphas that a uniform buffer accepts silently: 0, and the defaults found in any config."""
_PASSED_BY_RLLIB = {
    "_enable_replay_buffer_api",
    "learning_starts",
    "metrics_num_episodes_for_smoothing",
    "no_local_replay_buffer",
    "num_steps_sampled_before_learning_starts",
    "prioritized_replay",
    "replay_buffer_shards_colocated_with_driver",
    "type",
    "worker_side_prioritization",
}


def priority_options(default_alpha: float, *sources: Mapping[str, Any]) -> dict[str, Any]:
    """`alpha`, `beta` and `eps`, from either spelling in any of `sources`."""
    found: dict[str, Any] = {"alpha": default_alpha, "beta": DEFAULT_BETA, "eps": 1e-6}
    for name, parse in _PRIORITY_PARSERS.items():
        given = [
            (key, parse(key, source[key]))
            for source in sources
            for key in (name, f"prioritized_replay_{name}")
            if source.get(key) is not None
        ]
        if any(value != given[0][1] for _, value in given):
            settings = " and ".join(f"{key}={value}" for key, value in given)
            raise ValueError(f"{settings} disagree; give one of them")
        if given:
            found[name] = given[0][1]
    return found


def warn_of_unknown(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Warn, once for each, of the keys in `given` that mean nothing to `owner` or RLlib."""
    ours = [key for key in given if key not in _PASSED_BY_RLLIB]
    options.warn_of_unknown(owner, ours, {*known, *_PRIORITY_KEYS})


def arguments(scope: Mapping[str, Any]) -> dict[str, Any]:
    """All of a constructor's arguments by name, from ``locals()`` on its first line."""
    named = {k: v for k, v in scope.items() if k not in ("self", "kwargs", "__class__")}
    return {**named, **scope["kwargs"]}


def given_weight(weight: Any, policy_id: Hashable) -> float | None:
    """The priority that `add`'s `weight` gives a policy's items, or None if it gives none."""
    if weight is not None and isinstance(weight, Mapping):
        weight = weight.get(policy_id)
    if weight is None:
        return None
    checked = prioritization.check_priorities(weight, "weight")
    if len(checked) != 1:
        raise ValueError(f"weight must be one number, got {len(checked)}")
    return float(checked[0])


def warn_of_idle_priorities(owner: str, prioritized: bool, given: Mapping[str, Any]) -> None:
    """Warn of options that contradict whether the buffer is `prioritized`, except for defaults."""
    switch = given.get("prioritized_replay")
    if switch not in (None, -1) and options.flag("prioritized_replay", switch) != prioritized:
        message = f"{owner} ignores prioritized_replay={switch!r}: the buffer's type decides that."
        options.warn_once((owner, "prioritized_replay"), message)
    # Beta and eps change nothing where all priorities are equal, so they are not ignored.
    if not prioritized and priority_options(0, given)["alpha"] not in _IDLE_ALPHAS:
        options.warn_once((owner, "alpha"), f"{owner} has no priorities, so it ignores alpha.")


def warn_of_idle_weight(owner: str) -> None:
    options.warn_once((owner, "weight"), f"{owner} has no priorities, so it ignores weight.")
