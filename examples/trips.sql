-- Makes up 30 hours of taxi trips, up to a minute out of order, as CSV files in trips/.
CREATE TABLE made_up (zone INT, fare DECIMAL(8, 2), ts TIMESTAMP(3)) WITH (
  'connector' = 'datagen',
  'number-of-rows' = '1080000',
  'fields.zone.min' = '1', 'fields.zone.max' = '50',
  'fields.fare.min' = '3', 'fields.fare.max' = '80',
  'fields.ts.kind' = 'sequence', 'fields.ts.start' = '2026-01-01 00:00:00',
  'fields.ts.step' = '100ms', 'fields.ts.max-past' = '1 min'
);

CREATE TABLE trips WITH ('connector' = 'filesystem', 'path' = 'trips/', 'format' = 'csv')
AS SELECT * FROM made_up;
