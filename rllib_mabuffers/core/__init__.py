"""The core of every buffer: it stores, evicts, draws, reads, updates and saves arrays.

A *front* is a package that builds public buffers on the core, such as `batches` or `episodes`. It
imports these names and nothing else from the core. The core imports neither Ray nor torch, and
knows a front's column names only through its `Schema`. It uses these words:

row
    One agent's one step, across all columns. Its *position* is its number in order of arrival.
group
    Rows that have the same columns, such as one policy's.
item
    The rows that are drawn and evicted as one: a step, a sequence, an episode or an env step.
id
    An item's number in order of arrival. Ids start from 0 and are never reused.
table
    Groups of rows, the items that they form, and the priorities.
run
    One agent's consecutive steps in one episode.
store
    Something to draw from: a table, trajectories, a mixture of stores, or a set of shards.
dump
    A buffer's contents as plain values and streams of arrays, from which states and snapshots
    are made.
head, tail
    The oldest id or position that is held, and one past the newest. They never wrap around: a
    ring buffer keeps position p in *slot* ``p % size``. A run's slot is likewise its place in the
    array of runs, and an agent's slot its place on a joint sample's agent axis.
mass
    An item's priority to the power of alpha. Items are drawn in proportion to it.
fresh
    Not yet served by the *mix-in*, which starts a sample with new items in order of arrival and
    fills the rest with drawn (*replayed*) ones.

Every change has two steps. ``stage`` validates and allocates, but leaves the contents unchanged.
``commit`` cannot fail. That is how one call is all or nothing across several tables.
"""

from . import snapshot as snapshots
from .buffer import Backend, Buffer, backend_of
from .columns import loose_rows
from .columns.factory import ColumnFactory
from .columns.schema import Schema
from .common import casting, dumps, nests, options, refusals, subclasses
from .common.dumps import Dump
from .common.guard import signals_waiting, waiting_signals
from .common.kernel import kernel, prefetch
from .common.nests import Array, Data
from .mixture import Mixture
from .selection import prioritization
from .selection.quota import Mass
from .store import STATE, Part, Query, Receipt, Sample, Store
from .table import GroupRows, Items, Table
from .trajectories import chunks, observations
from .trajectories.hindsight import Hindsight
from .trajectories.rehearsal import Rehearsal
from .trajectories.step_writer import LaneRows, StepRules, VectorStep
from .trajectories.store import Trajectories

__all__ = [
    "STATE",
    "Array",
    "Backend",
    "Buffer",
    "ColumnFactory",
    "Data",
    "Dump",
    "GroupRows",
    "Hindsight",
    "Items",
    "LaneRows",
    "Mass",
    "Mixture",
    "Part",
    "Query",
    "Receipt",
    "Rehearsal",
    "Sample",
    "Schema",
    "StepRules",
    "Store",
    "Table",
    "Trajectories",
    "VectorStep",
    "backend_of",
    "casting",
    "chunks",
    "dumps",
    "kernel",
    "loose_rows",
    "nests",
    "observations",
    "options",
    "prefetch",
    "prioritization",
    "refusals",
    "signals_waiting",
    "snapshots",
    "subclasses",
    "waiting_signals",
]
