from tests.support import processes

processes.preload("tests.with_deepspeed.jobs")
