# Moves the workers and nodes to an NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --detach --wait

x-gpu: &gpu
  build:
    args: { TORCH: cuda }
  pull_policy: never
  environment:
    # Not auto, which would hide a missing GPU.
    PETALGATE_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }

# Under the usual names, compose would go on using the CPU images.
services:
  node: { <<: *gpu, image: petalgate-node-cuda }
  worker: { <<: *gpu, image: petalgate-worker-cuda }
