use rdkafka::Message;
use rustix::process::Signal;

use super::BOUNDED;
use crate::process::{Folder, wait_for, written};
use crate::servers::{KAFKA, text};

fn upsert(topic: &str) -> String {
    format!("{}, 'key.format' = 'json', 'value.format' = 'json'", KAFKA.table("upsert-kafka", topic))
}

#[test]
fn an_updating_result_is_read_back_as_the_same_table() {
    ["upserts", "events"].iter().for_each(|topic| KAFKA.create(topic, 2));
    let totals = "SELECT k, SUM(v) FROM t GROUP BY k";
    let script = format!(
        "CREATE TABLE t (k STRING, v INT); CREATE TABLE u (k STRING PRIMARY KEY, total BIGINT) WITH ({}, {BOUNDED});
         CREATE TABLE d (k STRING, total BIGINT) WITH ({}, 'format' = 'debezium-json', {BOUNDED});
         INSERT INTO u {totals}; INSERT INTO d {totals};
         INSERT INTO t VALUES ('a', 1), ('b', 2); SELECT * FROM u ORDER BY k;
         INSERT INTO t VALUES ('a', 5); DELETE FROM t WHERE k = 'b'; SELECT * FROM u; SELECT * FROM d",
        upsert("upserts"),
        KAFKA.table("kafka", "events")
    );
    assert_eq!(
        Folder::new().run(&script, "").lines(),
        ["k,total", "a,1", "b,2", "k,total", "a,6", "k,total", "a,6"]
    );
    let of = |key: &str| {
        let records = KAFKA
            .records("upserts")
            .into_iter()
            .filter(|record| text(record.key()) == format!("{{\"k\":\"{key}\"}}"));
        Vec::from_iter(records.map(|record| text(record.payload())))
    };
    assert_eq!(of("a"), [r#"{"k":"a","total":1}"#, r#"{"k":"a","total":6}"#]);
    assert_eq!(of("b"), [r#"{"k":"b","total":2}"#, "NULL"]);
}

#[test]
fn changelogs_are_temporal_tables() {
    ["rates", "rate-events"].iter().for_each(|topic| KAFKA.create(topic, 1));
    let (eur, gbp) = (Some(r#"{"c":"EUR"}"#), Some(r#"{"c":"GBP"}"#));
    let values = [
        r#"{"c":"EUR","rate":1,"ts":10}"#,
        r#"{"c":"EUR","rate":2,"ts":20}"#,
        r#"{"c":"GBP","rate":9,"ts":30}"#,
    ];
    // A tombstone has no time, and takes that of the record before it.
    KAFKA.send(
        "rates",
        &[(0, eur, Some(values[0])), (0, eur, Some(values[1])), (0, gbp, Some(values[2])), (0, eur, None)],
    );
    let events = [
        r#"{"op":"c","after":{"c":"EUR","rate":1},"source":{"ts_ms":10}}"#,
        r#"{"payload":{"op":"u","before":{"c":"EUR","rate":1},"after":{"c":"EUR","rate":2},"source":{"ts_ms":20}}}"#,
        r#"{"op":"d","before":{"c":"EUR","rate":2},"source":{"ts_ms":30}}"#,
    ];
    KAFKA.send(
        "rate-events",
        &[(0, eur, Some(events[0])), (0, eur, Some(events[1])), (0, eur, Some(events[2])), (0, eur, None)],
    );
    let folder = Folder::new();
    folder.write("orders.csv", "EUR,5\nEUR,15\nEUR,25\nEUR,35\n");
    let debezium = format!("{}, 'format' = 'debezium-json'", KAFKA.table("kafka", "rate-events"));
    for (time, options) in
        [("", upsert("rates")), ("METADATA FROM 'value.source.timestamp' VIRTUAL", debezium)]
    {
        let script = format!(
            "CREATE TABLE r (c STRING PRIMARY KEY, rate INT, ts TIMESTAMP(3) {time}, WATERMARK FOR ts AS ts) WITH ({options}, {BOUNDED}, 'timestamp-format' = 'epoch-millis');
             CREATE TABLE o (c STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'filesystem', 'path' = 'orders.csv', 'format' = 'csv', 'timestamp-format' = 'epoch-millis');
             SELECT COALESCE(rate, 0) AS rate FROM o LEFT JOIN r FOR SYSTEM_TIME AS OF o.ts ON o.c = r.c ORDER BY o.ts"
        );
        assert_eq!(folder.run(&script, "").lines(), ["rate", "0", "1", "2", "0"], "{options}");
    }
}

#[test]
fn a_keyed_changelog_is_a_side_input_that_follows_its_topic() {
    ["items", "orders"].iter().for_each(|topic| KAFKA.create(topic, 1));
    let (one, two) = (Some(r#"{"id":1}"#), Some(r#"{"id":2}"#));
    KAFKA.send(
        "items",
        &[
            (0, one, Some(r#"{"name":"old"}"#)),
            (0, two, Some(r#"{"name":"rum"}"#)),
            (0, one, Some(r#"{"name":"tea"}"#)),
        ],
    );
    KAFKA.send_lines("orders", 0, "10,1\n11,2");
    let script = format!(
        "CREATE TABLE items (id INT PRIMARY KEY, name STRING) WITH ({}, 'value.fields-include' = 'EXCEPT_KEY');
         CREATE TABLE orders (n INT, item INT, p AS PROCTIME()) WITH ({}, 'format' = 'csv');
         CREATE TABLE named WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv', 'sink.rolling-policy.rollover-interval' = '1ms')
           AS SELECT n, name FROM orders LEFT JOIN items FOR SYSTEM_TIME AS OF p ON item = id",
        upsert("items"),
        KAFKA.table("kafka", "orders")
    );
    let folder = Folder::new();
    let expect = |rows: &[&str]| {
        let shown = wait_for("the rows", || {
            Some(written(&folder.path("out"))).filter(|shown| shown.len() >= rows.len())
        });
        assert_eq!(shown, rows);
    };
    let running = folder.spawn(&script, "--state state --checkpoint-interval 20ms");
    expect(&["10,tea", "11,rum"]);
    let versions = running.metric("tidegate_side_input_versions_total");
    KAFKA.send("items", &[(0, two, None)]);
    running.wait_for_metric("tidegate_side_input_versions_total", versions + 1.0);
    KAFKA.send_lines("orders", 0, "12,2");
    expect(&["10,tea", "11,rum", "12,"]);
    running.stop_with(Signal::KILL);

    KAFKA.send("items", &[(0, two, Some(r#"{"name":"gin"}"#))]);
    KAFKA.send_lines("orders", 0, "13,2\n14,1");
    folder.run(&script, "--state state --until caught-up").assert_says(0, &[]);
    expect(&["10,tea", "11,rum", "12,", "13,gin", "14,tea"]);
    let dropped = folder.run("DROP TABLE items CASCADE; SHOW FLOWS", "--state state --until caught-up");
    assert_eq!(dropped.lines(), ["name"]);
}
