import pytest
import torch

from tests.integrations.accelerate.test_resume import EPOCH_END, MID_EPOCH, assert_resumes_exactly
from tests.support.resumable import Job, continues

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]


@pytest.mark.parametrize("step", [MID_EPOCH, EPOCH_END])
def test_what_a_validation_draws_on_the_device_after_the_checkpoint_is_kept(step, tmp_path, monkeypatch):
    def validate(job):
        assert torch.rand(3, device=job.accelerator.device).device.type == "npu"

    monkeypatch.setattr(Job, "validate", validate)
    assert_resumes_exactly(continues, tmp_path, step, on_device=True, validates=[MID_EPOCH])
