#!/bin/sh
# Runs one Apache Kafka broker on loopback, in the foreground, with its data in FOLDER. It needs Java 17 and Maven.
#
#   scripts/kafka.sh FOLDER [PORT [NAME=VALUE ...]]   The port is 9092 by default. The rest are the broker's settings.
#   scripts/kafka.sh --classpath [ARTIFACT]           Only fetches Kafka, or another of its artifacts, and prints its class path.
set -eu
version=4.3.2

fail() {
  echo "error: $1" >&2
  exit 1
}

classpath() {
  jars=${XDG_CACHE_HOME:-$HOME/.cache}/tidegate/$1-$version
  if [ ! -d "$jars" ]; then
    command -v mvn >/dev/null || fail "Maven is missing. Install the package maven."
    mkdir -p "${jars%/*}"
    draft=$(mktemp -d "$jars.XXXXXX")
    cat >"$draft/pom.xml" <<EOF
<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>fetch</artifactId><version>1</version><dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>$1</artifactId><version>$version</version></dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
</dependencies></project>
EOF
    mvn -q -B -f "$draft/pom.xml" dependency:copy-dependencies -DoutputDirectory=jars >&2
    [ -d "$jars" ] || mv "$draft/jars" "$jars"
    rm -r "$draft"
  fi
  echo "$jars/*"
}

[ $# -gt 0 ] || fail "name a folder for the broker's data: scripts/kafka.sh FOLDER [PORT [NAME=VALUE ...]]"
command -v java >/dev/null || fail "Java is missing. Install version 17 or later."
if [ "$1" = --classpath ]; then
  classpath "${2:-kafka_2.13}"
  exit
fi
jars=$(classpath kafka_2.13)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
port=${2:-9092}
shift $(($# > 1 ? 2 : 1))

# Of two lines with one name, the later counts.
printf '%s\n' process.roles=broker,controller node.id=1 "log.dirs=$folder/data" \
  "listeners=PLAINTEXT://127.0.0.1:$port,CONTROLLER://127.0.0.1:$((port + 1))" \
  "controller.quorum.voters=1@127.0.0.1:$((port + 1))" controller.listener.names=CONTROLLER \
  listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL \
  offsets.topic.replication.factor=1 offsets.topic.num.partitions=2 group.initial.rebalance.delay.ms=0 \
  transaction.state.log.replication.factor=1 transaction.state.log.min.isr=1 transaction.state.log.num.partitions=2 \
  share.coordinator.state.topic.replication.factor=1 log.cleaner.dedupe.buffer.size=16777216 "$@" >"$folder/server.properties"

log=-Dorg.slf4j.simpleLogger.defaultLogLevel=warn
[ -e "$folder/data/meta.properties" ] ||
  java "$log" -XX:TieredStopAtLevel=1 -cp "$jars" kafka.tools.StorageTool format --config "$folder/server.properties" \
    --cluster-id "$(od -An -N11 -tx1 /dev/urandom | tr -d ' \n' | cut -c-21)A" >/dev/null
echo "Kafka starts at 127.0.0.1:$port" >&2
exec java "$log" -Xmx1g -cp "$jars" kafka.Kafka "$folder/server.properties"
