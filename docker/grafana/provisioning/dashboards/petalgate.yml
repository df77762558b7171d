apiVersion: 1
providers:
  - name: Petalgate
    type: file
    options: { path: /etc/grafana/dashboards }
