# CONVOY_TOKEN=$(openssl rand -hex 32) docker compose --file deploy/compose.yaml up
services:
  lighthouse:
    build: {context: .., dockerfile: deploy/Dockerfile, target: lighthouse}
    environment:
      CONVOY_TOKEN: ${CONVOY_TOKEN:?set it to a secret of your choice}
    ports: ["127.0.0.1:29511:29511"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

  replica:
    build: {context: .., dockerfile: deploy/Dockerfile, target: example}
    command: [--steps, "20000"]
    environment:
      CONVOY_TOKEN: ${CONVOY_TOKEN}
      CONVOY_LIGHTHOUSE: lighthouse:29510
      CONVOY_START_REPLICAS: "3"
      OMP_NUM_THREADS: "1"
    depends_on: [lighthouse]
    deploy: {replicas: 3}
    restart: on-failure
