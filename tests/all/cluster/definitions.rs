//! What a cluster takes and refuses, what it shows of itself, and what it cleans up.

use futures::executor::block_on;
use rdkafka::admin::{AdminOptions, ResourceSpecifier};
use rdkafka::producer::Producer;
use rustix::process::Signal;
use serde_json::json;

use super::{Cluster, ETCD};
use crate::daemon::{Etcd, free_port};
use crate::process::sorted;
use crate::s3::store::S3;
use crate::server::Server;
use crate::servers::{KAFKA, PASSWORD, PATIENCE};

const TOTALS: &str = "CREATE MATERIALIZED VIEW totals AS SELECT k, SUM(v) AS total FROM t GROUP BY k";

/// The table `t`, on a new topic.
fn source(topic: &str) -> String {
    KAFKA.create(topic, 2);
    format!("CREATE TABLE t (k INT, v INT) WITH ({}, 'format' = 'csv')", KAFKA.table("kafka", topic))
}

#[test]
fn a_flow_reaches_every_node_and_leaves_nothing_when_dropped() {
    let mut cluster = Cluster::new("life", &KAFKA, &ETCD, "--partitions 4 --snapshot-after 1");
    cluster.folder.1.push(("TIDEGATE_PASSWORD", PASSWORD));
    for name in ["a", "b"] {
        cluster.start(name);
        cluster.nodes.get_mut(name).unwrap().password = Some(PASSWORD);
    }
    let (a, b) = (&cluster.nodes["a"], &cluster.nodes["b"]);
    a.sql(&source("life"));
    b.sql(TOTALS);
    KAFKA.send_lines("life", 1, &String::from_iter((0..80).map(|n| format!("{},1\n", n % 8))));
    cluster.settle();
    for node in [a, b] {
        cluster.wait_until("the view", &json!([[8, 80]]), || {
            node.sql("SELECT COUNT(*), SUM(total) FROM totals")
        });
        assert_eq!(node.sql("SELECT total FROM totals WHERE k = 3"), json!([[10]]));
        for keys in ["__flow/route/", "__flow/flownode/", "__flow/source_table/", "__topic_region/"] {
            let count = format!("SELECT COUNT(*) FROM system.metadata WHERE starts_with(key, '{keys}')");
            assert_eq!(node.sql(&count), json!([[4]]), "{keys}");
        }
    }

    let (manual, page) = (include_str!("../../../docs/cluster.md"), a.get("/metrics", &[]).1);
    let listed =
        manual.lines().filter_map(|line| Some(line.strip_prefix("| `tidegate_cluster_")?.split_once('`')?.0));
    let served = page
        .lines()
        .filter_map(|line| Some(line.strip_prefix("# TYPE tidegate_cluster_")?.split_once(' ')?.0));
    assert_eq!(sorted(listed.collect()), sorted(served.collect()));
    assert!(page.contains("\ntidegate_cluster_nodes 2\n"), "{page}");

    let topics =
        || Vec::from_iter(KAFKA.topics().into_iter().filter(|topic| topic.starts_with("tidegate.life-")));
    assert_eq!(topics().len(), 3);
    for topic in topics() {
        let settings = block_on(
            KAFKA.admin().describe_configs([&ResourceSpecifier::Topic(&topic)], &AdminOptions::new()),
        );
        let settings = settings.unwrap().remove(0).unwrap();
        let values = ["retention.ms", "retention.bytes", "cleanup.policy"]
            .map(|name| settings.get(name).unwrap().value.clone().unwrap());
        assert_eq!(values, ["-1", "-1", "delete"], "{topic}");
    }
    cluster.wait_until("a snapshot of each partition", &4, || S3.keys("life").len());
    a.sql("DROP MATERIALIZED VIEW totals");
    b.assert_refuses("SELECT * FROM totals", "totals");
    cluster.wait_until("what is left", &(1, 0), || (topics().len(), S3.keys("life").len()));
    assert_eq!(
        b.sql("SELECT key FROM system.metadata WHERE key LIKE '%topic%' OR key LIKE '%flow/%'"),
        json!([])
    );
}

#[test]
fn what_cannot_be_safe_is_refused_with_the_reason() {
    let mut cluster = Cluster::new("refusals", &KAFKA, &ETCD, "--partitions 1");
    cluster.start("a");
    let node = &cluster.nodes["a"];
    node.sql(&format!("{}; {TOTALS}", source("refusals")));
    let copy = |options: &str| format!("CREATE TABLE u WITH ({options}) AS SELECT * FROM t");
    for (script, reason) in [
        ("CREATE TABLE u (n INT)".to_owned(), "one node's disk"),
        (
            "CREATE TABLE u (n INT) WITH ('connector' = 'filesystem', 'path' = 'u', 'format' = 'csv')"
                .to_owned(),
            "only one node would see",
        ),
        (
            copy("'connector' = 'filesystem', 'path' = 's3://tests/refused', 'format' = 'csv'"),
            "has lost a partition",
        ),
        (
            copy("'connector' = 'jdbc', 'url' = 'jdbc:postgresql://127.0.0.1:1/a', 'table-name' = 'u'"),
            "has lost a partition",
        ),
        (
            copy(
                "'connector' = 'kafka', 'topic' = 'u', 'properties.bootstrap.servers' = '127.0.0.1:1', 'format' = 'csv'",
            ),
            "one transaction",
        ),
        (
            copy(&format!(
                "{}, 'format' = 'csv', 'properties.partitioner' = 'random'",
                KAFKA.table("kafka", "u")
            )),
            "--kafka-config",
        ),
        ("CREATE MATERIALIZED VIEW u AS SELECT MAX(total) FROM totals".to_owned(), "share no order"),
        (TOTALS.replace("CREATE", "CREATE OR REPLACE").replace("SUM", "MAX"), "cannot be replaced"),
    ] {
        node.assert_refuses(&script, reason);
        assert_eq!(node.sql("SHOW TABLES").as_array().unwrap().len(), 2, "{script}");
    }
    node.psql(&["SUBSCRIBE totals"]).assert_says(1, &["in a cluster"]);

    let serve = |flags: String| {
        cluster.folder.tidegate(&format!("serve --listen 127.0.0.1:0 --pg-listen 127.0.0.1:0 {flags}"))
    };
    cluster.folder.run("CREATE TABLE t (n INT)", "--state single").assert_says(0, &[]);
    serve(format!("--state single {}", cluster.flags)).assert_says(1, &["state of one machine"]);
    for (flag, other, reason) in [
        ("--partitions 1", "--partitions 2".to_owned(), "1 partitions for good"),
        ("tests/refusals", "tests/other".to_owned(), "keeps its snapshots in s3://tests/refusals"),
        (&ETCD.url, format!("http://127.0.0.1:{}", free_port()), "did not answer"),
    ] {
        serve(format!("--state b {}", cluster.flags.replace(flag, &other))).assert_says(1, &[reason]);
    }
    cluster.nodes.remove("a").unwrap().process.stop_with(Signal::TERM).assert_says(0, &[]);
    cluster.folder.run("SELECT 1", "--state a").assert_says(1, &["of the cluster `refusals`"]);
}

