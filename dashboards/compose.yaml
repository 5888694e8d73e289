# Written by `observatory dashboards`.
name: observatory
services:
  prometheus:
    network_mode: host
    image: prom/prometheus:v3.5.0
    command:
    - --config.file=/etc/prometheus/prometheus.yml
    - --storage.tsdb.path=/prometheus
    - --web.listen-address=127.0.0.1:9090
    - --enable-feature=exemplar-storage
    volumes:
    - ./prometheus:/etc/prometheus:ro
    - prometheus:/prometheus
  tempo:
    network_mode: host
    image: grafana/tempo:2.8.2
    command:
    - -config.file=/etc/tempo.yaml
    volumes:
    - ./tempo.yaml:/etc/tempo.yaml:ro
    - tempo:/var/tempo
  grafana:
    network_mode: host
    image: grafana/grafana:12.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: 'true'
      GF_ANALYTICS_REPORTING_ENABLED: 'false'
      GF_ANALYTICS_CHECK_FOR_UPDATES: 'false'
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: 'false'
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/overview.json
    volumes:
    - ./provisioning:/etc/grafana/provisioning:ro
    - ./grafana:/dashboards:ro
    - grafana:/var/lib/grafana
volumes:
  prometheus: {}
  tempo: {}
  grafana: {}
