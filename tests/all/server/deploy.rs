//! The metrics and the files in `deploy`, as Prometheus and the manual see them.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::{Server, follow};
use crate::process::{Ended, Folder, sorted, wait_for};
use crate::servers::{KAFKA, PASSWORD, POSTGRES, free_port};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
/// It needs escaping in a label.
const FLOW: &str = r#"a "b"} \\c"#;

/// A server with a password, whose flows use every mechanism that has a metric.
fn busy_server(folder: &Folder, sink: &str) -> Server {
    folder.write("e.csv", "1,1970-01-01 00:00:01\n1,1970-01-01 00:02:00\n1,1970-01-01 00:00:02\n");
    folder.write("dim.csv", "1\n");
    folder.write("password", PASSWORD);
    POSTGRES.run(&format!("CREATE TABLE {sink} (k INT)"));
    let server = Server {
        password: Some(PASSWORD),
        ..Server::start(folder, "--password-file password --checkpoint-interval 100ms")
    };
    server.sql(&format!(
        "CREATE TABLE e (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'source.monitor-interval' = '1s');
         CREATE MATERIALIZED VIEW `{FLOW}` AS SELECT k, COUNT(*) AS n FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE) GROUP BY window_start, window_end, k;
         CREATE TABLE dim (k INT) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');
         CREATE INDEX i ON dim (k); DROP INDEX i; VACUUM INDEX i; CREATE INDEX i ON dim (k);
         CREATE TABLE asked (k INT, seen AS PROCTIME()) WITH ('connector' = 'datagen', 'number-of-rows' = '1');
         CREATE MATERIALIZED VIEW found AS SELECT d.k FROM asked a JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k;
         CREATE MATERIALIZED VIEW paired AS SELECT a.k FROM asked a JOIN asked b ON a.k = b.k;
         CREATE TABLE metered WITH ({}) AS SELECT k FROM asked;
         SET 'table.exec.state.ttl' = '1 h'; CREATE TABLE t (k INT); CREATE MATERIALIZED VIEW d AS SELECT DISTINCT k FROM t;
         SELECT * FROM found, d, `{FLOW}`",
        POSTGRES.table(sink)
    ));
    server
}

fn promtool(arguments: &[&str], input: Stdio) {
    Ended::from(Command::new("promtool").args(arguments).current_dir(DEPLOY).stdin(input).output().unwrap())
        .assert_says(0, &[]);
}

#[test]
fn the_manual_lists_exactly_the_metrics_that_are_served_and_they_go_with_their_flow() {
    let folder = Folder::new();
    let server = busy_server(&folder, "metered");
    let sampled = ["tidegate_source_backlog_bytes{", "tidegate_source_backlog_records{"];
    let page = wait_for("a sample", || {
        Some(server.get("/metrics", &[]).1).filter(|page| sampled.iter().all(|name| page.contains(name)))
    });
    folder.write("page", &page);
    promtool(&["check", "metrics"], std::fs::File::open(folder.path("page")).unwrap().into());

    let served =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).map(|(name, kind)| {
            let series =
                page.lines().skip_while(|line| !line.starts_with(&format!("# TYPE {name} "))).nth(1).unwrap();
            let labels = series
                .split(['{', ','])
                .filter_map(|part| Some(part.split_once("=\"")?.0))
                .filter(|label| *label != "le");
            format!("{name} {kind} {}", Vec::from_iter(labels).join(", "))
        });
    let listed =
        include_str!("../../../docs/metrics.md").lines().filter(|line| line.starts_with("| `tidegate_"));
    let listed = listed.map(|line| {
        Vec::from_iter(line.split('|').skip(1).take(3).map(str::trim)).join(" ").replace('`', "")
    });
    assert_eq!(sorted(served.collect()), sorted(listed.collect()));

    server.sql("ALTER VIEW d RENAME TO renamed; DROP TABLE e CASCADE; DROP TABLE dim CASCADE; DROP TABLE asked CASCADE");
    let page = server.get("/metrics", &[]).1;
    let stale = Vec::from_iter(page.lines().filter(|line| {
        line.contains("index=") || (line.contains("flow=") && !line.contains("flow=\"renamed\""))
    }));
    assert!(stale.is_empty() && page.contains("flow=\"renamed\""), "{stale:?}");
}

