import copy
import pickle
import weakref

import pytest

from observatory.core.patching import Patches
from observatory.core.signatures import UnexpectedTarget


class Counter:
    def add(self, amount):
        return amount + 1


def doubled(call, amount):
    return 2 * call(amount)


def test_undoing_in_any_order_leaves_nothing():
    counter, inner, outer = Counter(), Patches(), Patches()
    inner.wrap(counter, "add", doubled)
    outer.wrap(counter, "add", doubled)
    assert counter.add(1) == 8
    inner.undo()
    assert counter.add(1) == 4
    outer.undo()
    assert vars(counter) == {}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_carries_no_hook(duplicate):
    counter = Counter()
    Patches().wrap(counter, "add", lambda call, amount: None)
    assert duplicate(counter).add(1) == 2


def test_a_hook_does_not_keep_its_owner_alive():
    counter, patches = Counter(), Patches()
    patches.wrap(counter, "add", doubled)
    reference = weakref.ref(counter)
    del counter
    assert reference() is None


@pytest.mark.parametrize(("name", "takes"), [("subtract", 0), ("add", 2)])
def test_a_target_that_is_not_as_expected_is_refused(name, takes):
    with pytest.raises(UnexpectedTarget, match=f"Counter.{name}"):
        Patches().wrap(Counter(), name, doubled, takes=takes)


def test_a_class_method_that_is_written_in_c_is_hooked_for_subclasses_too():
    class Table(dict):
        fromkeys = vars(dict)["fromkeys"]

    class Child(Table):
        pass

    with Patches() as patches:
        patches.wrap_class(Table, "fromkeys", lambda call, kind, keys: call(kind, keys, "hooked"))
        assert (type(made := Child.fromkeys("a")), made) == (Child, {"a": "hooked"})
    assert Child.fromkeys("a") == {"a": None}
