# See docs/reference/deployment.md. POSTGRES_PASSWORD and PDSCORE_API_KEYS come from the environment or .env.
# To scrape /metrics, add a key with that scope: web:SECRET,prometheus:OTHER_SECRET metrics
name: pdscore

x-pdscore: &pdscore
  build: .
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *pdscore
  command: [serve]
  environment:
    PDSCORE_API_KEYS: ${PDSCORE_API_KEYS:?set it to caller:secret}
    PDSCORE_LEDGER: postgresql://pdscore@database:5432/pdscore
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
  volumes: ["store:/var/lib/pdscore:ro"]
  read_only: true
  tmpfs: [/tmp]
  depends_on:
    database: {condition: service_healthy}
  stop_grace_period: 45s
  restart: unless-stopped

services:
  # The only service that can write to the store: it also runs `promote` and `rollback`.
  train:
    <<: *pdscore
    profiles: [train]
    command: [train, /data/loans.csv, --config, /data/pdscore.toml]
    volumes: ["store:/var/lib/pdscore", "${PDSCORE_DATA:-./data}:/data:ro"]
    network_mode: none

  replica-1: *replica
  replica-2: *replica

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: pdscore
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
    volumes: ["ledger:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, which the temporary server that sets up a new volume does not listen on.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, pdscore]
      interval: 5s
      retries: 12
    restart: unless-stopped

  proxy:
    image: nginx:stable-alpine
    ports: ["${PDSCORE_PUBLISH:-127.0.0.1:8000}:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      # nginx looks up the replicas' addresses once, so it restarts when they are replaced.
      replica-1: {condition: service_healthy, restart: true}
      replica-2: {condition: service_healthy, restart: true}
    restart: unless-stopped

volumes:
  store:
  ledger:
