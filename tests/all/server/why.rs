//! `EXPLAIN WHY` and `system.operators`: each reason for no output is named, and its advice works.

use std::sync::Mutex;
use std::sync::mpsc;

use serde_json::json;

use super::Server;
use crate::process::{Folder, wait_for};
use crate::servers::KAFKA;

const HOURLY: &str = "CREATE MATERIALIZED VIEW hourly AS SELECT COUNT(*) AS n FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end;";

fn events(options: &str) -> String {
    format!(
        "CREATE OR REPLACE TABLE e (v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' MINUTE) WITH ('format' = 'csv', {options});"
    )
}

fn followed(path: &str) -> String {
    format!("'connector' = 'filesystem', 'path' = '{path}', 'source.monitor-interval' = '5ms'")
}

fn wait_for_findings(server: &Server, flow: &str, parts: &[&str]) {
    let mut last = String::new();
    wait_for(parts[0], || {
        let said = server.sql(&format!("EXPLAIN WHY {flow}")).to_string();
        (said != last).then(|| println!("{said}"));
        last = said;
        parts.iter().all(|part| last.contains(part)).then_some(())
    })
}

#[test]
fn it_follows_a_flow_from_no_input_to_a_closed_window_and_a_late_row() {
    let folder = Folder::new();
    folder.write("in/_hidden.csv", "");
    let server = Server::start(&folder, "--state state --checkpoint-interval 10ms");
    server.sql(&format!("{}{HOURLY}", events(&followed("in"))));
    wait_for_findings(
        &server,
        "hourly",
        &["`e` has given no rows", "No file matches", "`e` has no watermark yet"],
    );
    folder.replace("in/a.csv", "1,2026-01-01 09:30:00\n1,2026-01-01 10:04:59\n");
    let waiting = [
        "The watermark of `e` is 2026-01-01 09:59:59, and that has been so since",
        "closes at 2026-01-01 10:00:00",
        "dated 2026-01-01 10:05:00 or later",
    ];
    wait_for_findings(&server, "hourly", &waiting);
    folder.append("in/a.csv", "1,2026-01-01 10:05:00\n1,2026-01-01 09:00:00\n");
    wait_for_findings(
        &server,
        "hourly",
        &["closes at 2026-01-01 11:00:00", "1 of 4 rows (25.0%) of `e` came late", "A WATERMARK delay of"],
    );
    assert_eq!(server.sql("SELECT * FROM hourly"), json!([[1]]));
    assert_eq!(
        server.sql("SELECT number, SPLIT_INDEX(operator, ' ', 0), inputs, rows_in, rows_out, next_due FROM system.operators WHERE number NOT IN (2, 3)"),
        json!([[1, "Scan", "", 0, 4, null], [4, "Aggregate", "3", 3, 1, "2026-01-01T11:00:00"], [5, "Write", "4", 1, 0, null]])
    );
    let beside = folder.piped("sql --state state --read-only --format csv", "EXPLAIN WHY hourly").stdout;
    assert!(
        ["as of its last commit", "2026-01-01 10:00:00", "1 window open", "came late"]
            .iter()
            .all(|part| beside.contains(part)),
        "{beside}"
    );
}

#[test]
fn it_names_the_silent_partition_and_its_advice_closes_the_window() {
    KAFKA.create("why", 2);
    KAFKA.send_lines("why", 0, "1,2026-01-01 09:30:00\n1,2026-01-01 11:30:00");
    KAFKA.send_lines("why", 1, "1,2026-01-01 09:10:00");
    let server = Server::start(&Folder::new(), "--checkpoint-interval 10ms");
    server.sql(&format!("{}{HOURLY}", events(&KAFKA.table("kafka", "why"))));
    wait_for_findings(
        &server,
        "hourly",
        &[
            "is 2026-01-01 09:05:00",
            "partition 1 holds it",
            "another is at 2026-01-01 11:25:00",
            "'scan.watermark.idle-timeout'",
        ],
    );
    assert_eq!(server.sql("SELECT * FROM hourly"), json!([]));
    server.sql(&events(&format!("{}, 'scan.watermark.idle-timeout' = '100ms'", KAFKA.table("kafka", "why"))));
    server.wait_for_rows("SELECT * FROM hourly", json!([[2]]));
}

