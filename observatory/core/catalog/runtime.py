"""A run's signals and exporters, and Observatory's own faults."""

from observatory.core.catalog.kind import Kind

FINDINGS = {
    "sigterm-handled": Kind(
        "info", "A SIGTERM arrived, and the script's own handler dealt with it.", "Nothing needs to change.", True
    ),
    "signal-held": Kind(
        "info", "A signal of `save_on_signal` arrived, and waits for a checkpoint.", "Nothing needs to change.", True
    ),
    "saved-on-signal": Kind(
        "info", "A checkpoint was saved at a signal of `save_on_signal`.", "Nothing needs to change.", True
    ),
    "save-on-signal-unavailable": Kind(
        "warning",
        "`save_on_signal` is set, but Observatory cannot save a checkpoint in this loop.",
        "Save in a signal handler of your own.",
        True,
    ),
    "save-on-signal-failed": Kind(
        "warning",
        "A signal of `save_on_signal` arrived, and no checkpoint could be saved.",
        "Resume from an earlier checkpoint, and keep saving at regular steps too.",
    ),
    "log-dropped": Kind(
        "info",
        "Something that the script logged was no number, or one name too many, and was left out.",
        "Log single numbers, such as `tensor.mean()`, under names that stay the same from step to step.",
        True,
    ),
    "export-failed": Kind(
        "warning",
        "The record or an exporter could not be written to.",
        "Check the address, port or folder that is named. Training is not affected.",
    ),
    "extension-failed": Kind(
        "warning",
        "One of your `detectors`, `sinks` or `on_finding` raised or blocked, and was turned off.",
        "Fix the function that is named, or catch its errors inside it. Training and the record are not affected.",
    ),
    "probe-failed": Kind(
        "warning",
        "A plugin or probe of Observatory raised, or did not find what it hooks, and was turned off.",
        "Report it to Observatory's maintainers, with your torch and transformers versions.",
    ),
}
