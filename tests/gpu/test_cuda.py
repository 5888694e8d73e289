"""What the simulated device cannot show: real streams, kernels, the CUDA allocator and the driver."""

import warnings as python_warnings

import pytest
import torch

from tests.support.toys import distance, finding, llama, report, text, trained, warnings, weights

pytestmark = pytest.mark.gpu


def run(ours=True, layers=8, **options):
    plan = {"batch": 16, "max_steps": 6, "optim": "adamw_torch_fused", "full_determinism": True}
    return weights(trained(llama(layers, 256, 0.1), text(96, 512), ours=ours, use_cpu=False, **plan | options))


def limit(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}])
def test_a_healthy_run_is_untouched_and_measured(precision):
    assert distance(run(False, **precision), run(**precision)) == 0
    summary = report()
    assert (summary["steps"], summary["tokens"] > 0, warnings()) == (6, True, [])
    assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_seconds"], rel=0.05)
    assert summary["device_memory"]["peak"] == torch.cuda.max_memory_allocated()
    assert summary["gpu"]["memory_total_bytes"] > summary["device_memory"]["peak"]


def test_a_step_waits_for_the_device_no_more_than_a_stock_one():
    def syncs(ours, steps):
        torch.cuda.set_sync_debug_mode("warn")
        with python_warnings.catch_warnings(record=True) as caught:
            python_warnings.simplefilter("always")
            run(ours, 1, max_steps=steps, full_determinism=False)
        return sum("synchroniz" in str(warning.message) for warning in caught)

    assert syncs(True, 12) - syncs(True, 6) == syncs(False, 12) - syncs(False, 6)


def test_a_real_out_of_memory_error_ends_bit_identical():
    right = run(False)
    limit(0.5 * torch.cuda.max_memory_allocated())
    assert distance(run({"exact": True}), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]
