-- A card is suspect if it makes three or more small payments and then a large one, all within ten minutes.
CREATE TABLE payments (
  card STRING NOT NULL,
  cents BIGINT NOT NULL,
  paid TIMESTAMP(3) NOT NULL,
  WATERMARK FOR paid AS paid - INTERVAL '5' SECOND
) WITH ('retention' = '1 day');

CREATE MATERIALIZED VIEW per_card AS SELECT card, SUM(cents) AS cents FROM payments GROUP BY card;

CREATE MATERIALIZED VIEW alerts AS
  SELECT * FROM payments MATCH_RECOGNIZE (
    PARTITION BY card ORDER BY paid
    MEASURES COUNT(probe.cents) AS probes, big.cents AS cents
    AFTER MATCH SKIP PAST LAST ROW
    PATTERN (probe{3,} big) WITHIN INTERVAL '10' MINUTE
    DEFINE probe AS probe.cents < 200, big AS big.cents >= 50000);
