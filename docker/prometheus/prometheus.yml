global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The gateway also reports for the workers and the nodes.
  - job_name: petalgate
    authorization:
      credentials_file: /secrets/prometheus/key
    static_configs:
      - targets: [gateway:8000]
