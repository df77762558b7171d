groups:
  - name: petalgate
    rules:
      - alert: PetalgateDown
        expr: up{job="petalgate"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The gateway does not answer, or refuses Prometheus' key.

      # A gateway that has met no worker knows no model, and so has no series for one.
      - alert: PetalgateNoWorker
        expr: up{job="petalgate"} == 1 unless on (instance) petalgate_model_ready
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The gateway knows no worker. Read the workers' logs.

      - alert: PetalgateModelUnavailable
        expr: petalgate_model_ready == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} cannot be served. /readyz says why."

      - alert: PetalgateGenerationsFailing
        expr: rate(petalgate_generation_failures_total[5m]) / rate(petalgate_generations_total[5m]) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of the replies of {{ $labels.model }} end in an error.

      - alert: PetalgateLosingMembers
        expr: >
          sum by (model) (increase(petalgate_moves_total[15m])) > 10
          or sum by (model) (increase(petalgate_reroutes_total[15m])) > 10
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: Streams of {{ $labels.model }} keep losing their worker or node. Look for restarts.

      - alert: PetalgateQueueSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(petalgate_queue_wait_seconds_bucket[5m]))) > 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests for {{ $labels.model }} wait over 10 s for a worker. Add workers or nodes.

      - alert: PetalgateKvCacheFull
        expr: petalgate_node_kv_used_tokens / petalgate_node_kv_capacity_tokens > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The KV cache for blocks {{ $labels.blocks }} is over 90% full. Raise --kv-memory.
