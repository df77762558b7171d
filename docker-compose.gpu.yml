# Moves the workers and nodes to an NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --detach --wait
#
# For a card before Turing, or a driver before 580, set TORCH=cu126.

x-gpu: &gpu
  build:
    args: { TORCH: "${TORCH:-cuda}" }
  pull_policy: never

x-card: &card
  reservations:
    devices:
      - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }

# Processes on one card take turns, so there is one of each. `auto` would hide a missing GPU.
services:
  node:
    <<: *gpu
    # Under the usual names, compose would go on using the CPU images.
    image: petalgate-node-${TORCH:-cuda}
    environment:
      PETALGATE_DEVICE: cuda
      PETALGATE_PARTS: ${PETALGATE_PARTS:-${NODES:-1}}
      # A node that is alone takes a share of what the weights leave.
      PETALGATE_KV_MEMORY: ${PETALGATE_KV_MEMORY:-${NODES:+2G}}
    deploy: { resources: *card, replicas: "${NODES:-${PETALGATE_PARTS:-1}}" }
  worker:
    <<: *gpu
    image: petalgate-worker-${TORCH:-cuda}
    environment:
      PETALGATE_DEVICE: cuda
    deploy: { resources: *card, replicas: "${WORKERS:-1}" }
