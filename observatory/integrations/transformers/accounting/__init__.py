"""The parts of StepAccountingCallback."""
