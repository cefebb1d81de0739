-- The job of compose.yml: made-up clicks go through a topic, and are counted every ten seconds.
CREATE TABLE generated (page INT, ts AS LOCALTIMESTAMP) WITH (
  'connector' = 'datagen', 'rows-per-second' = '100', 'fields.page.min' = '1', 'fields.page.max' = '20');

CREATE TABLE clicks (page INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '2' SECOND) WITH (
  'connector' = 'kafka', 'topic' = 'clicks', 'format' = 'json',
  'properties.bootstrap.servers' = '${env:KAFKA_SERVERS}', 'scan.startup.mode' = 'earliest-offset');

INSERT INTO clicks SELECT page, ts FROM generated;

CREATE MATERIALIZED VIEW per_page AS
  SELECT window_end, page, COUNT(*) AS clicks
  FROM TUMBLE(TABLE clicks, DESCRIPTOR(ts), INTERVAL '10' SECOND) GROUP BY window_start, window_end, page;
