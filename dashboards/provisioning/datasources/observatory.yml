# Written by `observatory dashboards`.
apiVersion: 1
datasources:
- name: Prometheus
  uid: observatory-prometheus
  type: prometheus
  access: proxy
  url: http://127.0.0.1:9090
  isDefault: true
  jsonData:
    timeInterval: 5s
    exemplarTraceIdDestinations:
    - name: trace_id
      url: /d/observatory-trace?var-trace=$${__value.raw}
      urlDisplayLabel: Open the trace
- name: Tempo
  uid: observatory-tempo
  type: tempo
  access: proxy
  url: http://127.0.0.1:3200