#[test]
fn flows_and_queries_go_on_while_etcd_is_down() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::new("outage", &KAFKA, &etcd, "--partitions 2");
    cluster.start("a");
    let node = &cluster.nodes["a"];
    node.sql(&format!("{}; {TOTALS}", source("outage")));
    cluster.settle();
    drop(etcd);
    node.assert_refuses("CREATE VIEW v AS SELECT 1", "etcd at");
    KAFKA.send_lines("outage", 0, "1,2\n1,3");
    cluster.wait_until("the view", &json!([[1, 5]]), || node.sql("SELECT * FROM totals"));
}

#[test]
fn a_partition_that_is_shut_out_goes_on_from_its_last_commit() {
    let mut cluster = Cluster::new("fence", &KAFKA, &ETCD, "--partitions 1");
    cluster.start("a");
    let node = &cluster.nodes["a"];
    node.sql(&format!("{}; {TOTALS}", source("fence")));
    KAFKA.send_lines("fence", 0, "1,2");
    cluster.wait_until("the view", &json!([[1, 2]]), || node.sql("SELECT * FROM totals"));

    // This is what its next owner would do first.
    let log = KAFKA
        .topics()
        .into_iter()
        .find(|topic| topic.starts_with("tidegate.fence-") && topic.ends_with(".log"));
    let id = log.unwrap().replace(".log", ".0");
    KAFKA.producer(&[("transactional.id", &id)]).init_transactions(PATIENCE).unwrap();
    KAFKA.send_lines("fence", 0, "1,3");
    cluster.wait_until("the view", &json!([[1, 5]]), || node.sql("SELECT * FROM totals"));
    assert!(node.process.metric("tidegate_cluster_fencings_total") >= 1.0);
}

#[test]
fn each_node_may_run_the_same_script_as_those_of_the_compose_file_do() {
    let mut cluster = Cluster::new(
        "demo",
        &KAFKA,
        &ETCD,
        concat!("--partitions 2 ", env!("CARGO_MANIFEST_DIR"), "/deploy/job.sql"),
    );
    cluster.folder.1.push(("KAFKA_SERVERS", &KAFKA.address));
    let start = |name| (name, Server::start(&cluster.folder, &format!("--state {name} {}", cluster.flags)));
    let nodes = std::thread::scope(|scope| {
        ["a", "b"].map(|name| scope.spawn(move || start(name))).map(|node| node.join().unwrap())
    });
    cluster.nodes.extend(nodes);
    let query = "SELECT COUNT(*) > 0, (SELECT COUNT(*) FROM system.flows) FROM per_page";
    cluster.wait_until("a window", &json!([[true, 2]]), || cluster.nodes["b"].sql(query));
}

#[test]
fn a_node_restarts_with_no_store_and_reads_whole_what_appeared_meanwhile() {
    let mut cluster = Cluster::new("away", &KAFKA, &ETCD, "--partitions 4");
    cluster.start("a");
    KAFKA.create("tidegate.away-0", 1);
    cluster.nodes["a"].sql(&format!(
        "CREATE TABLE t (k INT, v INT) WITH ({}, 'format' = 'csv', 'scan.startup.mode' = 'latest-offset'); {TOTALS}",
        KAFKA.table("kafka", r"tidegate\.away-.*").replace("'topic'", "'topic-pattern'")
    ));
    cluster.settle();
    let epochs = || cluster.nodes["a"].sql("SELECT epoch FROM system.flows")[0][0].as_u64();
    cluster.wait_until("the first topic", &json!([[0]]), || {
        KAFKA.send_lines("tidegate.away-0", 0, "0,0");
        cluster.nodes["a"].sql("SELECT total FROM totals")
    });
    let later = epochs().map(|epoch| epoch + 10);
    cluster.wait_until("commits of the partitions that have no input", &true, || epochs() >= later);
    cluster.nodes.remove("a").unwrap().process.stop_with(Signal::KILL);

    KAFKA.create("tidegate.away-1", 4);
    (0..4).for_each(|partition| KAFKA.send_lines("tidegate.away-1", partition, "0,1"));
    cluster.folder.1.push(("AWS_SECRET_ACCESS_KEY", "wrong"));
    cluster.start("a");
    cluster.wait_until("the second", &json!([[4]]), || cluster.nodes["a"].sql("SELECT total FROM totals"));
}
