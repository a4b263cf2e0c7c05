"""What the host tier and the state pool give up first. No bit depends on it, but the work does."""

import pickle

import numpy as np

from rollout.engine.cache.host import HostTier
from rollout.engine.cache.spec import Prefix
from rollout.engine.cache.states import StateSlots


def prefix(name):
    return Prefix(name.encode(), b"")


def find(states, name):
    return next(states.matches([name.encode()], np.zeros(1, np.int32), 0), None)


def pool_of(snapshots, slots):
    """Each snapshot is of a prompt, and the first is the oldest. No row is running."""
    states = StateSlots(slots, rows=slots, page_size=64, host=HostTier())
    states.admit(0, None)
    for name in snapshots:
        states.keep_copy(0, prefix(name), 0)
    states.begin_step()
    states.take_copies()
    states.free(0)
    return states


def run(states, start=None, end=None):
    """One row, which starts from a snapshot and leaves another where it ends."""
    states.admit(0, start and find(states, start))
    states.keep(0, prefix(end), 0) if end else states.free(0)


def evictions(states, names):
    """The order in which the snapshots go, as new rows take every slot."""
    order = ""
    for row in range(states.available):
        states.admit(row, None)
        order += "".join(each for each in names if each not in order and not find(states, each))
    return order


def test_the_least_recently_used_snapshot_goes_first():
    run(states := pool_of("abc", 4), start="a")
    assert evictions(states, "abc") == "bca"


def test_an_end_that_a_row_has_gone_on_from_goes_before_older_snapshots():
    run(states := pool_of("a", 4), end="b")
    run(states, start="b", end="c")
    assert evictions(states, "abc") == "bac"


def test_an_end_that_two_rows_go_on_from_is_a_fork_and_stays():
    run(states := pool_of("a", 4), end="b")
    for _ in range(2):
        run(states, start="b")
    assert evictions(states, "ab") == "ab"


def test_a_prompt_in_the_slot_of_an_evicted_end_is_not_taken_for_an_end():
    run(states := pool_of("", 3), end="e")
    states.admit(0, None)
    for name in "ab":
        states.keep_copy(0, prefix(name), 0)
    states.begin_step()
    states.free(0)
    assert not find(states, "e")
    run(states, start="b")
    assert evictions(states, "ab") == "ab"


def test_a_fetched_snapshot_outlasts_the_step_even_if_it_was_spent():
    run(states := pool_of("a", 3), end="b")
    run(states, start="b")
    states.fetch(find(states, "b"))
    assert states.available == 2
    assert evictions(states, "ab") == "a"


def test_no_copy_is_due_once_the_snapshots_are_forgotten():
    run(states := pool_of("a", 2), start="a")
    states.forget()
    assert (states.take_copies(), states.available) == ((), 2)


def test_the_host_gives_up_a_sequences_later_pages_first():
    host = HostTier(3)
    host.save([(b"first", 1)])
    host.save([(b"first", 1), (b"second", 2), (b"third", 3)])
    host.save([(b"other", 4)])
    assert [key in host for key in (b"first", b"second", b"third")] == [True, True, False]


def test_the_host_makes_room_for_a_sequence_without_evicting_its_earlier_pages():
    host = HostTier(2)
    host.save([(b"first", 1)])
    host.save([(b"other", 2)])
    host.take_batch(())
    host.save([(b"first", 1), (b"second", 3)])
    assert [each.number for each in host.take_batch(()).transfers] == [3]


def test_evicted_snapshots_leave_nothing_behind():
    states, host, sizes = pool_of("", 2), HostTier(2, blocks_per_state=1), []
    for nth in range(200):
        run(states, end=f"{nth:03}")
        host.save([(prefix(f"{nth:03}"), 1)])
        host.take_batch(())
        sizes.append(len(pickle.dumps((states, host))))
    assert sizes[-1] == sizes[9]
