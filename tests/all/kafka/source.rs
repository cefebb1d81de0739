use futures::executor::block_on;
use rdkafka::admin::{AdminOptions, NewPartitions};
use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use rustix::process::Signal;

use super::BOUNDED;
use crate::process::{Folder, wait_for};
use crate::servers::{KAFKA, PATIENCE, send_with};

fn numbers(topic: &str, options: &str) -> String {
    format!("CREATE TABLE t (n INT) WITH ({}, 'format' = 'csv', {options});", KAFKA.table("kafka", topic))
}

fn read(topic: &str, options: &str) -> String {
    Folder::new().run(&format!("{} SELECT n FROM t ORDER BY n", numbers(topic, options)), "").lines()[1..]
        .join(" ")
}

#[test]
fn reading_starts_and_stops_where_the_modes_say() {
    KAFKA.create("modes", 2);
    let producer = KAFKA.producer(&[]);
    let first = chrono::Utc::now().timestamp_millis();
    for n in 0..8 {
        producer
            .send(
                BaseRecord::<(), _>::to("modes")
                    .partition(n % 2)
                    .timestamp(first + i64::from(n))
                    .payload(&n.to_string()),
            )
            .unwrap();
    }
    producer.flush(PATIENCE).unwrap();
    let at = |bound: &str, n: i64| {
        format!("'scan.{bound}.mode' = 'timestamp', 'scan.{bound}.timestamp-millis' = '{}'", first + n)
    };
    let offsets = |bound: &str, list: &str| {
        format!("'scan.{bound}.mode' = 'specific-offsets', 'scan.{bound}.specific-offsets' = '{list}'")
    };
    for (options, expected) in [
        (BOUNDED.to_owned(), "0 1 2 3 4 5 6 7"),
        (format!("{BOUNDED}, 'scan.startup.mode' = 'latest-offset'"), ""),
        (format!("{}, {}", at("startup", 3), at("bounded", 6)), "3 4 5"),
        (format!("{}, {}", at("startup", 7), at("bounded", 99)), "7"),
        (
            format!(
                "{}, {}",
                offsets("startup", "partition:0,offset:2"),
                offsets("bounded", "partition:0,offset:3;partition:1,offset:1")
            ),
            "1 4",
        ),
        (
            format!("{BOUNDED}, 'properties.group.id' = 'unused', 'properties.auto.offset.reset' = 'latest'"),
            "",
        ),
    ] {
        assert_eq!(read("modes", &options), expected, "{options}");
    }
    Folder::new()
        .run(&format!("{} SELECT n FROM t", numbers("mode", BOUNDED)), "")
        .assert_says(1, &["has no topic `mode`"]);
}

#[test]
fn a_bounded_read_ends_on_a_marker_an_abort_or_an_open_transaction() {
    KAFKA.create("markers", 1);
    let [one, other] = ["one", "other"].map(|id| KAFKA.producer(&[("transactional.id", id)]));
    let begin = |producer: &rdkafka::producer::BaseProducer, value| {
        producer.begin_transaction().unwrap();
        send_with(producer, "markers", &[(0, None, Some(value))]);
    };
    let (consumer, end) = (KAFKA.consumer(&[]), std::cell::Cell::new(0));
    let expect = |stable_end, rows| {
        wait_for("the marker", || {
            end.set(consumer.fetch_watermarks("markers", 0, PATIENCE).unwrap().1);
            (end.get() == stable_end).then_some(())
        });
        assert_eq!(read("markers", BOUNDED), rows);
    };
    [&one, &other].iter().for_each(|producer| producer.init_transactions(PATIENCE).unwrap());
    begin(&one, "1");
    one.commit_transaction(PATIENCE).unwrap();
    expect(2, "1");
    begin(&one, "2");
    one.abort_transaction(PATIENCE).unwrap();
    expect(4, "1");
    // The last stable offset falls between an aborted record and its marker.
    begin(&one, "3");
    begin(&other, "4");
    one.abort_transaction(PATIENCE).unwrap();
    expect(5, "1");
    other.commit_transaction(PATIENCE).unwrap();
    expect(8, "1 4");
}

