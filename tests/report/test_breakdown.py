"""The page draws what held the memory."""

import re

import pytest

import observatory
from observatory.report.breakdown import breakdown_of
from tests.support.toys import MIB, llama, text, trained


def drawn(layers, **more):
    evidence = {"weights_bytes": MIB, "requested_bytes": 3 * MIB, "activations_by_layer": layers} | more
    return breakdown_of({"code": "oom-recovered", "evidence": evidence})


def test_the_bars_are_to_the_scale_of_the_capacity():
    drawing = drawn({"a": 10, "b": 40}, capacity_bytes=2 * MIB)
    assert [bar.percent for bar in (*drawing.parts, drawing.capacity, *drawing.layers)] == [25, 75, 50, 25, 100]


def test_many_equal_layers_share_a_bar():
    layers = {f"layers.{index}": 8 for index in range(40)} | {"layers.40": 2, "norm": 2}
    assert [bar.name for bar in drawn(layers).layers] == ["layers.0 to 39, each", "layers.40", "norm"]


def test_what_is_not_an_amount_is_left_out():
    drawing = drawn({"a": 10**400}, logits_bytes="many", other_bytes=float("nan"), capacity_bytes=-1)
    assert [bar.name for bar in drawing.parts] == ["weights", "requested"]
    assert (drawing.capacity, drawing.layers, drawn(["x"]).layers) == (None, [], [])


def test_the_page_of_a_run_that_the_host_could_not_hold_has_its_layers():
    model = llama(3)
    model.model.layers[2].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].new_empty(1 << 60))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        trained(model, text(4), ours={"mode": "watch"})
    page = observatory.show().html
    assert "That was in model.layers.2.mlp." in page
    assert re.search(r'<code>model.layers.1</code><span><i class="activations" style="width: \d\d', page)
