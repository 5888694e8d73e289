"""What every remedy must declare."""

import pytest

from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.memory.remedies.remedy import Remedy


@pytest.mark.parametrize("base", [Remedy, Checkpointing])
def test_a_remedy_does_not_inherit_its_exactness(base):
    with pytest.raises(TypeError, match="must set `exact`"):
        type("New", (base,), {"switch": "new", "label": "new"})
    assert not type("New", (base,), {"exact": False}).exact