#[test]
fn a_quiet_partition_holds_windows_open_until_the_idle_timeout() {
    KAFKA.create("quiet", 3);
    KAFKA.send_lines("quiet", 0, "1000\n2000\n50000");
    KAFKA.send_lines("quiet", 1, "3000\n12000\n4000");
    let script = |options: &str| {
        format!(
            "CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ({}, 'format' = 'csv', 'timestamp-format' = 'epoch-millis' {options});
             CREATE MATERIALIZED VIEW v AS SELECT window_end, COUNT(*) AS n FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '10' SECOND) GROUP BY window_start, window_end;",
            KAFKA.table("kafka", "quiet")
        )
    };
    let (folder, select) = (Folder::new(), "SELECT n FROM v ORDER BY window_end");
    let counts =
        |options| folder.run(&format!("{} {select}", script(options)), "--state held --until caught-up");
    // A row is late by its own partition's watermark alone.
    let first = counts("");
    first.assert_says(0, &["topic `quiet`, partition 1, offset 2"]);
    assert_eq!(first.lines(), ["n"]);
    KAFKA.create("quiet-too", 2);
    KAFKA.send_lines("quiet-too", 0, "1000\n2000\n50000");
    let idling = script(", 'scan.watermark.idle-timeout' = '200ms'").replace("'quiet'", "'quiet-too'");
    let running = folder.spawn(&idling, "--state idle");
    running.wait_for_metric("tidegate_rows_out_total", 1.0);
    running.stop_with(Signal::TERM).assert_says(0, &[]);
    assert_eq!(
        folder.run(&format!("{idling} {select}"), "--state idle --until caught-up").lines(),
        ["n", "2"]
    );
    KAFKA.send_lines("quiet", 2, "15000");
    assert_eq!(counts("").lines(), ["n", "3"]);
}

#[test]
fn new_partitions_and_topics_are_read_whole_and_the_group_shows_the_offsets() {
    KAFKA.create("grows-1", 1);
    KAFKA.send_lines("grows-1", 0, "1");
    let options = "'topic-pattern' = 'grows-\\d', 'properties.group.id' = 'lag', 'scan.startup.mode' = 'latest-offset', 'scan.topic-partition-discovery.interval' = '50ms'";
    let script = format!(
        "{} CREATE MATERIALIZED VIEW v AS SELECT n FROM t;",
        numbers("", options).replace("'topic' = '', ", "")
    );
    let (folder, consumer) = (Folder::new(), KAFKA.consumer(&[("group.id", "lag")]));
    let wait_for_group = |topic, partition, offset| {
        let mut list = TopicPartitionList::new();
        list.add_partition(topic, partition);
        wait_for("the group", || {
            (consumer.committed_offsets(list.clone(), PATIENCE).ok()?.elements()[0].offset()
                == Offset::Offset(offset))
            .then_some(())
        });
    };
    let running = folder.spawn(&script, "--state state --checkpoint-interval 20ms");
    wait_for_group("grows-1", 0, 1);
    block_on(KAFKA.admin().create_partitions([&NewPartitions::new("grows-1", 2)], &AdminOptions::new()))
        .unwrap();
    wait_for("the partition", || consumer.fetch_watermarks("grows-1", 1, PATIENCE).ok());
    KAFKA.send_lines("grows-1", 1, "2\n3");
    wait_for_group("grows-1", 1, 2);
    running.stop_with(Signal::KILL);
    KAFKA.create("grows-2", 1);
    KAFKA.send_lines("grows-2", 0, "4");
    assert_eq!(
        folder
            .run(&format!("{script} SELECT n FROM v ORDER BY n"), "--state state --until caught-up")
            .lines(),
        ["n", "2", "3", "4"]
    );
    KAFKA.send_lines("grows-2", 0, "5");
    assert_eq!(read("grows-2", &format!("{BOUNDED}, 'properties.group.id' = 'lag'")), "5");
}

