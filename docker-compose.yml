# A gateway, two workers and a private swarm of two nodes. Settings go in .env: see .env.example.
#
#   docker compose up --detach --wait
#   docker compose exec gateway cat /data/admin.key
#
# Or two gateways on PostgreSQL, behind a proxy:
#
#   docker compose up --detach --wait proxy
#   docker compose exec gateways cat /data/admin.key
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
  XDG_RUNTIME_DIR: /swarm/tmp

x-database-environment: &database-environment
  PETALGATE_DATABASE: postgresql://petalgate@postgres/petalgate
  # The password stays out of the environment, which `docker inspect` shows.
  PGPASSFILE: /secrets/postgres/pgpass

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
      - postgres-password:/secrets/postgres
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
    environment: &gateway-environment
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

  postgres:
    <<: *confined
    profiles: [postgres]
    image: postgres:17.6-bookworm
    restart: unless-stopped
    depends_on:
      secrets: { condition: service_completed_successfully }
    # Time for its last checkpoint.
    stop_grace_period: 1m
    user: postgres
    group_add: ["10001"]
    environment:
      POSTGRES_USER: petalgate
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - postgres-password:/secrets/postgres:ro
      - postgres:/var/lib/postgresql/data
      # A volume gets the owner of the image's folder, and a tmpfs would be root's.
      - postgres-socket:/run/postgresql
    # Over TCP, since the server that makes the database listens only on its Unix socket.
    healthcheck: { <<: *health, interval: 2s, test: pg_isready --host 127.0.0.1 --username petalgate }

  postgres-admin-key:
    <<: *confined
    profiles: [postgres]
    build: *gateway-image
    entrypoint: [python, /opt/petalgate/make_secrets.py]
    depends_on:
      postgres: { condition: service_healthy }
    environment: *database-environment
    volumes:
      - postgres-password:/secrets/postgres:ro
      - gateways-data:/data

  gateways:
    <<: *role
    profiles: [postgres]
    build: *gateway-image
    depends_on:
      postgres-admin-key: { condition: service_completed_successfully }
      worker: { condition: service_started }
    environment:
      <<: [*gateway-environment, *database-environment]
    volumes:
      - cluster-secret:/secrets/cluster:ro
      - postgres-password:/secrets/postgres:ro
      - gateways-data:/data
    healthcheck: { <<: *health, test: python /opt/petalgate/health.py gateway }
    deploy:
      replicas: ${GATEWAYS:-2}

  proxy:
    <<: *confined
    profiles: [postgres]
    image: nginx:1.28.0-alpine
    restart: unless-stopped
    depends_on: [gateways]
    user: "10001:10001"
    entrypoint: [sh, -ec]
    command:
      - |
        sed -n 's/^nameserver *\([0-9.]*\)$$/resolver \1 valid=2s ipv6=off;/p' /etc/resolv.conf | head -n 1 >/tmp/resolver.conf
        exec nginx -e stderr -c /etc/petalgate/proxy.conf
    # At this signal nginx lets running streams finish.
    stop_signal: SIGQUIT
    stop_grace_period: ${PETALGATE_GRACE:-15}s
    ports: ["${PUBLISH_PROXY:-127.0.0.1:8080}:8000"]
    volumes:
      - ./docker/proxy.conf:/etc/petalgate/proxy.conf:ro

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
  # With the profile `postgres`: the keys and stored responses, the server's socket, and the admin key's file.
  postgres:
  postgres-socket:
  gateways-data:
  # The nodes' identities and addresses.
  swarm:
  # Stands in for MODELS where that is not set.
  no-models:
  # One for each secret, so that a container sees only its own.
  cluster-secret:
  grafana-password:
  postgres-password:
  prometheus-key:
  grafana:
  prometheus:
