# Tidegate with Kafka, Prometheus and Grafana, to try on one machine. In this folder:
#   openssl rand -hex 24 > password && docker compose up --build
# The page is then at http://127.0.0.1:9464/ and the dashboard at http://127.0.0.1:3000/.
name: tidegate
services:
  tidegate:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command:
      - serve
      - /etc/tidegate/job.sql
      - --state=/data/state
      - --allow-folder=/data/files
      - --listen=0.0.0.0:9464
      - --pg-listen=0.0.0.0:5464
      - --password-file=/run/secrets/password
    environment: { KAFKA_SERVERS: "kafka:9092" }
    ports: ["127.0.0.1:9464:9464", "127.0.0.1:5464:5464"]
    volumes: ["tidegate:/data", "./job.sql:/etc/tidegate/job.sql:ro"]
    secrets: [password]
    stop_grace_period: 1m
    depends_on: [kafka]

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: ["--config.file=/etc/prometheus/compose.yml", "--storage.tsdb.path=/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]
    secrets: [password]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tidegate.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/tidegate.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/tidegate.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/tidegate.json:ro

secrets:
  password: { file: ./password }
volumes:
  tidegate: {}
  kafka: {}
