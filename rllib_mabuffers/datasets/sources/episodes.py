"""An iterable of episodes: dicts, data frames, or RLlib's own."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core import Data, nests, refusals
from ..dataset import Batch, Source, Wanted, everything, is_a
from ..layout import Layout
from ..naming import Naming
from ..progress import progress
from ..spool import Spool
from . import arrays


def read(episodes: Iterable[Any], naming: Naming, allow_pickle: bool, spool: Spool) -> Source:
    """Any but a sequence is run through once, now. What it raises itself is passed on as it is."""

    def batches_of(number: int, episode: Any, wanted: Wanted) -> Iterator[Batch]:
        with refusals.reading(f"episode {number}"):
            if isinstance(episode, Mapping):
                yield from arrays.batches(episode, naming, wanted, episode=number)
            elif is_a(episode, "pandas", "DataFrame"):
                from . import frames

                yield from frames.batches(episode, naming, wanted, allow_pickle, number)
            elif is_a(episode, "ray", "SingleAgentEpisode", "MultiAgentEpisode"):
                for table in _agents_rows(episode):
                    found = arrays.batches(table, naming, wanted, episode=number)
                    yield from (batch._replace(layout=Layout()) for batch in found)
            else:
                raise ValueError(f"expected a dict of its steps, got {type(episode).__name__}")

    def batches(wanted: Wanted) -> Iterator[Batch]:
        each = (batches_of(number, own, wanted) for number, own in enumerate(episodes))
        return itertools.chain.from_iterable(each)

    if isinstance(episodes, Sequence):
        return Source(batches)
    places = []
    with progress("Reading", None) as bar:
        for batch in batches(everything):
            places.append(spool.put(batch))
            bar.update(batch.rows)
    return Source(lambda _: map(spool.get, places))


def _agents_rows(episode: Any) -> Iterator[Data]:
    from ...compat.chunks import OUTPUT, read_chunks  # Its caller has imported Ray already.
    from ...compat.modules import StoredModules

    (chunk,) = read_chunks(episode, StoredModules())
    for steps in (steps for steps in chunk.agents if steps.rows):
        t, is_last = np.arange(steps.rows), np.arange(steps.rows) == steps.rows - 1
        table = {name.removeprefix(OUTPUT): values for name, values in steps.data.items()}
        for name, end in steps.end.items():
            table[name] = nests.map_leaves(lambda *own: nests.join(own), table[name], end)
        yield table | {
            "t": t + steps.t_started,
            "env_step": steps.env_steps,
            "agent_id": nests.objects([steps.agent]).repeat(steps.rows),
            "module_id": nests.objects([steps.group]).repeat(steps.rows),
            "terminateds": is_last & steps.terminated,
            "truncateds": is_last & steps.truncated,
        }
