# Grades on the host's NVIDIA cards:  docker compose -f compose.yaml -f compose.cuda.yaml up -d
services:
  worker:
    image: maculink:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cuda
      args: [TORCH_INDEX]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
