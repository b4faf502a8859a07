"""Snapshots: their files, their older formats, and what can be told of them without loading."""

from .archive import FORMAT_VERSION, IN_CHECKPOINT, Path, copy_in, opened, save, write
from .atomic import replacing
from .inspection import (
    GroupSummary,
    RunFacts,
    leaf_columns,
    non_finite_counts,
    run_facts,
    summarize,
)
from .manifest import from_text, to_text
from .migrate import migrated, migrated_policy

__all__ = [
    "FORMAT_VERSION", "IN_CHECKPOINT", "GroupSummary", "Path", "RunFacts", "copy_in", "from_text",
    "leaf_columns", "migrated", "migrated_policy", "non_finite_counts", "opened", "replacing",
    "run_facts", "save", "summarize", "to_text", "write",
]  # fmt: skip
