# Written by `observatory dashboards`.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
- alerts.yml
scrape_configs:
- job_name: observatory
  static_configs:
  - targets:
    - 127.0.0.1:9464
    - 127.0.0.1:9465
    - 127.0.0.1:9466
    - 127.0.0.1:9467
    - 127.0.0.1:9468
    - 127.0.0.1:9469
    - 127.0.0.1:9470
    - 127.0.0.1:9471
