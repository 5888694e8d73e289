"""Logging a number that lives on the device adds no wait."""

import observatory
from tests.support import simdev
from tests.support.toys import AfterStep, Toy, recorded, rows, trained


def waits(logs):
    def note(model, x, loss):
        if logs:
            with observatory.span("note"):
                observatory.log({"own_loss": (running := loss.detach().clone())})
            running.zero_()
        return loss

    counts = []
    simdev.set_events(lag_ms=50)
    trained(Toy(note), rows(16), AfterStep(lambda *_: counts.append(simdev.waits())), logging_nan_inf_filter=False)
    return counts[-1] - counts[1]


def test_a_device_number_arrives_as_it_was_logged_and_without_a_wait():
    assert waits(logs=False) == waits(logs=True)
    assert [step["logged"]["own_loss"] for step in recorded("step")] == [step["loss"] for step in recorded("step")]
