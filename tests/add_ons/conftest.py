from tests.support import processes

processes.preload("tests.add_ons.zero")
