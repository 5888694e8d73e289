# Unit tests of the alert rules, for `promtool test rules`.
rule_files: [../../dashboards/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a stall that lasts, but not a short one
    interval: 1m
    input_series:
      - {series: 'observatory_stalled{run="a",rank="0"}', values: '0 1 0 0 1x10'}
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x14'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="a",rank="0"}', values: '0+60x14'}
    promql_expr_test:
      - expr: &firing count by (alertname, run, rank) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="ObservatoryStalled",run="a"}', value: 1}]
  - name: a non-finite loss, until it is long past
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="nonfinite-loss"}', values: '0x12 1x20'}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 14m
        exp_samples: [{labels: '{alertname="ObservatoryNonFiniteLoss",run="a"}', value: 1}]
      - expr: *firing
        eval_time: 30m
        exp_samples: []
  - name: host memory that is on its way to the limit
    interval: 1m
    input_series:
      - {series: 'observatory_host_memory_used_bytes{run="a",rank="0"}', values: '600+5x60'}
      - {series: 'observatory_host_memory_limit_bytes{run="a",rank="0"}', values: '1000x60'}
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x45 0x15'}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="ObservatoryMemoryRunningOut",run="a",rank="0"}', value: 1}]
      - expr: *firing
        eval_time: 50m
        exp_samples: []
  - name: a device that is well filled, and later full
    interval: 1m
    input_series:
      - {series: 'observatory_device_memory_allocated_bytes{run="a",rank="0"}', values: '850x30 970x30'}
      - {series: 'observatory_device_memory_capacity_bytes{run="a",rank="0"}', values: '1000x60'}
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x60'}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="ObservatoryMemoryRunningOut",run="a",rank="0"}', value: 1}]
  - name: several recovered errors, but not one
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="oom-recovered"}', values: '0x5 1x14 2 3 4x10'}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="ObservatoryRepeatedOom",run="a"}', value: 1}]
  - name: a rank that the other waits for
    interval: 1m
    input_series:
      - {series: 'observatory_wait_seconds_total{run="a",rank="0"}', values: '0+2x20 70+30x30'}
      - {series: 'observatory_wait_seconds_total{run="a",rank="1"}', values: '0+2x20 41+1x30'}
      - {series: 'observatory_wall_seconds_total{run="a",rank="0"}', values: '0+60x51'}
      - {series: 'observatory_wall_seconds_total{run="a",rank="1"}', values: '0+60x51'}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="ObservatoryStraggler",run="a",rank="1"}', value: 1}]
  - name: a wrong length, in a series that is new
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="dataset-length-wrong"}', values: '_x5 1x20'}
      - {series: 'observatory_findings_total{run="a",rank="0",code="steps-miscounted"}', values: '1x25'}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="ObservatoryStepsOffPlan",run="a"}', value: 1}]
  - name: a rank that the other waits for, in steps of eight minutes
    interval: 1m
    input_series:
      - {series: 'observatory_wait_seconds_total{run="a",rank="0"}', values: '0x7 200x7 400x7 600x7 800x7'}
      - {series: 'observatory_wait_seconds_total{run="a",rank="1"}', values: '0x7 1x7 2x7 3x7 4x7'}
      - {series: 'observatory_wall_seconds_total{run="a",rank="0"}', values: &wall '0x7 480x7 960x7 1440x7 1920x7'}
      - {series: 'observatory_wall_seconds_total{run="a",rank="1"}', values: *wall}
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x39'}
      - {series: 'observatory_running{run="a",rank="1"}', values: '1x39'}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="ObservatoryStraggler",run="a",rank="1"}', value: 1}]
  - name: a job that was killed stalled and full, whose last values a Pushgateway keeps
    interval: 1m
    input_series:
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x90'}
      - {series: 'observatory_stalled{run="a",rank="0"}', values: '0x9 1x80'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="a",rank="0"}', values: '0+60x10 600x79'}
      - {series: 'observatory_host_memory_used_bytes{run="a",rank="0"}', values: '100x9 990x80'}
      - {series: 'observatory_host_memory_limit_bytes{run="a",rank="0"}', values: '1000x90'}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="ObservatorySilent",run="a"}', value: 1}]
      - expr: *firing
        eval_time: 80m
        exp_samples: []
  - name: no silence where a job has ended, has exited unscraped, or goes on with fewer ranks
    interval: 1m
    input_series:
      - {series: 'observatory_running{run="ended",rank="0"}', values: '1 0x20'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="ended",rank="0"}', values: '0 60x20'}
      - {series: 'observatory_running{run="exited",rank="0"}', values: '1x15 stale'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="exited",rank="0"}', values: '0+60x15 stale'}
      - {series: 'observatory_running{run="shrunk",rank="0"}', values: '1x20'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="shrunk",rank="0"}', values: '0+60x20'}
      - {series: 'observatory_running{run="shrunk",rank="1"}', values: '1x20'}
      - {series: 'observatory_heartbeat_timestamp_seconds{run="shrunk",rank="1"}', values: '0x20'}
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
  - name: a fatal error outlasts its job
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="oom-fatal"}', values: '_x5 1 stale'}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="ObservatoryRepeatedOom",run="a"}', value: 1}]
  - name: a failed scrape does not make an old finding new
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="nonfinite-loss"}', values: '1x19 stale 1x20'}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
  - name: each kind of wrong run, but not a spike or what a script may mean
    interval: 1m
    input_series:
      - {series: 'observatory_findings_total{run="a",rank="0",code="training-diverged",severity="error"}', values: '_x5 1x30'}
      - {series: 'observatory_findings_total{run="b",rank="0",code="eos-never-learned",severity="warning"}', values: '_x5 1x30'}
      - {series: 'observatory_findings_total{run="c",rank="1",code="ranks-drifted",severity="warning"}', values: '_x5 1x30'}
      - {series: 'observatory_findings_total{run="d",rank="0",code="weights-not-saved",severity="warning"}', values: '_x5 1x30'}
      - {series: 'observatory_findings_total{run="e",rank="0",code="ranks-drifted",severity="info"}', values: '_x5 1x30'}
      - {series: 'observatory_findings_total{run="e",rank="0",code="loss-spike",severity="warning"}', values: '_x5 1x30'}
    promql_expr_test:
      - expr: count by (alertname, run, code) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="ObservatoryDiverged",run="a",code="training-diverged"}', value: 1}
          - {labels: '{alertname="ObservatoryWrongData",run="b",code="eos-never-learned"}', value: 1}
          - {labels: '{alertname="ObservatoryWrongUpdates",run="c",code="ranks-drifted"}', value: 1}
          - {labels: '{alertname="ObservatoryCheckpointAtRisk",run="d",code="weights-not-saved"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples: []
  - name: a logged number that stays not finite, but not for a moment or after the end
    interval: 1m
    input_series:
      - {series: 'observatory_logged{run="a",rank="0",name="kl"}', values: '1 NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN'}
      - {series: 'observatory_logged{run="a",rank="0",name="ratio"}', values: '1 Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf'}
      - {series: 'observatory_logged{run="a",rank="0",name="reward"}', values: '-1x11 NaN NaN'}
      - {series: 'observatory_running{run="a",rank="0"}', values: '1x12 0'}
    promql_expr_test:
      - expr: count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ObservatoryLoggedNotFinite",name="kl"}', value: 1}
          - {labels: '{alertname="ObservatoryLoggedNotFinite",name="ratio"}', value: 1}
      - expr: *firing
        eval_time: 13m
        exp_samples: []
