apiVersion: 1
providers:
  - name: stanchion
    options: {path: /dashboards}
