# docker compose -f docker/compose.yaml run --rm cpu pepo doctor
name: pepo-rl

x-common: &common
  init: true
  stop_grace_period: 10m  # SIGTERM saves a checkpoint first
  environment: [HF_TOKEN, WANDB_API_KEY]
  volumes: [runs:/home/pepo/runs, cache:/home/pepo/.cache]

services:
  cpu:
    <<: *common
    image: pepo-rl:cpu
    build: {context: .., dockerfile: docker/cpu.Dockerfile}
    shm_size: 4gb
  cuda:
    <<: *common
    image: pepo-rl:cuda
    build: {context: .., dockerfile: docker/cuda.Dockerfile}
    shm_size: 16gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  runs:
  cache:
