-- Gives each trip its zone's name, from a file that may change while this runs.
CREATE TABLE zones (id INT, name STRING)
  WITH ('connector' = 'filesystem', 'path' = 'zones.csv', 'format' = 'csv', 'source.monitor-interval' = '100ms');

CREATE TABLE trips (trip INT, zone INT, seen AS PROCTIME()) WITH (
  'connector' = 'datagen', 'rows-per-second' = '5',
  'fields.trip.kind' = 'sequence', 'fields.zone.min' = '1', 'fields.zone.max' = '3');

SELECT t.trip, COALESCE(z.name, 'unknown') AS zone
FROM trips t LEFT JOIN zones FOR SYSTEM_TIME AS OF t.seen AS z ON t.zone = z.id;
