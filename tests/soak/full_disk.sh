#!/bin/sh
# Runs a job on a real file system that fills up and turns read-only. It mounts one, so start it with `unshare -rm`.
set -eu
folder=$(mktemp -d)
trap 'cd / && umount "$folder/disk" && rm -r "$folder"' EXIT
cd "$folder"
mkdir disk
mount -t tmpfs -o size=256m tmpfs disk
cat >job.sql <<'SQL'
CREATE TABLE e (id BIGINT) WITH ('connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv');
CREATE TABLE copied WITH ('connector' = 'filesystem', 'path' = 'disk/out', 'format' = 'csv') AS SELECT id FROM e;
CREATE MATERIALIZED VIEW counts AS SELECT id, COUNT(*) AS n FROM e GROUP BY id;
SELECT COUNT(*) AS ids, MAX(n) AS most FROM counts
SQL

run() {
  "$TIDEGATE" run job.sql --state disk/state --format csv --checkpoint-interval 20ms 2>errors
}

fails_with() {
  if run || ! grep -q "$1" errors; then
    cat errors && echo "error: the job did not fail with \"$1\"" && exit 1
  fi
}

seq 1 1000 >e.csv
run >/dev/null
seq 1001 500000 >>e.csv
for room in 0 300 3000; do
  fallocate -l "$(($(df -k --output=avail disk | tail -1) - room))KiB" disk/ballast
  fails_with "No space left"
  rm disk/ballast
done
mount -o remount,ro disk
fails_with "Read-only file system"
mount -o remount,rw disk
[ "$(run | tail -1)" = 500000,1 ]
sort -n disk/out/* | cmp - e.csv
echo "A full disk and a read-only one lost and doubled nothing."
