import numpy as np
import pytest

from rllib_mabuffers.core.selection import tree


@pytest.mark.parametrize("size", [1, 7, 8, 9, 64, 65, 513, 5000])
def test_draws_land_on_the_right_leaf_and_never_on_an_empty_one(size):
    rng = np.random.default_rng(size)
    nodes, levels = tree.new_tree(size)
    assert nodes.ctypes.data % 64 == 0
    for _ in range(20):
        changed = rng.integers(size, size=rng.integers(1, 40))
        nodes[changed] = rng.choice([0, 0.1, 3, 1e6], len(changed))
        nodes[changed[0]] = 0.7
        tree.refresh(nodes, levels, changed)
        leaves = nodes[:size]
        assert tree.total(nodes, levels) == pytest.approx(leaves.sum())
        assert tree.smallest(nodes, levels) == leaves[leaves > 0].min()
        uniforms = rng.random(100)
        expected = leaves.cumsum().searchsorted(uniforms * leaves.sum(), "right")
        np.testing.assert_array_equal(tree.descend(nodes, levels, uniforms), expected)
        assert leaves[tree.descend(nodes, levels, np.array([0, 1 - 2**-53, 1]))].all()
