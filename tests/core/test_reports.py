import numpy as np
import pytest

from rllib_mabuffers.core.common.dumps import freeze, thaw
from rllib_mabuffers.core.selection.pending_errors import PATIENCE, PendingErrors
from rllib_mabuffers.core.selection.selector import PriorityRule, PrioritySelector


def priority_after(events, restoring):
    """Of one item. An event is a number of samples, or each policy's error."""
    selector, reports = PrioritySelector(PriorityRule(1, 0)), PendingErrors()
    selector = selector.resized(1)
    selector.advance(0, 1)
    for event in events:
        if isinstance(event, int):
            reports.samples += event
        else:
            reports.apply(
                selector, {p: (np.array([0]), np.array([e], float)) for p, e in event.items()}
            )
        if restoring:
            reports = PendingErrors.restored(thaw(freeze(reports.dump())))
    return selector.priorities()[0]


@pytest.mark.parametrize("restoring", [False, True])
@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([{"a": 10}, {"b": -2}], 9.6),
        ([{"a": 10}, 1, {"b": 2}], 9.6),
        ([{"a": 10}, 3, {"b": 2}, 3, {"c": 0}], 9.4),
        ([{"a": 10}, PATIENCE + 1, {"b": 2}], 2),
        ([{"a": 10}, {"a": 1}], 1),
        ([{"a": 10}, {"b": 2}, 1, {"a": 1}], 1),  # Policy b has been frozen.
        ([{"a": 99, "b": 99}, 1, {"b": 2}, {"a": 10}], 9.6),
        ([{"b": 99}, 1, {"a": 10}, {"b": 2}], 9.6),  # Policy a has been unfrozen.
        ([{"b": 99}, {"a": 10, "b": 2}], 9.6),
        ([2, {"a": 99}, {"b": 99}, {"a": 10}, {"b": 2}], 9.6),  # Two samples were drawn ahead.
    ],
)
def test_errors_combine_until_a_policy_reports_again(events, expected, restoring):
    assert priority_after(events, restoring) == pytest.approx(expected)


def test_what_is_kept_grows_with_neither_time_nor_the_square_of_the_policies():
    selector, reports = PrioritySelector(PriorityRule(1, 0)), PendingErrors()
    selector = selector.resized(1000)
    selector.advance(0, 1000)
    for policy in range(1000):
        reports.apply(selector, {policy: (np.arange(4), np.full(4, policy, float))})
    assert selector.priorities()[:4] == pytest.approx([0.9 * 999 + 0.1 * 499.5] * 4)
    assert len(reports.dump()["items"]) == 4
    for item in range(1000):
        reports.samples += 1
        reports.apply(selector, {"new": (np.array([item]), np.ones(1))})
    dump = reports.dump()
    assert (len(dump["items"]), len(dump["policies"])) == (PATIENCE + 1, 1)