#[test]
fn an_offset_that_retention_took_stops_the_flow_until_it_is_skipped() {
    KAFKA.create("lost", 1);
    KAFKA.send_lines("lost", 0, "1");
    let folder = Folder::new();
    let run = |options: &str| {
        let script = format!(
            "{} CREATE MATERIALIZED VIEW v AS SELECT n FROM t; SELECT n FROM v ORDER BY n",
            numbers("lost", &format!("{BOUNDED}{options}"))
        );
        folder.run(&script, "--state state")
    };
    assert_eq!(run("").lines(), ["n", "1"]);
    KAFKA.send_lines("lost", 0, "2\n3\n4");
    let mut list = TopicPartitionList::new();
    list.add_partition_offset("lost", 0, Offset::Offset(3)).unwrap();
    block_on(KAFKA.admin().delete_records(&list, &AdminOptions::new())).unwrap();
    run("").assert_says(
        1,
        &["partition 0 of the topic `lost`: offsets 1 to 2 were deleted", "'on-lost-offsets' = 'skip'"],
    );
    let skipped = run(", 'on-lost-offsets' = 'skip'");
    skipped.assert_says(0, &["offsets 1 to 2 were deleted"]);
    assert_eq!(skipped.lines(), ["n", "1", "4"]);
}

#[test]
fn a_malformed_record_is_named_by_its_offset_and_can_be_set_aside() {
    KAFKA.create("malformed", 1);
    let values = [
        Some("{\n \"n\": 1\n}"),
        None,
        Some(""),
        Some("[{\"n\": 2}, {\"n\": \"x\"}, {\"N\": 3}]"),
        Some("{\"n\": 4"),
    ];
    KAFKA.send("malformed", &values.map(|value| (0, None, value)));
    let table = |options: &str| {
        format!(
            "CREATE TABLE t (n INT, o BIGINT METADATA FROM 'offset') WITH ({}, 'format' = 'json', {BOUNDED}{options});",
            KAFKA.table("kafka", "malformed")
        )
    };
    Folder::new()
        .run(&format!("{} SELECT * FROM t", table("")), "")
        .assert_says(1, &["topic `malformed`, partition 0, offset 2", "'on-error' = 'reject'"]);
    let script = format!(
        "{} SELECT * FROM t ORDER BY n; SELECT COUNT(*) AS bad FROM system.rejected_rows",
        table(", 'on-error' = 'reject'")
    );
    assert_eq!(Folder::new().run(&script, "").lines(), ["n,o", "1,0", "2,3", "3,3", "bad", "3"]);
}

#[test]
fn an_unsorted_topic_has_no_late_row_across_a_kill() {
    KAFKA.create("unsorted", 1);
    KAFKA.send_lines("unsorted", 0, &(0..20_000).rev().map(|n| format!("{n}\n")).collect::<String>());
    let script = format!(
        "CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ({}, 'format' = 'csv', 'timestamp-format' = 'epoch-seconds', 'scan.order' = 'unsorted', {BOUNDED});
         CREATE MATERIALIZED VIEW v AS SELECT COUNT(*) AS n FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end;",
        KAFKA.table("kafka", "unsorted")
    );
    let folder = Folder::new();
    let running = folder.spawn(&script, "--state state --batch-rows 1 --checkpoint-interval 5ms");
    running.wait_for_metric("tidegate_rows_in_total", 1.0);
    running.wait_for_metric(
        "tidegate_commit_latency_seconds_count",
        running.metric("tidegate_barriers_total") + 1.0,
    );
    running.stop_with(Signal::KILL);
    assert_eq!(
        folder.run(&format!("{script} SELECT SUM(n) AS n FROM v"), "--state state --until end").lines(),
        ["n", "20000"]
    );
}
