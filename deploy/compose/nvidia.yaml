# Given after compose.yaml, this serves on an NVIDIA GPU.
services:
  lorafleet:
    build:
      args: {TORCH: cu130}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
