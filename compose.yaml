# docker compose up --build
services:
  winnow:
    build: .
    ports:
      - "127.0.0.1:8080:8080"
    environment:
      WINNOW_REDIS_URL: redis://valkey:6379/0
      # Taken from your shell or .env, where they are set. docs/security.md says when each is needed.
      WINNOW_ADMIN_KEY:
      WINNOW_KEYS:
    volumes:
      - ./config.yaml:/etc/winnow/config.yaml:ro
      - data:/data
    depends_on:
      valkey:
        condition: service_healthy
    # Open streams are finished before the gateway stops.
    stop_grace_period: 2m
    restart: unless-stopped

  # Only a cache: it has no published port, and nothing in it needs to survive.
  valkey:
    image: valkey/valkey:8-alpine
    command: ["valkey-server", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru", "--save", ""]
    healthcheck:
      test: ["CMD", "valkey-cli", "ping"]
      interval: 5s
    restart: unless-stopped

volumes:
  data:
