"""A child process's copy of a buffer draws samples of its own."""

import copy
import multiprocessing
import pickle

import pytest
from torch.utils.data import DataLoader, IterableDataset

from ..saving.specimens import SPECIMENS, as_plain


def draw(buffer):
    if hasattr(buffer, "random_batch"):
        return as_plain(buffer.random_batch(40))
    sample = getattr(buffer, "sample_batch", buffer.sample)(40)
    batches = getattr(sample, "policy_batches", {None: sample})
    return as_plain([rows.get("batch_indexes", rows.get("obs")) for rows in batches.values()])


class Draws(IterableDataset):
    """Each worker yields one sample of each buffer."""

    def __init__(self):
        self.buffers = [specimen.used() for specimen in SPECIMENS]

    def __iter__(self):
        yield [repr(draw(buffer)) for buffer in self.buffers]


def epochs(draws, start_method, count):
    """What each worker yields in each epoch."""
    context = multiprocessing.get_context(start_method)
    loader = DataLoader(draws, None, num_workers=2, multiprocessing_context=context)
    return [samples for _ in range(count) for samples in loader]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*saves nothing")
@pytest.mark.parametrize(
    "start_method",
    ["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver"))],
)
def test_data_loader_workers_draw_differently_and_repeatably(start_method):
    untouched, draws = Draws(), Draws()
    (parents,) = untouched  # This also compiles the kernels, once for all children.
    children = epochs(draws, start_method, 2)
    for specimen, *samples in zip(SPECIMENS, parents, *children, strict=True):
        assert len(set(samples)) == 5, specimen.name
    assert epochs(Draws(), "fork", 2) == children

    for copied in (pickle.loads(pickle.dumps(draws)), copy.deepcopy(draws), draws):
        assert list(copied) == [parents]
