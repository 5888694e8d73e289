"""The least loss of time that is worth a finding."""

LEAST_STEPS = 4
LEAST_SECONDS = 0.5
LEAST_PER_STEP = 0.003
