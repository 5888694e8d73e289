"""For tests of what the end of a run delivers, which on a busy host can take longer than a run waits."""

from observatory.runtime import fatal_signals, run, worker


def be_patient(set_attribute=setattr):
    """Pass `monkeypatch.setattr`, unless the process is the test's own child."""
    for module, name in ((worker, "EXPORT_WAIT"), (run, "_CLOSE_WAIT"), (fatal_signals, "_LONGEST_DELAY")):
        set_attribute(module, name, 40)
