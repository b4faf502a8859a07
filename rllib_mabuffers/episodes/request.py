"""The options of an episode buffer, and the arguments of its `sample`."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ..compat.chunks import OUTPUT, STATE_OUT
from ..core import Query, options
from ..trajectory_backend import TrajectorySettings

_MODES = ("independent", "synchronized", "lockstep")
_NO_KEYWORDS = {"defaults", "unknown", "return"}


def is_synchronized(replay_mode: Any) -> bool:
    """Whether a `replay_mode` asks for the same env steps for all modules."""
    return options.choice("replay_mode", replay_mode, _MODES) != "independent"


@dataclass(frozen=True)
class EpisodeSettings(TrajectorySettings):
    replay_mode: str
    num_learners: int
    batch_size_B: int
    batch_length_T: int
    metrics_num_episodes_for_smoothing: int
    include_extra_model_outputs: bool
    state_key: str | None
    modules_to_store: list[Hashable] | None
    store_others_as: Hashable | None


@dataclass
class Request:
    """The checked arguments of one call of `sample` or `sample_batch`."""

    count: int
    query: Query
    beta: Any
    infos: bool
    ids: bool
    to_numpy: bool


def parse(
    defaults: EpisodeSettings,
    num_items: Any = None,
    *,
    batch_size_B: Any = None,
    batch_length_T: Any = None,
    n_step: Any = 1,
    gamma: Any = 0.99,
    beta: Any = None,
    include_infos: bool = False,
    include_extra_model_outputs: bool | None = None,
    include_ids: bool = False,
    replay_mode: Any = None,
    modules_to_sample: Iterable[Hashable] | None = None,
    lookback: Any = 0,
    min_batch_length_T: Any = 0,
    to_numpy: bool = False,
    sample_episodes: bool = True,
    **unknown: Any,
) -> Request:
    """Check the arguments of `sample`. Those left out come from the buffer's `defaults`."""
    if unknown:
        options.warn_of_unknown("sample", unknown, parse.__annotations__.keys() - _NO_KEYWORDS)
    if not options.flag("sample_episodes", sample_episodes):
        options.warn_once(
            "sample_episodes", "sample ignores sample_episodes=False; use sample_batch."
        )
    if num_items is not None and batch_size_B is not None:
        raise ValueError("give either num_items or batch_size_B, not both")
    count = batch_size_B if num_items is None else num_items
    length = defaults.batch_length_T if batch_length_T is None else batch_length_T
    length = options.integer("batch_length_T", length, 0, options.MOST_STEPS)
    lookback = options.integer("lookback", lookback, 0, options.MOST_STEPS)
    burn_in = options.integer("min_batch_length_T", min_batch_length_T, 0)
    horizons = _horizons(n_step)
    if length <= 1 and not (length and lookback and horizons == (1, 1)):
        length = 0
        if burn_in:
            options.warn_once(
                "burn_in", "sample ignores min_batch_length_T: it draws no sequences."
            )
    elif horizons != (1, 1):
        raise ValueError(f"n_step must be 1 when sequences are sampled, got {n_step!r}")
    elif burn_in >= length:
        raise ValueError(f"min_batch_length_T must be less than {length}, got {burn_in}")
    infos = options.flag("include_infos", include_infos or False)
    outputs = include_extra_model_outputs
    outputs = defaults.include_extra_model_outputs if outputs is None else outputs
    columns = (OUTPUT + "*",) * options.flag("include_extra_model_outputs", outputs)
    query = Query(
        groups=options.optional_ids("modules_to_sample", modules_to_sample),
        layout="steps" if is_synchronized(replay_mode or defaults.replay_mode) else "rows",
        window="sequence" if length else "transition",
        n_step=horizons,
        gamma=options.number("gamma", gamma),
        length=length,
        burn_in=burn_in,
        lookback=lookback,
        columns=columns + (STATE_OUT,) * bool(length or lookback) + ("infos",) * infos,
    )
    return Request(
        count=options.count("num_items", defaults.batch_size_B if count is None else count, 0),
        query=query,
        beta=beta,
        infos=infos,
        ids=options.flag("include_ids", include_ids),
        to_numpy=options.flag("to_numpy", to_numpy or False),
    )


def _horizons(n_step: Any) -> tuple[int, int]:
    given = n_step if isinstance(n_step, list | tuple) else [1 if n_step is None else n_step] * 2
    bounds = [options.integer("n_step", value, 1, options.MOST_HORIZON) for value in given]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(f"n_step must be a number or (lowest, highest), got {n_step!r}")
    return bounds[0], bounds[1]
