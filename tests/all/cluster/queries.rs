//! The same SQL gives the same answers as on one machine.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Cluster, ETCD};
use crate::process::{Folder, for_seeds};
use crate::random::query::Query;
use crate::s3::store::S3;
use crate::servers::KAFKA;

/// Fills the topics of a random query's tables, and returns their definitions.
fn tables(rng: &mut Rng, prefix: &str) -> String {
    let columns = "k BIGINT, a BIGINT, b BIGINT";
    let time = "ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND";
    let (key, upserts) = ("PRIMARY KEY (k) NOT ENFORCED", "'key.format' = 'csv', 'value.format' = 'csv'");
    let mut script = String::new();
    for (name, more, connector, format) in [
        ("e0", format!(", {time}"), "kafka", "'format' = 'csv'"),
        ("e1", format!(", {time}"), "kafka", "'format' = 'csv'"),
        ("bag", String::new(), "kafka", "'format' = 'debezium-json'"),
        ("keyed", format!(", {key}"), "upsert-kafka", upserts),
        ("stored", format!(", {key}"), "upsert-kafka", upserts),
        ("versions", format!(", {time}, {key}"), "upsert-kafka", upserts),
    ] {
        let (topic, partitions, mut records) = (format!("{prefix}-{name}"), rng.i32(1..5), Vec::new());
        let mut seconds = 100;
        for _ in 0..rng.usize(20..60) {
            let (k, a, b) = (rng.i32(0..4), rng.i32(-2..4), rng.i32(0..9));
            seconds += rng.i32(i32::from(name == "versions")..3);
            // Some events are late.
            let time = seconds - if name == "versions" { 0 } else { rng.i32(0..9) };
            let (row, ts) = (
                json!({ "k": k, "a": a, "b": b }),
                format!("1970-01-01 00:{:02}:{:02}", time / 60, time % 60),
            );
            let (partition, key) = (k % partitions, Some(k.to_string()));
            match name {
                "e0" | "e1" => {
                    records.push((rng.i32(0..partitions), None, Some(format!("{k},{a},{b},{ts}"))))
                }
                "versions" => records.push((partition, key, Some(format!("{k},{a},{b},{ts}")))),
                "bag" => {
                    records.push((partition, None, Some(json!({ "op": "c", "after": row }).to_string())));
                    let deleted = (partition, None, Some(json!({ "op": "d", "before": row }).to_string()));
                    records.extend((rng.u8(..3) == 0).then_some(deleted));
                }
                _ => records.push((partition, key, (rng.u8(..5) > 0).then(|| format!("{k},{a},{b}")))),
            }
        }
        KAFKA.create(&topic, partitions);
        let records =
            records.iter().map(|(partition, key, value)| (*partition, key.as_deref(), value.as_deref()));
        KAFKA.send(&topic, &Vec::from_iter(records));
        let options =
            format!("{}, {format}, 'scan.bounded.mode' = 'latest-offset'", KAFKA.table(connector, &topic));
        script += &format!("CREATE TABLE {name} ({columns}{more}) WITH ({options});");
    }
    script
}

#[test]
fn a_random_query_gives_the_answer_of_one_machine() {
    let mut cluster = Cluster::new("random", &KAFKA, &ETCD, "--partitions 3");
    ["a", "b"].into_iter().for_each(|name| cluster.start(name));
    let sizes = for_seeds(8, |mut rng| {
        let (name, query) = (format!("random{}", rng.get_seed()), Query::random(&mut rng));
        let (last, views) = query.flow.split_last().unwrap();
        let views = views.join("\n").replace("MATERIALIZED VIEW", "VIEW");
        let script = format!("CREATE SCHEMA {name}; USE {name}; {} {views} {last}", tables(&mut rng, &name));
        let (answer, read) =
            (format!("SELECT * FROM {name}.answer ORDER BY k, a, b"), "SELECT rows_in FROM system.flows");
        let single =
            Folder::new().run(&format!("{script} {answer}; {read}"), "--state state --until caught-up");
        let [_, rows @ .., _, rows_in] = &single.lines()[..] else { panic!("{single:?}") };
        let row = |line: &&str| Vec::from_iter(line.split(',').map(|cell| cell.parse::<i64>().ok()));

        cluster.nodes["a"].sql(&script);
        cluster.wait_until(
            &script,
            &(rows_in.parse().unwrap(), json!(Vec::from_iter(rows.iter().map(row)))),
            || {
                let counts = cluster.nodes.values().map(|node| node.sql(read)[0][0].as_u64().unwrap_or(0));
                (counts.sum::<u64>(), cluster.nodes["b"].sql(&answer))
            },
        );
        cluster.nodes["b"].sql(&format!("DROP MATERIALIZED VIEW {name}.answer"));
        rows.len()
    });
    assert!(
        sizes.len() < 8 || sizes.iter().filter(|&&rows| rows > 0).count() > sizes.len() / 2,
        "too many answers are empty"
    );
}

