//! `kill -9` on jobs from Kafka to Kafka and to PostgreSQL.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;

use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rustix::process::Signal;

use crate::process::{Folder, Killed, sorted, wait_for};
use crate::servers::{Kafka, PATIENCE, POSTGRES, send_with, text};

const KILLS: usize = 20;
const ROWS_PER_SLICE: usize = 600;

#[test]
fn twenty_kills_and_a_restart_of_the_broker_leave_each_row_once() {
    let (kafka, folder, mut random) = (Kafka::start(), Folder::new(), fastrand::Rng::with_seed(1));
    ["in", "copied", "totals"].iter().for_each(|topic| kafka.create(topic, 3));
    POSTGRES.run("CREATE SCHEMA kills; CREATE TABLE kills.copied (id INT, k INT); CREATE TABLE kills.totals (k INT PRIMARY KEY, total BIGINT)");
    let totals = "SELECT k, SUM(id) FROM t GROUP BY k";
    let script = format!(
        "CREATE TABLE t (id INT, k INT) WITH ({}, 'format' = 'csv');
         CREATE TABLE a (id INT, k INT) WITH ({}, 'format' = 'csv'); INSERT INTO a SELECT * FROM t;
         CREATE TABLE b (k INT PRIMARY KEY, total BIGINT) WITH ({}, 'key.format' = 'csv', 'value.format' = 'csv'); INSERT INTO b {totals};
         CREATE TABLE c (id INT, k INT) WITH ({}); INSERT INTO c SELECT * FROM t;
         CREATE TABLE d (k INT PRIMARY KEY, total BIGINT) WITH ({}); INSERT INTO d {totals};",
        kafka.table("kafka", "in"),
        kafka.table("kafka", "copied"),
        kafka.table("upsert-kafka", "totals"),
        POSTGRES.table("kills.copied"),
        POSTGRES.table("kills.totals")
    );
    let (producer, mut rows) = (kafka.producer(&[]), Vec::new());
    let mut send_more = || {
        let first = rows.len();
        rows.extend((first..first + ROWS_PER_SLICE).map(|id| format!("{id},{}", id % 37)));
        send_with(
            &producer,
            "in",
            &Vec::from_iter((0..).zip(&rows[first..]).map(|(n, row)| (n % 3, None, Some(&row[..])))),
        );
    };
    let [stable, all] =
        ["read_committed", "read_uncommitted"].map(|level| kafka.consumer(&[("isolation.level", level)]));
    let end = |consumer: &rdkafka::consumer::BaseConsumer| -> i64 {
        (0..3)
            .map(|partition| {
                wait_for("the offsets", || consumer.fetch_watermarks("copied", partition, PATIENCE).ok()).1
            })
            .sum()
    };
    let mut kills_in_transaction = 0;
    for round in 0..KILLS {
        send_more();
        let flags = format!(
            "--state state --workers {} --checkpoint-interval {}ms --batch-rows 64",
            random.u8(1..=3),
            random.u8(5..50)
        );
        // Its records wait in the producer, so that its transaction stays open for long.
        let lingering = script.replace(
            "'topic' = 'copied'",
            "'topic' = 'copied', 'properties.linger.ms' = '300', 'properties.batch.num.messages' = '50'",
        );
        let before = end(&all);
        let lock = (round % 4 == 1).then(|| {
            let mut psql = Killed(POSTGRES.psql().stdin(Stdio::piped()).spawn().unwrap());
            psql.0.stdin.as_mut().unwrap().write_all(b"BEGIN; LOCK kills.copied IN SHARE MODE;\n").unwrap();
            let held = "SELECT 1 FROM pg_locks WHERE relation = 'kills.copied'::regclass AND mode = 'ShareLock' AND granted";
            wait_for("the lock", || POSTGRES.run(held).pop());
            psql
        });
        let process = folder.spawn(if round % 4 == 0 { &lingering } else { &script }, &flags);
        match round % 4 {
            // Between a checkpoint and the commit of its transaction, in Kafka and then in PostgreSQL.
            0 => wait_for("an open transaction", || {
                Some(end(&all)).filter(|&all| all > before + 3 && all > end(&stable)).map(drop)
            }),
            1 => {
                wait_for("a waiting insert", || {
                    POSTGRES.run("SELECT 1 FROM pg_locks WHERE relation = 'kills.copied'::regclass AND NOT granted").pop().map(drop)
                })
            }
            2 => process.wait_for_metric("tidegate_rows_in_total", random.f64() * ROWS_PER_SLICE as f64),
            _ => process.wait_for_metric("tidegate_sink_transactions_total", f64::from(random.u8(1..=4))),
        }
        if round == KILLS / 2 {
            kafka.restart();
            process.wait_until_it_says("restarts from its last commit");
            kafka.wait_until_up();
            send_more();
            let expected = (round + 2) * ROWS_PER_SLICE;
            wait_for("the job to go on by itself", || {
                (POSTGRES.run("SELECT COUNT(*) FROM kills.copied") == [expected.to_string()]).then_some(())
            });
        }
        assert_eq!(process.stop_with(Signal::KILL).code, None);
        kills_in_transaction += usize::from(round % 4 == 0 && end(&all) > end(&stable));
        drop(lock);
    }
    assert!(kills_in_transaction > 0, "no kill left a Kafka transaction open");

    folder.run(&script, "--state state --until caught-up").assert_says(0, &[]);
    let mut sums = BTreeMap::<usize, usize>::new();
    (0..rows.len()).for_each(|id| *sums.entry(id % 37).or_default() += id);
    let (rows, sums) =
        (sorted(rows), sorted(Vec::from_iter(sums.iter().map(|(key, sum)| format!("{key},{sum}")))));
    assert!(kafka.values("copied") == rows, "the topic differs");
    assert!(sorted(POSTGRES.run("SELECT id || ',' || k FROM kills.copied")) == rows, "the table differs");
    let updates = Vec::from_iter(
        kafka.records("totals").iter().map(|record| (text(record.key()), text(record.payload()))),
    );
    assert_eq!(sorted(BTreeMap::from_iter(updates.clone()).into_values().collect()), sums);
    assert!(sorted(updates).windows(2).all(|pair| pair[0] != pair[1]), "an update came twice");
    assert_eq!(sorted(POSTGRES.run("SELECT k || ',' || total FROM kills.totals")), sums);
}
