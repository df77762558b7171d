# A gateway, two workers and a private swarm of two nodes. Settings go in .env: see .env.example.
#
#   docker compose up --detach --wait
#   docker compose exec gateway cat /data/admin.key
name: petalgate

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-role: &role
  <<: *confined
  init: true
  restart: unless-stopped
  env_file: [{ path: .env, required: false }]
  # The grace for running streams, plus ten seconds to exit.
  stop_grace_period: ${PETALGATE_GRACE:-15}s10s

x-health: &health
  interval: 10s
  timeout: 10s
  # The first start downloads the model.
  start_period: 1h

x-model-role: &model-role
  <<: *role
  build: { context: ., dockerfile: docker/Dockerfile, target: worker }
  volumes:
    - cluster-secret:/secrets/cluster:ro
    - cache:/cache
    - swarm:/swarm
    - ${MODELS:-no-models}:/models:ro

x-model-environment: &model-environment
  PETALGATE_MODEL: ${PETALGATE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  PETALGATE_SECRET_FILE: /secrets/cluster/secret
  PETALGATE_PEER_DIR: /swarm/peers
  PETALGATE_LISTEN: 0.0.0.0:31337
  # Processes that share this folder share out the CPU's cores.
  TMPDIR: /swarm/tmp

# They stop in the reverse of their start order, so each drains while what it needs is still there.
services:
  secrets:
    <<: *confined
    build: &gateway-image { context: ., dockerfile: docker/Dockerfile, target: gateway }
    entrypoint: [python, /opt/petalgate/make_secrets.py]
    network_mode: none
    volumes:
      - data:/data
      - cluster-secret:/secrets/cluster
      - grafana-password:/secrets/grafana
      - prometheus-key:/secrets/prometheus
      # Docker fills a new volume from the first container that mounts it, and replicas would race to.
      - cache:/cache
      - swarm:/swarm

  node:
    <<: *model-role
    command: [node]
    depends_on:
      secrets: { condition: service_completed_successfully }
    environment:
      <<: *model-environment
      PETALGATE_PARTS: ${PETALGATE_PARTS:-2}
      # Else each node would count on the same free memory.
      PETALGATE_KV_MEMORY: ${PETALGATE_KV_MEMORY:-2G}
      # Sooner than a stream gives up waiting for lost blocks.
      PETALGATE_REBALANCE_AFTER: ${PETALGATE_REBALANCE_AFTER:-20}
    healthcheck: { <<: *health, test: python /opt/petalgate/health.py node }
    deploy:
      replicas: ${NODES:-${PETALGATE_PARTS:-2}}

  worker:
    <<: *model-role
    command: [worker]
    depends_on:
      node: { condition: service_healthy }
    environment:
      <<: *model-environment
      PETALGATE_ADDR: 0.0.0.0:50051
    healthcheck: { <<: *health, test: python /opt/petalgate/health.py worker }
    deploy:
      replicas: ${WORKERS:-2}

  gateway:
    <<: *role
    build: *gateway-image
    depends_on:
      # Not service_healthy: it can say what is missing while the model loads.
      worker: { condition: service_started }
    environment:
      PETALGATE_PORT: 8000
      PETALGATE_SECRET_FILE: /secrets/cluster/secret
      # The name stands for every replica.
      PETALGATE_WORKER: worker:50051
      HF_TOKEN: ""
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes:
      - cluster-secret:/secrets/cluster:ro
      - data:/data
    healthcheck: { <<: *health, test: python /opt/petalgate/health.py gateway }

  # It asks for no password, so its port is not published.
  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on:
      secrets: { condition: service_completed_successfully }
    group_add: ["10001"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus-key:/secrets/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    group_add: ["10001"]
    ports: ["${PUBLISH_GRAFANA:-127.0.0.1:3000}:3000"]
    volumes:
      - ./docker/grafana:/etc/grafana:ro
      - grafana-password:/secrets/grafana:ro
      - grafana:/var/lib/grafana

volumes:
  # Downloaded models.
  cache:
  # API keys and stored responses.
  data:
  # The nodes' identities and addresses.
  swarm:
  # Stands in for MODELS where that is not set.
  no-models:
  # One for each secret, so that a container sees only its own.
  cluster-secret:
  grafana-password:
  prometheus-key:
  grafana:
  prometheus:
