"""Works out what one step of several envs adds, as `joining` does for chunks.

A *lane* is one agent's place in one env. Lane ``env * width + agent`` has a record of the run that
it is writing, and each env has a record of its episode.
"""

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array
from . import links
from .continuation import equal_row

SLOT, OWNER, T, LAST_ROW_STEP, HAS_ENDED = range(5)
"""A lane's record: its run's slot and owner, the step that it makes next, the id of the env step of
its newest row (-1 if it has none in this episode), and whether its agent has ended."""

EPISODE, LAST_STEP, PHASE = range(3)
"""An env's record: its episode's number, the id of its newest env step, and its phase."""
IDLE, RUNNING, JUST_ENDED = range(3)

DROPPED, ENDS, CONTINUES, OPENS, JOINS = range(5)
"""What becomes of a lane in a step. From `CONTINUES` on it gets a row. With `ENDS` it gets none,
but its run ends. It opens a run with `OPENS` in an episode's first step, and later with `JOINS`."""

NO_ROW, SAME, DIFFERENT = range(3)
"""Whether a lane was given a row, and how its observation compares with its run's last one."""


@kernel
def held_slots(lanes: Array, chosen: Array, head: int) -> Array:
    """The slots of the `chosen` lanes' runs, with 0 for lanes whose run is not held."""
    slots = np.zeros(len(chosen), np.int64)
    for i in range(len(chosen)):
        if lanes[chosen[i], LAST_ROW_STEP] >= head:
            slots[i] = lanes[chosen[i], SLOT]
    return slots


@kernel
def compare(lanes: Array, chosen: Array, head: int, ends: Array, obs: Array, given: Array) -> None:
    """Set `given` for the `chosen` lanes, whose observations and runs' `ends` are plain arrays."""
    held, new = ends.reshape(len(ends), -1), np.ascontiguousarray(obs).reshape(len(obs), -1)
    for i, lane in enumerate(chosen):
        same = lanes[lane, LAST_ROW_STEP] >= head and equal_row(held, lanes[lane, SLOT], new, i)
        given[lane] = SAME if same else DIFFERENT


@kernel
def plan(
    envs: Array, lanes: Array, given: Array, endings: Array, done: Array,
    skips_resets: bool, head: int, first: int, episode: int,
) -> tuple[Array, Array, int, int, int]:  # fmt: skip
    """Advance the records `envs` and `lanes` by one step, except for the slots of new runs.

    `endings` has the ending bits of each env's agents. A further lane, if there is one, is the
    state's. New env steps get ids from `first` on, and new episodes numbers from `episode` on.

    Returns:
        Each lane's fate, the envs that made a step, the next episode's number, how many runs open
        or end without a row, and how many episodes were cut off by an unexpected observation.
    """
    width, agents = len(lanes) // len(envs), endings.shape[1]
    fates, stepped = np.zeros(len(lanes), np.int8), np.empty(len(envs), np.int64)
    steps = unusual = cut_off = 0
    for env in range(len(envs)):
        low, last, phase = env * width, envs[env, LAST_STEP], envs[env, PHASE]
        acts = differs = flagged = returns = lives = False
        for agent in range(agents):
            lane, ending = low + agent, endings[env, agent]
            lives |= lanes[lane, LAST_ROW_STEP] >= 0 and not lanes[lane, HAS_ENDED]
            if given[lane] != NO_ROW and not (
                ending and phase == RUNNING and lanes[lane, HAS_ENDED]
            ):
                fates[lane], acts, flagged = OPENS, True, flagged or ending > 0
                returns |= lanes[lane, HAS_ENDED] > 0
            elif ending and phase == RUNNING and not lanes[lane, HAS_ENDED]:
                lanes[lane, HAS_ENDED] = 1
                if lanes[lane, LAST_ROW_STEP] >= head:
                    fates[lane] = ENDS
                    unusual += 1
        if acts and width > agents and given[low + agents] != NO_ROW:
            fates[low + agents] = OPENS
        for lane in range(low, low + width):
            goes_on = lanes[lane, LAST_ROW_STEP] == last and last >= head
            if fates[lane] == OPENS and goes_on and given[lane] == DIFFERENT:
                # After an episode's end, only the agents' observations tell of a reset by hand.
                differs |= (
                    lane < low + agents if phase == JUST_ENDED else not lanes[lane, HAS_ENDED]
                )
        if not acts:
            envs[env, PHASE] = JUST_ENDED if phase == RUNNING and done[env] else phase
            continue
        if skips_resets and phase == JUST_ENDED and not (differs or flagged):
            fates[low : low + width], envs[env, PHASE] = DROPPED, IDLE
            continue
        # If all have ended and one of them acts again, an expected joiner never came.
        was_over = phase != RUNNING or (returns and not lives)
        starts = was_over or differs
        if starts:
            cut_off += not was_over
            envs[env, EPISODE], episode = episode, episode + 1
        for lane in range(low, low + width):
            if starts:
                lanes[lane, LAST_ROW_STEP], lanes[lane, HAS_ENDED] = -1, 0
                fates[lane] = DROPPED if fates[lane] == ENDS else fates[lane]
            if fates[lane] != OPENS:
                continue
            if lanes[lane, LAST_ROW_STEP] == last >= 0 and not lanes[lane, HAS_ENDED]:
                fates[lane] = CONTINUES if last >= head else JOINS
            else:
                fates[lane], lanes[lane, T] = OPENS if starts else JOINS, 0
            unusual += fates[lane] != CONTINUES
            lanes[lane, T] += 1
            lanes[lane, LAST_ROW_STEP] = first + steps
            lanes[lane, HAS_ENDED] = lane < low + agents and endings[env, lane - low] > 0
        envs[env, LAST_STEP], envs[env, PHASE] = first + steps, JUST_ENDED if done[env] else RUNNING
        stepped[steps] = env
        steps += 1
    return fates, stepped[:steps], episode, unusual, cut_off


@kernel
def new_records(
    envs: Array, lanes: Array, chosen: Array, fates: Array, endings: Array, about: Array
) -> tuple[Array, Array, Array]:
    """For the rows of the `chosen` lanes, after `plan`: their `LINKS`, `ABOUT` and run slots."""
    width = len(lanes) // len(envs)
    new_links = np.zeros((len(chosen), 5), np.int32)
    new_about, slots = np.zeros((len(chosen), 4), np.int64), np.empty(len(chosen), np.int64)
    for i, lane in enumerate(chosen):
        env, agent = divmod(lane, width)
        slots[i] = new_links[i, links.RUN] = lanes[lane, SLOT]
        new_links[i, links.PREVIOUS] = links.JOINED if fates[lane] == JOINS else 0
        new_links[i, links.STEP] = min(lanes[lane, T] - 1, links.MOST)
        new_links[i, links.ITEM] = envs[env, LAST_STEP]
        new_about[i, links.LAST] = about[slots[i], links.LAST] if fates[lane] == CONTINUES else -1
        new_about[i, links.OWNER], new_about[i, links.EPISODE] = (
            lanes[lane, OWNER],
            envs[env, EPISODE],
        )
        if agent < endings.shape[1]:
            new_about[i, links.ENDING] = endings[env, agent]
    return new_links, new_about, slots
