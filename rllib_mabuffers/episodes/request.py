"""The arguments of `sample`."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ..compat.chunks import OUTPUT, STATE_OUT
from ..core import Window, options

_MODES = ("independent", "synchronized", "lockstep")
_NO_KEYWORDS = {"defaults", "unknown", "return"}


def is_synchronized(replay_mode: Any) -> bool:
    """Whether a `replay_mode` asks for the same env steps for all modules."""
    return options.choice("replay_mode", replay_mode, _MODES) != "independent"


@dataclass
class Request:
    """The checked arguments of one call of `sample` or `sample_batch`."""

    count: int
    window: Window
    beta: Any
    modules: list[Hashable] | None
    infos: bool
    ids: bool
    to_numpy: bool


def parse(
    defaults: dict[str, Any],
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
    length = defaults["batch_length_T"] if batch_length_T is None else batch_length_T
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
    name = "include_extra_model_outputs"
    outputs = defaults[name] if include_extra_model_outputs is None else include_extra_model_outputs
    outputs = options.flag(name, outputs)

    def reads(column: str) -> bool:
        if column.startswith(OUTPUT):
            return outputs or (column == STATE_OUT and bool(length or lookback))
        return infos and column == "infos"

    gamma = options.number("gamma", gamma)
    synchronized = is_synchronized(replay_mode or defaults["replay_mode"])
    return Request(
        count=options.count("num_items", defaults["batch_size_B"] if count is None else count, 0),
        window=Window(horizons, gamma, length, burn_in, lookback, synchronized, reads),
        beta=beta,
        modules=options.optional_ids("modules_to_sample", modules_to_sample),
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
