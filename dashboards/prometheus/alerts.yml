# Written by `observatory dashboards`.
groups:
- name: observatory
  rules:
  - alert: ObservatoryStalled
    expr: max by (run) (observatory_stalled and (observatory_running == 1 unless time() - observatory_heartbeat_timestamp_seconds
      > 180)) == 1
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} has stopped making steps.
      description: '`observatory report` on the run''s folder shows each thread''s stack. Among ranks, look for
        the one that is not in a collective. If it does not move again, end the job and resume from its last checkpoint.'
  - alert: ObservatorySilent
    expr: max by (run) (observatory_running == 1 and time() - observatory_heartbeat_timestamp_seconds > 180 < 3600)
      unless on (run) time() - observatory_heartbeat_timestamp_seconds <= 180
    for: 0m
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} has stopped reporting, and has not ended.
      description: It was killed, its node is down, or it cannot export. `observatory report` on the run's folder
        says where it was last, and whether memory was short. If it is dead, resume from its last checkpoint.
  - alert: ObservatoryNonFiniteLoss
    expr: max by (run) ((last_over_time(observatory_findings_total{code=~"nonfinite-loss|nonfinite-weights"}[10m])
      > 0 unless last_over_time(observatory_findings_total{code=~"nonfinite-loss|nonfinite-weights"}[10m]) == last_over_time(observatory_findings_total{code=~"nonfinite-loss|nonfinite-weights"}[5m]
      offset 10m)) or increase(observatory_findings_total{code=~"nonfinite-loss|nonfinite-weights"}[10m]) > 0)
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} had a NaN or infinite loss.
      description: The report says at which step, and whether the update was skipped. A single one is harmless.
        If they recur, look for bad rows at that step, or resume with a lower learning rate.
  - alert: ObservatoryMemoryRunningOut
    expr: max by (run, rank) (((observatory_host_memory_used_bytes > 0.95 * observatory_host_memory_limit_bytes
      or (predict_linear(observatory_host_memory_used_bytes[30m], 3600) > observatory_host_memory_limit_bytes and
      observatory_host_memory_used_bytes > 0.7 * observatory_host_memory_limit_bytes)) and (observatory_running
      == 1 unless time() - observatory_heartbeat_timestamp_seconds > 180)) or ((observatory_device_memory_allocated_bytes
      > 0.95 * observatory_device_memory_capacity_bytes or (predict_linear(observatory_device_memory_allocated_bytes[30m],
      3600) > observatory_device_memory_capacity_bytes and observatory_device_memory_allocated_bytes > 0.7 * observatory_device_memory_capacity_bytes))
      and (observatory_running == 1 unless time() - observatory_heartbeat_timestamp_seconds > 180)))
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: Rank {{ $labels.rank }} of run {{ $labels.run }} is nearly out of memory, or will be within an hour.
      description: Look for `memory-leak` in the report. The host's limit kills without an error, so make sure of
        a recent checkpoint, then use fewer loader workers or raise the job's limit.
  - alert: ObservatoryRepeatedOom
    expr: max by (run) (increase(observatory_findings_total{code=~"oom-recovered"}[30m]) >= 3 or ((last_over_time(observatory_findings_total{code=~"oom-fatal"}[10m])
      > 0 unless last_over_time(observatory_findings_total{code=~"oom-fatal"}[10m]) == last_over_time(observatory_findings_total{code=~"oom-fatal"}[5m]
      offset 10m)) or increase(observatory_findings_total{code=~"oom-fatal"}[10m]) > 0))
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} keeps running out of memory.
      description: 'Each retry costs a step. The finding names a batch size and an accumulation that fit: resume
        with those. Check also whether another process shares the device.'
  - alert: ObservatoryStraggler
    expr: ((observatory_wait_seconds_total - (observatory_wait_seconds_total offset 5m or 0 * observatory_wait_seconds_total))
      / ((observatory_wall_seconds_total - (observatory_wall_seconds_total offset 5m or 0 * observatory_wall_seconds_total))
      > 0) >= 0 or (((observatory_wait_seconds_total - (observatory_wait_seconds_total offset 15m or 0 * observatory_wait_seconds_total))
      / ((observatory_wall_seconds_total - (observatory_wall_seconds_total offset 15m or 0 * observatory_wall_seconds_total))
      > 0) >= 0 or observatory_wait_seconds_total / (observatory_wall_seconds_total > 0) >= 0) and ((observatory_running
      == 1 unless time() - observatory_heartbeat_timestamp_seconds > 180) unless observatory_stalled == 1))) < on
      (run) group_left () 0.25 * (quantile by (run) (0.9, ((observatory_wait_seconds_total - (observatory_wait_seconds_total
      offset 5m or 0 * observatory_wait_seconds_total)) / ((observatory_wall_seconds_total - (observatory_wall_seconds_total
      offset 5m or 0 * observatory_wall_seconds_total)) > 0) >= 0 or (((observatory_wait_seconds_total - (observatory_wait_seconds_total
      offset 15m or 0 * observatory_wait_seconds_total)) / ((observatory_wall_seconds_total - (observatory_wall_seconds_total
      offset 15m or 0 * observatory_wall_seconds_total)) > 0) >= 0 or observatory_wait_seconds_total / (observatory_wall_seconds_total
      > 0) >= 0) and ((observatory_running == 1 unless time() - observatory_heartbeat_timestamp_seconds > 180) unless
      observatory_stalled == 1)))) > 0.2)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The ranks of run {{ $labels.run }} wait for rank {{ $labels.rank }}.
      description: The report names the phase in which that rank is slow. For `data`, check its storage and CPUs.
        For `forward` or `backward`, check its GPU for throttling, or take its node out of the job.
  - alert: ObservatoryStepsOffPlan
    expr: max by (run) ((last_over_time(observatory_findings_total{code=~"steps-off-plan|dataset-length-wrong|batch-size-restart"}[10m])
      > 0 unless last_over_time(observatory_findings_total{code=~"steps-off-plan|dataset-length-wrong|batch-size-restart"}[10m])
      == last_over_time(observatory_findings_total{code=~"steps-off-plan|dataset-length-wrong|batch-size-restart"}[5m]
      offset 10m)) or increase(observatory_findings_total{code=~"steps-off-plan|dataset-length-wrong|batch-size-restart"}[10m])
      > 0)
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} does not take the steps that its arguments promise.
      description: 'The report gives the planned and the real count. Correct the dataset''s __len__, or set max_steps,
        before you use the model: its learning-rate schedule did not fit the run.'
  - alert: ObservatoryDiverged
    expr: max by (run, code) ((last_over_time(observatory_findings_total{code=~"training-diverged", severity!="info"}[10m])
      > 0 unless last_over_time(observatory_findings_total{code=~"training-diverged", severity!="info"}[10m]) ==
      last_over_time(observatory_findings_total{code=~"training-diverged", severity!="info"}[5m] offset 10m)) or
      increase(observatory_findings_total{code=~"training-diverged", severity!="info"}[10m]) > 0)
    for: 0m
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} has diverged.
      description: The report says from which step. Resume from a checkpoint before it, with a lower learning rate
        or without the rows of that step.
  - alert: ObservatoryWrongData
    expr: max by (run, code) ((last_over_time(observatory_findings_total{code=~"eos-never-learned|rows-without-labels|labels-not-shifted|packed-rows-attend|rows-repeated|rows-dropped|new-tokens-frozen",
      severity!="info"}[10m]) > 0 unless last_over_time(observatory_findings_total{code=~"eos-never-learned|rows-without-labels|labels-not-shifted|packed-rows-attend|rows-repeated|rows-dropped|new-tokens-frozen",
      severity!="info"}[10m]) == last_over_time(observatory_findings_total{code=~"eos-never-learned|rows-without-labels|labels-not-shifted|packed-rows-attend|rows-repeated|rows-dropped|new-tokens-frozen",
      severity!="info"}[5m] offset 10m)) or increase(observatory_findings_total{code=~"eos-never-learned|rows-without-labels|labels-not-shifted|packed-rows-attend|rows-repeated|rows-dropped|new-tokens-frozen",
      severity!="info"}[10m]) > 0)
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }} trains on other rows or labels than were meant: {{ $labels.code }}.'
      description: The loss need not show it. The report has the evidence and the change to make. Unless it says
        that the fault was corrected, stop the run, make the change and start again.
  - alert: ObservatoryWrongUpdates
    expr: max by (run, code) ((last_over_time(observatory_findings_total{code=~"gradient-never-cleared|parameters-without-gradient|parameters-unchanged|updates-lost|ranks-drifted",
      severity!="info"}[10m]) > 0 unless last_over_time(observatory_findings_total{code=~"gradient-never-cleared|parameters-without-gradient|parameters-unchanged|updates-lost|ranks-drifted",
      severity!="info"}[10m]) == last_over_time(observatory_findings_total{code=~"gradient-never-cleared|parameters-without-gradient|parameters-unchanged|updates-lost|ranks-drifted",
      severity!="info"}[5m] offset 10m)) or increase(observatory_findings_total{code=~"gradient-never-cleared|parameters-without-gradient|parameters-unchanged|updates-lost|ranks-drifted",
      severity!="info"}[10m]) > 0)
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'The weights of run {{ $labels.run }} are not updated as was meant: {{ $labels.code }}.'
      description: 'The report names the parameters, and says whether the fault was corrected. If not, the steps
        so far have not trained them rightly: make the change that it names, and start again.'
  - alert: ObservatoryCheckpointAtRisk
    expr: max by (run, code) ((last_over_time(observatory_findings_total{code=~"weights-not-saved|weights-not-loaded|checkpoint-of-another-run|checkpoint-incomplete|best-metric-reversed|save-on-signal-unavailable|save-on-signal-failed",
      severity!="info"}[10m]) > 0 unless last_over_time(observatory_findings_total{code=~"weights-not-saved|weights-not-loaded|checkpoint-of-another-run|checkpoint-incomplete|best-metric-reversed|save-on-signal-unavailable|save-on-signal-failed",
      severity!="info"}[10m]) == last_over_time(observatory_findings_total{code=~"weights-not-saved|weights-not-loaded|checkpoint-of-another-run|checkpoint-incomplete|best-metric-reversed|save-on-signal-unavailable|save-on-signal-failed",
      severity!="info"}[5m] offset 10m)) or increase(observatory_findings_total{code=~"weights-not-saved|weights-not-loaded|checkpoint-of-another-run|checkpoint-incomplete|best-metric-reversed|save-on-signal-unavailable|save-on-signal-failed",
      severity!="info"}[10m]) > 0)
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'Run {{ $labels.run }} may save, keep or load the wrong weights: {{ $labels.code }}.'
      description: 'Read the finding in the report while the job still runs: what a checkpoint lacks is lost when
        it ends.'
  - alert: ObservatoryLoggedNotFinite
    expr: count by (run, name) (observatory_logged * 0 != 0 and ignoring (name) (observatory_running == 1 unless
      time() - observatory_heartbeat_timestamp_seconds > 180))
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The number {{ $labels.name }} that run {{ $labels.run }} logs has been NaN or infinite for 10 minutes.
      description: The page of `observatory report --html` shows the step at which its curve ends, beside the findings.
