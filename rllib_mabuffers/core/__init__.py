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
dump
    A buffer's contents as plain values and streams of arrays, from which states and snapshots
    are made.
head, tail
    The oldest id or position that is held, and one past the newest. They never wrap around: a
    ring buffer keeps position p in *slot* ``p % size``.
mass
    An item's priority to the power of alpha. Items are drawn in proportion to it.
fresh
    Not yet served by the *mix-in*, which starts a sample with new items in order of arrival and
    fills the rest with drawn (*replayed*) ones.

Every change has two steps. ``stage`` validates and allocates, but leaves the contents unchanged.
``commit`` cannot fail. That is how one call is all or nothing across several tables.
"""

from .buffer import Backend, Buffer, backend_of, from_dump
from .columns.factory import ColumnFactory
from .columns.loose_rows import as_stored
from .columns.schema import Schema
from .common import casting, dumps, nests, options, refusals, subclasses
from .common.dumps import Dump
from .common.guard import signals_waiting
from .common.kernel import kernel, prefetch
from .common.nests import Array, Data
from .common.refusals import Warner
from .demonstrations import Sources, is_demonstration
from .hindsight import Hindsight
from .items.values import STATE, GroupRows, Items, Sample
from .joint.sampler import JointSample
from .joint.teams import TeamSample
from .mixture import Mixture
from .runs import ragged
from .runs.chunks import TERMINATED, TRUNCATED, AgentSteps, EpisodeChunk, WholeRuns, imported_id
from .runs.continuation import same_rows
from .runs.transition_stream import TransitionStream
from .runs.unfinished import UnfinishedEpisodes
from .runs.window import Window
from .selection.priorities import PriorityRule, check_priorities, flat_update, mean_priorities
from .selection.quota import Draw, Mass
from .snapshot import atomic, manifest, row_facts, snapshots
from .snapshot.footprint import leaf_columns
from .snapshot.summary import GroupSummary, summarize
from .table import Share, Table
from .trajectories import Trajectories
from .vector_trajectories import LaneRows, VectorStep, VectorTrajectories
from .windows import WindowSample

__all__ = [
    "STATE",
    "TERMINATED",
    "TRUNCATED",
    "AgentSteps",
    "Array",
    "Backend",
    "Buffer",
    "ColumnFactory",
    "Data",
    "Draw",
    "Dump",
    "EpisodeChunk",
    "GroupRows",
    "GroupSummary",
    "Hindsight",
    "Items",
    "JointSample",
    "LaneRows",
    "Mass",
    "Mixture",
    "PriorityRule",
    "Sample",
    "Schema",
    "Share",
    "Sources",
    "Table",
    "TeamSample",
    "Trajectories",
    "TransitionStream",
    "UnfinishedEpisodes",
    "VectorStep",
    "VectorTrajectories",
    "Warner",
    "WholeRuns",
    "Window",
    "WindowSample",
    "as_stored",
    "atomic",
    "backend_of",
    "casting",
    "check_priorities",
    "dumps",
    "flat_update",
    "from_dump",
    "imported_id",
    "is_demonstration",
    "kernel",
    "leaf_columns",
    "manifest",
    "mean_priorities",
    "nests",
    "options",
    "prefetch",
    "ragged",
    "refusals",
    "row_facts",
    "same_rows",
    "signals_waiting",
    "snapshots",
    "subclasses",
    "summarize",
]  # fmt: skip
