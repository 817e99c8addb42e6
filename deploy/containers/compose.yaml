# A gateway, two copies of the server, and one Valkey. In this folder:
#   export RATELIMITLY_AUTH_KEY=$(ratelimitly keygen) RATELIMITLY_STORE_PASSWORD=$(openssl rand -hex 16)
#   docker compose up --build

services:
  gateway:
    build: { context: ../.., dockerfile: deploy/containers/openresty.Dockerfile }
    environment:
      RATELIMITLY_AUTH_KEY: ${RATELIMITLY_AUTH_KEY:?run ratelimitly keygen}
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [ratelimitly]
    restart: unless-stopped

  ratelimitly:
    build: { context: ../.., dockerfile: deploy/containers/server.Dockerfile }
    command: ["serve", "--listen", "0.0.0.0:7080", "--metrics", "0.0.0.0:7081", "--store", "redis://valkey:6379"]
    environment:
      RATELIMITLY_AUTH_KEY: ${RATELIMITLY_AUTH_KEY:?run ratelimitly keygen}
      RATELIMITLY_STORE_PASSWORD: ${RATELIMITLY_STORE_PASSWORD:?choose a password}
    deploy: { replicas: 2 }
    read_only: true
    depends_on: [valkey]
    restart: unless-stopped

  valkey:
    image: valkey/valkey:9
    user: valkey
    # The password goes in through standard input, so that it is in no process's arguments.
    command:
      - sh
      - -c
      - |
        exec valkey-server - <<END
        appendonly yes
        maxmemory 1gb
        maxmemory-policy noeviction
        requirepass "$$RATELIMITLY_STORE_PASSWORD"
        END
    environment:
      RATELIMITLY_STORE_PASSWORD: ${RATELIMITLY_STORE_PASSWORD:?choose a password}
    volumes: ["counts:/data"]
    restart: unless-stopped

volumes:
  counts:
