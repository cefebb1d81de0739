//! Nodes that die, freeze, lose their disks and join, and a broker that restarts, while rows keep coming.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rustix::process::Signal;
use serde_json::json;

use super::{Cluster, ETCD, table_of};
use crate::process::{Folder, sorted, wait_for};
use crate::servers::{Kafka, PATIENCE, send_with};

const INPUT_PARTITIONS: i32 = 6;

/// A window, a join and an aggregate of an aggregate. The names of its sinks' topics start with `prefix`.
fn job(kafka: &Kafka, prefix: &str) -> String {
    let sink = |connector, name| kafka.table(connector, &format!("{prefix}-{name}"));
    let columns = "id BIGINT, customer BIGINT, amount BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND";
    let format = "'format' = 'csv', 'timestamp-format' = 'epoch-millis'";
    let sizes = "SELECT orders % 10 AS size, COUNT(*) AS customers, SUM(total) AS total
        FROM (SELECT customer, COUNT(*) AS orders, SUM(amount) AS total FROM orders GROUP BY customer) GROUP BY orders % 10";
    format!(
        "CREATE TABLE orders ({columns}) WITH ({}, {format});
         CREATE TABLE payments ({columns}) WITH ({}, {format});
         CREATE TABLE windows WITH ({}, 'format' = 'csv') AS SELECT window_start, customer % 50 AS region, COUNT(*) AS n, SUM(amount) AS total
           FROM TUMBLE(TABLE orders, DESCRIPTOR(ts), INTERVAL '10' SECOND) GROUP BY window_start, window_end, customer % 50;
         CREATE TABLE paid WITH ({}, 'format' = 'csv') AS SELECT o.id, o.amount - p.amount AS owed FROM orders o JOIN payments p ON o.id = p.id;
         CREATE TABLE sizes (size BIGINT PRIMARY KEY, customers BIGINT, total BIGINT) WITH ({}, 'key.format' = 'csv', 'value.format' = 'csv');
         INSERT INTO sizes {sizes};
         CREATE MATERIALIZED VIEW totals AS SELECT customer, SUM(amount) AS total FROM orders GROUP BY customer;",
        kafka.table("kafka", "orders"),
        kafka.table("kafka", "payments"),
        sink("kafka", "windows"),
        sink("kafka", "paid"),
        sink("upsert-kafka", "sizes"),
    )
}

