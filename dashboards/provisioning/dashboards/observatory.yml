# Written by `observatory dashboards`.
apiVersion: 1
providers:
- name: observatory
  folder: Observatory
  type: file
  options:
    path: /dashboards
