# Maculink's three roles on PostgreSQL. See docs/installing.md.
#
# The roles use the host's network. Behind a published port, a device could appear to call from
# Docker's own address, and [[senders]] could not tell one from another. So maculink.toml alone
# defines what is reachable, and by default that is loopback only.
name: maculink

x-maculink: &maculink
  image: maculink
  pull_policy: never
  network_mode: host
  environment:
    MACULINK_CONFIG: /etc/maculink/maculink.toml
    MACULINK_DATABASE_URL: postgresql://maculink@127.0.0.1:${POSTGRES_PORT:-5432}/maculink
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?put a password in deploy/.env}
    TZ: ${TZ:?put the clinic's time zone, such as Europe/London, in deploy/.env}
  volumes:
    - data:/var/lib/maculink
    - ./maculink.toml:/etc/maculink/maculink.toml:ro
    - ./tls:/etc/maculink/tls:ro
  depends_on:
    postgres:
      condition: service_healthy
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Running jobs get 25 seconds to finish.
  stop_grace_period: 45s
  logging: &logging
    driver: local

# Each role has a host name of its own, since Maculink identifies a process by host name and pid.
# For more graders, raise workers.count in maculink.toml.
services:
  listener:
    <<: *maculink
    # The other roles use the image that this one builds.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    hostname: maculink-listener
    command: [serve, --role, listener]

  worker:
    <<: *maculink
    hostname: maculink-worker
    command: [serve, --role, worker]

  web:
    <<: *maculink
    hostname: maculink-web
    command: [serve, --role, web]

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: maculink
      POSTGRES_PASSWORD: *password
      POSTGRES_INITDB_ARGS: --data-checksums
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it sets itself up, the server answers on its socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=maculink]
      interval: 5s
      retries: 24
    shm_size: 256mb
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 60s
    logging: *logging

volumes:
  data:
  database:
