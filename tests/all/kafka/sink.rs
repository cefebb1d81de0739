use rdkafka::Message;
use rdkafka::message::Headers;

use super::BOUNDED;
use crate::process::Folder;
use crate::servers::{KAFKA, free_port, text};

#[test]
fn keys_headers_and_timestamps_are_written_as_java_would_and_read_back() {
    KAFKA.create("parts", 7);
    let script = format!(
        "CREATE TABLE t (k_id STRING, id INT, ts TIMESTAMP_LTZ(3) METADATA FROM 'timestamp', headers MAP<STRING, STRING> METADATA,
           `partition` INT METADATA VIRTUAL, topic STRING METADATA VIRTUAL, kind STRING METADATA FROM 'timestamp-type' VIRTUAL)
         WITH ({}, 'key.format' = 'raw', 'key.fields' = 'k_id', 'key.fields-prefix' = 'k_', 'value.format' = 'json', 'value.fields-include' = 'EXCEPT_KEY', {BOUNDED});
         INSERT INTO t VALUES ('foobar', 1, TIMESTAMP '2026-01-01 00:00:01', MAP['a', 'b']), ('abc', NULL, TIMESTAMP '2026-01-01 00:00:02', NULL);
         SELECT k_id, id, ts, headers['a'] AS a, `partition`, topic, kind FROM t ORDER BY ts",
        KAFKA.table("kafka", "parts")
    );
    // Java's murmur2 of the two keys.
    let [foobar, abc] = [-790_332_482, 479_470_107].map(|hash: i32| (hash & i32::MAX) % 7);
    let expected = [
        format!("foobar,1,2026-01-01T00:00:01Z,b,{foobar},parts,CreateTime"),
        format!("abc,,2026-01-01T00:00:02Z,,{abc},parts,CreateTime"),
    ];
    assert_eq!(Folder::new().run(&script, "").lines()[1..], expected);
    let record = KAFKA.records("parts").into_iter().find(|record| record.partition() == foobar).unwrap();
    let header = record.headers().unwrap().get(0);
    assert_eq!(
        [text(record.key()), text(record.payload()), header.key.to_owned(), text(header.value)],
        ["foobar", "{\"id\":1}", "a", "b"]
    );
    assert_eq!(record.timestamp().to_millis(), Some(1_767_225_601_000));
}

#[test]
fn rows_that_pass_through_keep_the_order_of_their_partition() {
    ["ordered-in", "ordered-out"].iter().for_each(|topic| KAFKA.create(topic, 3));
    let lines = Vec::from_iter((0..6000).map(|n| format!("{},{n}", n % 3)));
    KAFKA.send(
        "ordered-in",
        &Vec::from_iter((0..).zip(&lines).map(|(n, line)| (n % 3, None, Some(&line[..])))),
    );
    let script = format!(
        "CREATE TABLE a (k INT, n INT) WITH ({}, 'format' = 'csv', {BOUNDED});
         CREATE TABLE b WITH ({}, 'format' = 'csv', 'key.format' = 'csv', 'key.fields' = 'k', 'sink.delivery-guarantee' = 'at-least-once') AS SELECT * FROM a",
        KAFKA.table("kafka", "ordered-in"),
        KAFKA.table("kafka", "ordered-out")
    );
    Folder::new().run(&script, "--workers 2 --batch-rows 16 --checkpoint-interval 20ms").assert_says(0, &[]);
    let mut written = KAFKA.records("ordered-out");
    written.sort_by_key(|record| text(record.key()));
    let expected = Vec::from_iter((0..3).flat_map(|key| lines.iter().skip(key).step_by(3).cloned()));
    assert!(Vec::from_iter(written.iter().map(|record| text(record.payload()))) == expected);
}

fn copying(table: &str) -> String {
    format!(
        "CREATE TABLE a (s STRING) WITH ('connector' = 'filesystem', 'path' = 'in.txt', 'format' = 'raw');
         CREATE TABLE b (s STRING) WITH ({table}, 'format' = 'raw'); INSERT INTO b SELECT * FROM a"
    )
}

#[test]
fn a_record_that_is_too_large_stops_the_flow_before_its_commit() {
    let (folder, table) = (Folder::new(), KAFKA.table("kafka", "large"));
    folder.write("in.txt", format!("small\n{}\n", "x".repeat(5000)));
    let run = |limit| {
        folder.run(&copying(&format!("{table}, 'properties.max.request.size' = '{limit}'")), "--state state")
    };
    run(2000).assert_says(1, &["in.txt, line 2", "has 5000 bytes", "message.max.bytes"]);
    run(9000).assert_says(0, &[]);
    assert_eq!(KAFKA.values("large").iter().map(String::len).collect::<Vec<_>>(), [5, 5000]);
}

#[test]
fn the_broker_says_whether_a_checkpoint_was_delivered() {
    let (folder, table) = (Folder::new(), KAFKA.table("kafka", "marks"));
    let run = |state: &str| folder.run(&copying(&table), &format!("--state {state}"));
    folder.write("in.txt", "1\n");
    let down = table.replace(&KAFKA.address, &format!("127.0.0.1:{}", free_port()));
    folder
        .run(&copying(&format!("{down}, 'properties.default.api.timeout.ms' = '100'")), "--state state")
        .assert_says(1, &["Kafka at"]);
    // The copy is as a crash would leave it after the broker's commit, and before the flow had noted that.
    ["crashed", "old"].iter().for_each(|name| folder.copy(&folder.path("state"), name));
    run("state").assert_says(0, &[]);
    run("crashed").assert_says(0, &[]);
    assert_eq!(KAFKA.values("marks"), ["1"]);
    folder.append("in.txt", "2\n");
    run("crashed").assert_says(0, &[]);
    for state in ["state", "old"] {
        run(state).assert_says(1, &["from a later state than this one", "at-least-once"]);
    }
    assert_eq!(KAFKA.values("marks"), ["1", "2"]);
}
