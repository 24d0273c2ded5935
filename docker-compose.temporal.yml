# Temporal, its web UI and PostgreSQL, for the servers on this machine. docs/guides/production.md has the steps.
#
#   LLMGW_POSTGRES_PASSWORD=... docker compose -f docker-compose.temporal.yml up -d
#
# Temporal and its UI ask for no sign-in here, and whoever reaches them is root on every node.
# So every port is published on loopback only.

services:
  postgres:
    image: postgres:16.13-bookworm
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      # Without one, the image says so and does not start.
      POSTGRES_PASSWORD: ${LLMGW_POSTGRES_PASSWORD:-}
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./deploy/temporal/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, which it opens only once the databases are made.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 90

  # Makes Temporal's tables, and migrates them when its version is raised.
  schema:
    image: temporalio/admin-tools:1.30.1
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      SQL_PASSWORD: ${LLMGW_POSTGRES_PASSWORD:-}
    entrypoint:
      - /bin/sh
      - -euc
      - |
        for pair in temporal:temporal temporal_visibility:visibility; do
          tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db $${pair%:*}"
          $$tool setup-schema -v 0.0
          $$tool update-schema -d "/etc/temporal/schema/postgresql/v12/$${pair#*:}/versioned"
        done

  temporal:
    image: temporalio/server:1.30.1
    restart: unless-stopped
    depends_on:
      schema: {condition: service_completed_successfully}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${LLMGW_POSTGRES_PASSWORD:-}
      # Fixed at the first start. On an older volume, Temporal logs a warning and keeps the number that it had.
      NUM_HISTORY_SHARDS: "512"
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/llmgw.yaml
    ports:
      - 127.0.0.1:7233:7233
    volumes:
      - ./deploy/temporal/settings.yaml:/etc/temporal/llmgw.yaml:ro
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 2s
      retries: 90

  namespace:
    image: temporalio/admin-tools:1.30.1
    # The port opens a moment before Temporal takes calls.
    restart: on-failure
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    entrypoint:
      - /bin/sh
      - -euc
      - |
        temporal operator namespace describe --namespace llmgw ||
          temporal operator namespace create --namespace llmgw --retention 72h

  ui:
    image: temporalio/ui:2.34.0
    restart: unless-stopped
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: llmgw
    ports:
      # 8080 is the gateway's.
      - 127.0.0.1:8233:8080

volumes:
  postgres: {}
