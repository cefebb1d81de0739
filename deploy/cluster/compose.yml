# Three nodes with Kafka, etcd and SeaweedFS, to try on one machine. In this folder:
#   echo "PASSWORD=$(openssl rand -hex 24)" > .env && docker compose up --build
# The nodes' pages are then at http://127.0.0.1:9461/ to :9463/, and `docker compose kill node-3` shows a failover.
name: tidegate-cluster

x-node: &node
  build: { context: ../.., dockerfile: deploy/Dockerfile }
  # The host's name is the service's, by which the others reach it.
  entrypoint: [sh, -c, 'exec tidegate "$$@" --advertise="http://$$(cat /etc/hostname):9464"', sh]
  command:
    - serve
    - /etc/tidegate/job.sql
    - --cluster=demo
    - --kafka=kafka:9092
    - --etcd=http://etcd:2379
    - --snapshots=s3://tidegate
    - --partitions=6
    - --state=/data/state
    - --listen=0.0.0.0:9464
    - --pg-listen=0.0.0.0:5464
  environment:
    TIDEGATE_PASSWORD: ${PASSWORD:?}
    KAFKA_SERVERS: kafka:9092
    AWS_ENDPOINT_URL_S3: http://s3:8333
    AWS_ACCESS_KEY_ID: tidegate
    AWS_SECRET_ACCESS_KEY: ${PASSWORD:?}
  # A node exits if it cannot reach one of the three at its start.
  restart: on-failure
  depends_on:
    kafka: { condition: service_started }
    etcd: { condition: service_started }
    bucket: { condition: service_completed_successfully }

services:
  node-1:
    <<: *node
    hostname: node-1
    ports: ["127.0.0.1:9461:9464", "127.0.0.1:5461:5464"]
    volumes: ["node-1:/data", "../job.sql:/etc/tidegate/job.sql:ro"]
  node-2:
    <<: *node
    hostname: node-2
    ports: ["127.0.0.1:9462:9464", "127.0.0.1:5462:5464"]
    volumes: ["node-2:/data", "../job.sql:/etc/tidegate/job.sql:ro"]
  node-3:
    <<: *node
    hostname: node-3
    ports: ["127.0.0.1:9463:9464", "127.0.0.1:5463:5464"]
    volumes: ["node-3:/data", "../job.sql:/etc/tidegate/job.sql:ro"]

  kafka:
    extends: { file: ../compose.yml, service: kafka }

  etcd:
    image: bitnamilegacy/etcd:3.5
    environment: { ALLOW_NONE_AUTHENTICATION: "yes", ETCD_AUTO_COMPACTION_RETENTION: 1h }
    volumes: ["etcd:/bitnami/etcd"]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -master.telemetry=false]
    environment: { AWS_ACCESS_KEY_ID: tidegate, AWS_SECRET_ACCESS_KEY: "${PASSWORD:?}" }
    volumes: ["s3:/data"]

  bucket:
    image: curlimages/curl:8.11.1
    # It is there already after the first time, which is no failure.
    command: [-s, --retry, "30", --retry-connrefused, --aws-sigv4, "aws:amz:us-east-1:s3", -u, "tidegate:${PASSWORD:?}", -X, PUT, "http://s3:8333/tidegate"]
    depends_on: [s3]

volumes: { node-1: {}, node-2: {}, node-3: {}, kafka: {}, etcd: {}, s3: {} }