/// Sends orders, and payments for earlier ones, until it is told to stop. One order in fifty is late.
fn feed(kafka: &Kafka, stops: &AtomicBool) {
    let (producer, mut random) = (kafka.producer(&[]), fastrand::Rng::with_seed(1));
    for round in (0i64..).take_while(|_| !stops.load(SeqCst)) {
        for (topic, lag) in [("orders", 0), ("payments", 300)] {
            let row = |id: i64| {
                let delay = if random.u8(..50) == 0 { 60_000 } else { random.i64(0..4000) };
                format!(
                    "{},{},{},{}",
                    id - lag,
                    random.u16(..2000),
                    random.u8(..),
                    100_000 + id * 100 - delay
                )
            };
            let rows = Vec::from_iter((round * 24..(round + 1) * 24).map(row));
            let records = (0..).zip(&rows).map(|(n, row)| (n % INPUT_PARTITIONS, None, Some(&row[..])));
            send_with(&producer, topic, &Vec::from_iter(records));
        }
        // This sets the rate, and waits for nothing.
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Tells the feed to stop, even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn whatever_befalls_its_nodes_a_cluster_commits_the_rows_of_one_machine() {
    let kafka = Kafka::start();
    ["orders", "payments"].iter().for_each(|topic| kafka.create(topic, INPUT_PARTITIONS));
    for name in ["windows", "paid", "sizes"] {
        ["many", "one"].iter().for_each(|prefix| kafka.create(&format!("{prefix}-{name}"), 1));
    }
    let mut cluster = Cluster::new("faults", &kafka, &ETCD, "--partitions 4 --snapshot-after 32KiB");
    ["a", "b", "c"].into_iter().for_each(|name| cluster.start(name));
    cluster.nodes["b"].sql(&job(&kafka, "many"));

    let (stops, consumer) = (AtomicBool::new(false), kafka.consumer(&[]));
    // A window closes only once every partition has passed its end, so new ones show that all work again.
    let recover = |cluster: &Cluster, what: &str| {
        let started = Instant::now();
        let end = |topic, partition| {
            wait_for(topic, || consumer.fetch_watermarks(topic, partition, PATIENCE).ok()).1
        };
        let sent: i64 = (0..INPUT_PARTITIONS).map(|partition| end("orders", partition)).sum();
        end("many-windows", 0);
        cluster.wait_until(what, &true, || {
            let counts = kafka
                .values("many-windows")
                .into_iter()
                .map(|row| row.split(',').nth(2).unwrap().parse::<i64>().unwrap());
            counts.sum::<i64>() > sent
        });
        println!("{what}: all that was sent before is counted after {:.1?}", started.elapsed());
        cluster.settle();
    };
    let restores = |cluster: &Cluster, node: &str, from: &str| {
        let page = cluster.nodes[node].get("/metrics", &[]).1;
        let lines = page.lines().filter(|line| {
            line.starts_with("tidegate_cluster_restores_total") && line.contains(&format!("from=\"{from}\""))
        });
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum::<u32>()
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&stops);
        scope.spawn(|| feed(&kafka, &stops));
        cluster.settle();
        cluster.wait_until("a snapshot of each partition", &json!([[0]]), || {
            cluster.nodes["a"].sql("SELECT COUNT(*) FROM system.partitions WHERE pruned_entry_id IS NULL")
        });

        cluster.nodes.remove("a").unwrap().process.stop_with(Signal::KILL);
        recover(&cluster, "a node is killed");

        std::fs::remove_dir_all(cluster.folder.path("a")).unwrap();
        cluster.start("a");
        recover(&cluster, "it returns with an empty disk");
        assert!(restores(&cluster, "a", "snapshot") >= 4 && restores(&cluster, "a", "log") == 0);

        let frozen = cluster.nodes.remove("b").unwrap();
        frozen.process.signal(Signal::STOP);
        recover(&cluster, "a node freezes");
        frozen.process.signal(Signal::CONT);
        cluster.nodes.insert("b", frozen);
        recover(&cluster, "it wakes");

        cluster.start("d");
        recover(&cluster, "a fourth joins");
        assert_eq!(cluster.nodes["d"].sql("SELECT DISTINCT partitions FROM system.nodes"), json!([[4]]));

        let id = cluster.id("c");
        cluster.nodes.remove("c").unwrap().process.stop_with(Signal::KILL);
        cluster.start("c");
        recover(&cluster, "a node restarts");
        assert_eq!(cluster.id("c"), id);
        assert!(restores(&cluster, "c", "disk") >= 4, "a warm disk was not used");

        let started = Instant::now();
        kafka.restart();
        cluster.wait_until("the outage", &true, || {
            std::net::TcpStream::connect(&kafka.address).is_err() || started.elapsed() > PATIENCE / 6
        });
        kafka.wait_until_up();
        recover(&cluster, "the broker restarts");
    });

    let (single, totals) = (Folder::new(), "SELECT customer || ',' || total FROM totals");
    single.run(&job(&kafka, "one"), "--state state --until caught-up").assert_says(0, &[]);
    for name in ["windows", "paid"] {
        let expected = kafka.values(&format!("one-{name}"));
        assert!(expected.len() > 1000);
        cluster.wait_until(name, &expected, || kafka.values(&format!("many-{name}")));
    }
    cluster.wait_until("sizes", &table_of(&kafka, "one-sizes"), || table_of(&kafka, "many-sizes"));
    let ended = single.run(totals, "--state state --until caught-up");
    let expected = json!(sorted(ended.lines()[1..].iter().map(|line| [line.trim_matches('"')]).collect()));
    for node in cluster.nodes.values() {
        cluster.wait_until("the view", &expected, || node.sql(&format!("{totals} ORDER BY 1")));
    }

    let snapshots = cluster.nodes["a"].sql("SELECT COUNT(pruned_entry_id) FROM system.partitions");
    assert_eq!(snapshots, json!([[16]]));
    for topic in
        kafka.topics().iter().filter(|topic| topic.starts_with("tidegate.") && !topic.ends_with(".nodes"))
    {
        cluster.wait_until(&format!("the pruning of {topic}"), &true, || {
            (0..4).all(|partition| consumer.fetch_watermarks(topic, partition, PATIENCE).unwrap().0 > 0)
        });
    }
}
