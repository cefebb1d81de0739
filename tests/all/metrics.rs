//! `/metrics`, as Prometheus and the manual see it.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use crate::process::{Collected, Folder, Killed, http_get, wait_for};
use crate::servers::POSTGRES;

/// Its flow's name needs escaping in a label.
const JOB: &str = r#"
    CREATE TABLE e (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH (
      'connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'source.monitor-interval' = '1s');
    CREATE MATERIALIZED VIEW `a "b"} c` AS SELECT k, COUNT(*) AS n
      FROM TABLE(TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start, window_end, k;"#;
const ROWS: &str = "1,1970-01-01 00:00:01\n1,1970-01-01 00:02:00\n1,1970-01-01 00:00:02\n";

#[test]
fn the_manual_lists_exactly_the_metrics_that_are_served() {
    let folder = Folder::new();
    folder.write("e.csv", ROWS);
    let expiring = "SET 'table.exec.state.ttl' = '1 h'; CREATE TABLE t (k INT); CREATE MATERIALIZED VIEW d AS SELECT DISTINCT k FROM t;";
    folder.write("dim.csv", "1\n");
    let lookup = "CREATE TABLE dim (k INT) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');
        CREATE INDEX i ON dim (k); DROP INDEX i; VACUUM INDEX i; CREATE INDEX i ON dim (k); CREATE TABLE asked (k INT, seen AS PROCTIME());
        CREATE MATERIALIZED VIEW found AS SELECT d.k FROM asked a JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k;";
    POSTGRES.run("CREATE TABLE metered (k INT)");
    let sink = format!("CREATE TABLE metered WITH ({}) AS SELECT k FROM asked;", POSTGRES.table("metered"));
    let job = folder.spawn(&format!("{lookup} {sink} {expiring} RESET 'table.exec.state.ttl'; {JOB}"), "");
    job.wait_for_metric("tidegate_rejected_rows_total", 1.0);
    assert_eq!(
        [
            job.metric("tidegate_rows_in_total"),
            job.metric("tidegate_rows_out_total"),
            job.metric("tidegate_watermark_seconds")
        ],
        [3.0, 1.0, 120.0]
    );

    let page = http_get(&job.address(), "/metrics").unwrap();
    let served = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")).map(str::to_owned).collect();
    let listed = include_str!("../../docs/metrics.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
    let listed = listed.map(|(name, rest)| format!("{name} {}", rest.split(' ').next().unwrap())).collect();
    assert_eq!(crate::process::sorted(served), crate::process::sorted(listed));
    assert!(http_get(&job.address(), "/other").unwrap().contains(" 404 "));
}

#[test]
fn prometheus_scrapes_a_job_with_the_configuration_in_deploy() {
    let folder = Folder::new();
    folder.write("e.csv", ROWS);
    let job = folder.spawn(JOB, "");
    folder.write(
        "prometheus.yml",
        include_str!("../../deploy/prometheus.yml")
            .replace("127.0.0.1:9464", &job.address())
            .replace("15s", "100ms"),
    );
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        &format!("--web.listen-address={address}"),
    ]);
    let mut server = Killed(
        server
            .current_dir(folder.path(""))
            .stderr(Stdio::piped())
            .spawn()
            .expect("prometheus is on the PATH; `make test` sees to that"),
    );
    let log = Collected::from(server.0.stderr.take().unwrap());

    let series = wait_for("a scrape", || {
        assert!(server.0.try_wait().unwrap().is_none(), "{}", log.so_far());
        let response = http_get(&address, "/api/v1/query?query=tidegate_rejected_rows_total")?;
        let answer: serde_json::Value = serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()?;
        answer["data"]["result"].get(0).filter(|series| series["value"][1] == "1").cloned()
    });
    assert_eq!(
        ["flow", "source", "reason"].map(|label| series["metric"][label].as_str()),
        [Some("a \"b\"} c"), Some("e"), Some("late")]
    );
}