#[test]
fn the_alert_rules_pass_their_tests() {
    promtool(&["test", "rules", "prometheus/rules.test.yml"], Stdio::null());
    promtool(
        &["check", "config", "--syntax-only", "prometheus/prometheus.yml", "prometheus/compose.yml"],
        Stdio::null(),
    );
}

#[test]
fn prometheus_scrapes_a_server_and_each_query_of_the_dashboard_and_the_rules_has_data() {
    let (folder, address) = (Folder::new(), format!("127.0.0.1:{}", free_port()));
    let server = busy_server(&folder, "scraped");
    let read = |name: &str| std::fs::read_to_string(Path::new(DEPLOY).join(name)).unwrap();
    folder.write("rules.yml", read("prometheus/rules.yml"));
    let configuration = read("prometheus/prometheus.yml")
        .replace("127.0.0.1:9464", &server.process.address())
        .replace("15s", "1s");
    folder.write(
        "prometheus.yml",
        configuration.replace("# authorization", "authorization").replace("/etc/tidegate/", ""),
    );
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--log.level=error",
        &format!("--web.listen-address={address}"),
    ]);
    prometheus.current_dir(folder.path(""));
    let _prometheus = follow(prometheus);
    let api = |path: &str, query: &str| {
        let arguments = [
            "-sG",
            "--noproxy",
            "*",
            "--data-urlencode",
            &format!("query={query}"),
            &format!("http://{address}/api/v1/{path}"),
        ];
        serde_json::from_slice::<Value>(&Command::new("curl").args(arguments).output().unwrap().stdout).ok()
    };
    let first = |query: &str| {
        wait_for(query, || {
            let answer = api("query", query)?;
            assert_eq!(answer["status"], "success", "{query}: {answer}");
            answer["data"]["result"].as_array()?.iter().find(|series| series["value"][1] != "NaN").cloned()
        })
    };
    let late = first("tidegate_rejected_rows_total == 1");
    assert_eq!(
        ["flow", "source", "reason"].map(|label| &late["metric"][label]),
        [FLOW, "e", "late"].map(|text| json!(text)).each_ref()
    );
    first("tidegate_watermark_seconds == 120");

    let dashboard: Value = serde_json::from_str(&read("grafana/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let queries = Vec::from_iter(targets.map(|target| {
        target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$flow", ".*")
            .replace("$instance", ".*")
    }));
    // No alert is due, so each is asked without its threshold.
    let rules = api("rules", "").unwrap()["data"]["groups"][0]["rules"].take();
    let measures = Vec::from_iter(
        rules
            .as_array()
            .unwrap()
            .iter()
            .map(|rule| rule["query"].as_str().unwrap().rsplitn(3, ' ').last().unwrap().to_owned()),
    );
    assert!(queries.len() >= 30 && measures.len() == 9);
    queries.iter().chain(&measures).for_each(|query| drop(first(query)));

    folder.append("e.csv", "1,1970-01-01 00:00:03\n");
    first("ALERTS{alertname='TidegateRejectingRows', alertstate='firing', reason='late'}");
}

#[test]
fn the_job_of_the_compose_file_counts_clicks_through_kafka() {
    let mut folder = Folder::new();
    folder.1.push(("KAFKA_SERVERS", KAFKA.address.clone().leak()));
    let server = Server::start(&folder, &format!("{DEPLOY}/job.sql"));
    server.wait_for_rows("SELECT COUNT(*) > 0 FROM per_page", json!([[true]]));
}