#[test]
fn it_names_a_silent_source_a_filter_that_drops_all_and_a_file_that_is_not_rolled() {
    let folder = Folder::new();
    folder.write("a.csv", "1,2026-01-01 09:30:00\n");
    folder.write("b.csv", "1,2026-01-01 12:00:00\n");
    let server = Server::start(&folder, "--checkpoint-interval 10ms");
    server.sql(&format!(
        "{} {} CREATE VIEW e AS SELECT * FROM a UNION ALL SELECT * FROM b;
         CREATE MATERIALIZED VIEW visits AS SELECT COUNT(*) AS n FROM SESSION(TABLE e, DESCRIPTOR(ts), INTERVAL '10' MINUTE) GROUP BY window_start, window_end;
         CREATE TABLE out WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv') AS SELECT v FROM a WHERE v > 5",
        events("'connector' = 'filesystem', 'path' = 'a.csv'").replace("TABLE e", "TABLE a"),
        events(&followed("b.csv")).replace("TABLE e", "TABLE b"),
    ));
    wait_for_findings(
        &server,
        "visits",
        &[
            "`a` is not watched",
            "The watermark of `a`",
            "another source, which is at 2026-01-01 11:55:00",
            "closes at 2026-01-01 09:40:00",
        ],
    );
    wait_for_findings(
        &server,
        "out",
        &["v > 5", "has taken 1 row and given none", "takes up to 1m", "rollover-interval"],
    );
}

#[test]
fn a_failed_flow_is_logged_and_explained_and_restarts_once_it_is_mended() {
    let folder = Folder::new();
    folder.write("in/a.csv", "x,2026-01-01 09:30:00\n");
    let server = Server::start(&folder, "--checkpoint-interval 10ms");
    server.sql(&format!("{} CREATE MATERIALIZED VIEW copy AS SELECT v FROM e; CREATE MATERIALIZED VIEW later AS SELECT v FROM copy", events(&followed("in"))));
    wait_for_findings(&server, "copy", &["has failed", "a.csv, line 1", "RESTART FLOW `copy`"]);
    assert!(!server.sql("EXPLAIN WHY copy").to_string().contains("no rows"));
    wait_for_findings(&server, "later", &["flow `copy`, which is down"]);
    server.process.wait_until_it_says("error: flow `copy`");
    wait_for("the gauge", || (server.process.metric("tidegate_flow_up{") == 1.0).then_some(()));
    assert_eq!(server.get("/readyz", &[]).0, 200);
    folder.replace("in/a.csv", "7,2026-01-01 09:30:00\n");
    server.sql("RESTART FLOW copy");
    server.wait_for_rows("SELECT * FROM later", json!([[7]]));
}

#[test]
fn it_names_the_operator_that_takes_the_time_and_those_before_it_wait() -> tidegate::Result<()> {
    let (release, held) = mpsc::channel::<()>();
    let held = Mutex::new(held);
    // Each call takes a while, until the test is done.
    let slow = move |columns: &[tidegate::arrow::array::ArrayRef]| {
        _ = held.lock().unwrap().recv_timeout(std::time::Duration::from_millis(20));
        Ok(columns[0].clone())
    };
    let engine = tidegate::Engine::builder()
        .workers(2)
        .arrow_function("slow(BIGINT) RETURNS BIGINT", slow)
        .open_blocking()?;
    let script = "CREATE TABLE g (n BIGINT) WITH ('connector' = 'datagen', 'number-of-rows' = '1000000000');
        CREATE TABLE out WITH ('connector' = 'blackhole') AS SELECT slow(n) FROM (SELECT n FROM g UNION ALL SELECT n FROM g)";
    engine.execute(script).run()?;
    let findings = wait_for("the flow to fall behind", || {
        let rows = engine.query("EXPLAIN WHY out").run().unwrap().deserialize::<(String, String)>().unwrap();
        Some(format!("{rows:?}")).filter(|findings| findings.contains("has been behind on `g`"))
    });
    assert!(
        findings.contains("SLOW(n)\\\" is the busiest operator") && findings.contains("--workers"),
        "{findings}"
    );
    let waiting = engine
        .query("SELECT operator FROM system.operators WHERE backpressured_seconds > busy_seconds")
        .run()?;
    assert_eq!(
        waiting.deserialize::<(String,)>()?,
        ["Scan g", "Scan g", "Union all"].map(|name| (name.to_owned(),))
    );
    drop(release);
    engine.close()
}

#[test]
fn it_names_rows_from_the_future_a_line_with_no_end_and_a_view_that_gives_nothing() {
    let folder = Folder::new();
    folder.write("a.csv", "1,2999-01-01 09:30:00\n1,2026-01-01 09:30:00");
    let server = Server::start(&folder, "--checkpoint-interval 10ms");
    server.sql(&format!(
        "{}{HOURLY} CREATE MATERIALIZED VIEW later AS SELECT n FROM hourly",
        events(&followed("a.csv"))
    ));
    wait_for_findings(&server, "hourly", &["'watermark.max-future'", "The last line of a.csv is not whole"]);
    wait_for_findings(&server, "later", &["`hourly` has given no rows", "See EXPLAIN WHY `hourly`"]);
    folder.append("a.csv", "\n");
    wait_for_findings(&server, "hourly", &["2 rows in"]);
    assert!(!server.sql("EXPLAIN WHY hourly").to_string().contains("not whole"));
    server.assert_refuses("ALTER TABLE e SET ('watermark.max-future' = '1 d')", "CREATE OR REPLACE");
    server.assert_refuses("SET 'table.exec.state.tll' = '1 h'", "did you mean `table.exec.state.ttl`");
}