#[test]
fn lookups_go_through_an_index_in_shared_storage_and_a_copy_of_a_changelog() {
    let mut cluster =
        Cluster::new("lookups", &KAFKA, &ETCD, "--partitions 2 --allow-folder s3://tests/lookups-customers");
    ["a", "b"].into_iter().for_each(|name| cluster.start(name));
    ["lookups-orders", "lookups-rates"].iter().for_each(|topic| KAFKA.create(topic, 2));
    S3.put("lookups-customers/a.csv", "1,Ada\n2,Bo\n");
    KAFKA.send("lookups-rates", &[(0, Some("1"), Some("1,10")), (1, Some("2"), Some("2,20"))]);
    cluster.nodes["a"].sql(&format!(
        "CREATE TABLE customers (id INT, name STRING) WITH ('connector' = 'filesystem', 'path' = 's3://tests/lookups-customers', 'format' = 'csv');
         CREATE INDEX by_id ON customers (id) INCLUDE (name) WITH ('buckets' = '2');
         CREATE TABLE rates (id INT PRIMARY KEY, rate INT) WITH ({}, 'key.format' = 'csv', 'value.format' = 'csv');
         CREATE TABLE orders (id INT, customer INT, p AS PROCTIME()) WITH ({}, 'format' = 'csv');
         CREATE MATERIALIZED VIEW named AS SELECT o.id, name, rate FROM orders o
           LEFT JOIN customers FOR SYSTEM_TIME AS OF p AS c ON customer = c.id LEFT JOIN rates FOR SYSTEM_TIME AS OF p AS r ON customer = r.id;
         CREATE MATERIALIZED VIEW known AS SELECT COUNT(*) AS n FROM customers",
        KAFKA.table("upsert-kafka", "lookups-rates"),
        KAFKA.table("kafka", "lookups-orders")
    ));
    cluster.settle();
    KAFKA.send("lookups-orders", &[(0, None, Some("1,2")), (1, None, Some("2,1")), (1, None, Some("3,3"))]);
    let rows = |query: &str| cluster.nodes["b"].sql(query);
    let expected = json!([[1, "Bo", 20], [2, "Ada", 10], [3, null, null]]);
    cluster.wait_until("the lookups", &expected, || rows("SELECT * FROM named ORDER BY id"));
    cluster.wait_until("the objects", &json!([[2]]), || rows("SELECT * FROM known"));
    assert!(
        rows(
            "EXPLAIN SELECT name FROM orders JOIN customers FOR SYSTEM_TIME AS OF p AS c ON customer = c.id"
        )
        .to_string()
        .contains("by_id")
    );
    assert!(S3.keys("lookups").iter().any(|key| key.contains("/indexes/")));

    // One node refreshes it, and both switch.
    S3.put("lookups-customers/b.csv", "3,Cy\n");
    rows("REFRESH INDEX by_id INCREMENTAL");
    cluster.wait_until("the new version", &json!([[10], [11]]), || {
        KAFKA.send("lookups-orders", &[(0, None, Some("10,3")), (1, None, Some("11,3"))]);
        rows("SELECT DISTINCT id FROM named WHERE name = 'Cy' ORDER BY id")
    });
}

#[test]
fn a_partition_with_no_input_holds_up_no_window() {
    let mut cluster = Cluster::new("quiet", &KAFKA, &ETCD, "--partitions 3");
    cluster.start("a");
    KAFKA.create("half-quiet", 2);
    let node = &cluster.nodes["a"];
    let view = |name: &str, options: &str| {
        format!(
            "CREATE TABLE {name}_in (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ({}, 'format' = 'csv', 'timestamp-format' = 'epoch-millis' {options});
             CREATE MATERIALIZED VIEW {name} AS SELECT k, COUNT(*) AS n FROM TUMBLE(TABLE {name}_in, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY window_start, window_end, k;",
            KAFKA.table("kafka", "half-quiet")
        )
    };
    node.sql(&(view("strict", "") + &view("lenient", ", 'scan.watermark.idle-timeout' = '300ms'")));
    KAFKA.send_lines("half-quiet", 0, "1,100\n2,200\n3,300\n4,400\n1,500\n9,5000");
    let rows = |name: &str| -> Value { node.sql(&format!("SELECT * FROM {name} ORDER BY k")) };
    let expected = json!([[1, 2], [2, 1], [3, 1], [4, 1]]);
    cluster.wait_until("the idle timeout", &expected, || rows("lenient"));
    assert_eq!(rows("strict"), json!([]));
    KAFKA.send_lines("half-quiet", 1, "9,5000");
    cluster.wait_until("the second input", &expected, || rows("strict"));
}

#[test]
fn objects_that_come_in_order_are_never_late_and_a_compressed_copy_is_not_read() {
    let mut cluster =
        Cluster::new("objects", &KAFKA, &ETCD, "--partitions 4 --allow-folder s3://tests/arriving");
    cluster.start("a");
    S3.put("arriving/part-0.csv", "0\n");
    let node = &cluster.nodes["a"];
    node.sql(
        "CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'filesystem', 'path' = 's3://tests/arriving',
           'format' = 'csv', 'timestamp-format' = 'epoch-millis', 'source.monitor-interval' = '700ms');
         CREATE MATERIALIZED VIEW counted AS SELECT COUNT(*) AS n FROM t;
         CREATE MATERIALIZED VIEW closed AS SELECT window_start FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY window_start, window_end",
    );
    let counts = || node.sql("SELECT n, (SELECT COUNT(*) FROM closed) FROM counted");
    for second in 1..=12 {
        S3.put(&format!("arriving/part-{second}.csv"), format!("{second}000\n"));
        if second % 4 == 0 {
            cluster.wait_until("the windows", &json!([[second + 1, second]]), counts);
        }
    }
    for second in 1..=4 {
        S3.put(
            &format!("arriving/part-{second}.csv.zst"),
            zstd::encode_all(format!("{second}000\n").as_bytes(), 1).unwrap(),
        );
    }
    S3.put("arriving/part-13.csv", "13000\n");
    cluster.wait_until("the last", &json!([[14, 13]]), counts);
    assert_eq!(node.sql("SELECT * FROM system.rejected_rows"), json!([]));
}
