-- Hourly takings for each zone. trips.sql makes its input.
CREATE TABLE trips (
  zone INT,
  fare DECIMAL(8, 2),
  ts TIMESTAMP(3),
  WATERMARK FOR ts AS ts - INTERVAL '5' MINUTE
) WITH ('connector' = 'filesystem', 'path' = 'trips/', 'format' = 'csv');

CREATE TABLE hourly WITH (
  'connector' = 'filesystem', 'path' = 'hourly/', 'format' = 'json',
  'sink.rolling-policy.rollover-interval' = '0s'  -- show each checkpoint's rows at once
) AS
  SELECT window_start, zone, COUNT(*) AS trips, SUM(fare) AS takings
  FROM TABLE(TUMBLE(TABLE trips, DESCRIPTOR(ts), INTERVAL '1' HOUR))
  GROUP BY window_start, window_end, zone;

SELECT * FROM hourly ORDER BY takings DESC, window_start, zone LIMIT 3;
