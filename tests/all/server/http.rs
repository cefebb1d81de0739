//! The HTTP API, and the server's life.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Server, TOTALS, follow};
use crate::process::{Collected, Folder, wait_for};

const LINES: &str = "application/x-ndjson";

fn lines(output: &Collected, count: usize) -> Vec<Value> {
    let text = wait_for("the changes", || Some(output.so_far()).filter(|text| text.lines().count() >= count));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_script_gives_each_result_and_stops_at_its_first_error() {
    let server = Server::start(&Folder::new(), "");
    let script = format!(
        "{TOTALS} INSERT INTO t VALUES ('a', 1), ('a', 2);\nSELECT * FROM totals; SELECT nope FROM t; DROP TABLE t CASCADE"
    );
    let (status, reply) = server.post("/v1/sql", "application/sql", script);
    let columns = json!([{"name": "k", "type": "STRING"}, {"name": "total", "type": "BIGINT"}]);
    assert_eq!(
        reply["results"],
        json!([{}, {}, {"changed_rows": 2}, {"columns": columns, "rows": [["a", 3]], "truncated": false}])
    );
    assert_eq!((status, &reply["error"]["line"], &reply["error"]["column"]), (400, &json!(2), &json!(30)));
    assert!(reply["notices"][0].as_str().unwrap().contains("without bound"), "{reply}");

    let ask = |request: Value| {
        server.post("/v1/sql", "application/json", request.to_string()).1["results"][0].clone()
    };
    let text = "'; DROP TABLE t; --";
    assert_eq!(
        ask(json!({"sql": "SELECT $1, $2 + 1, $3 IS NULL", "params": [text, 41, null]}))["rows"],
        json!([[text, 42, true]])
    );
    for (most, truncated) in [(1, true), (2, false)] {
        let result = ask(json!({"sql": "SELECT v FROM t", "max_rows": most}));
        assert_eq!(
            (result["rows"].as_array().unwrap().len(), &result["truncated"]),
            (most, &json!(truncated))
        );
    }
    server.assert_refuses("SUBSCRIBE totals", "/changes");
    server.assert_refuses("CREATE TABLE g (n INT) WITH ('connector' = 'datagen'); SELECT * FROM g", "no end");
    for (kind, body, status) in [
        ("application/json", &b"{\"query\": 1}"[..], 400),
        ("application/sql", b"SELECT '\xff'", 400),
        ("text/csv", b"", 415),
    ] {
        assert_eq!(server.post("/v1/sql", kind, body).0, status);
    }
}

#[test]
fn an_append_is_whole_or_nothing_and_survives_a_kill_and_a_retry() {
    let folder = Folder::new();
    folder.write("job.sql", TOTALS);
    let server = Server::start(&folder, "job.sql --state state");
    for (body, part) in [
        (&b"{\"k\":\"a\",\"v\":1}\n\n{\"k\":\"a\",\"v\":\"x\"}"[..], "line 3: column `v`"),
        (b"{\"k\":\"a\",\"v\":1}\n{\"k\":", "line 2"),
        (b"[\n{\"k\":\"a\",\"v\":1},\n{\"k\":\"a\",\"v\":1.5}\n]", "line 3: column `v`"),
        (b"{\"k\":\"\xff\"}", "UTF-8"),
        (b"{\"v\":1}", "NULL"),
    ] {
        let (status, reply) = server.post("/v1/tables/t/rows", LINES, body);
        assert!(status == 422 && reply["error"]["message"].as_str().unwrap().contains(part), "{reply}");
    }
    for path in [
        "/v1/tables/totals/rows",
        "/v1/tables/none/rows",
        "/v1/tables/t/rows?producer=p",
        "/v1/tables/t;DROP/rows",
    ] {
        assert_eq!(server.post(path, LINES, "{\"k\":\"a\"}").0, 400, "{path}");
    }
    let append = |server: &Server, written: u8| {
        let (_, reply) = server.post(
            "/v1/tables/T/rows?producer=p&sequence=1",
            LINES,
            "\u{feff}{\"k\":\"a\",\"V\":1}\r\n{\"k\":\"a\",\"v\":2}",
        );
        assert_eq!(reply["rows"], written, "{reply}");
        let query = json!({"sql": "SELECT * FROM totals", "after": reply["epoch"]}).to_string();
        assert_eq!(
            server.post("/v1/sql", "application/json", query).1["results"][0]["rows"],
            json!([["a", 3]])
        );
    };
    append(&server, 2);
    server.process.stop_with(Signal::KILL);
    let server = Server::start(&folder, "--state state");
    assert_eq!(server.sql("SELECT COUNT(*) FROM t"), json!([[2]]));
    append(&server, 0);
    server.process.stop_with(Signal::TERM).assert_says(0, &["stopped"]);
}

#[test]
fn a_change_stream_resumes_after_a_commit_and_ends_with_its_reason() {
    let server = Server::start(&Folder::new(), "");
    server.sql(&format!("{TOTALS} INSERT INTO t VALUES ('a', 1); SELECT * FROM totals"));
    let (_curl, whole) = follow(server.curl("/v1/tables/totals/changes?backfill=true", &[]));
    let first = lines(&whole, 2);
    assert_eq!((&first[0]["row"], &first[1]["op"]), (&json!({"k": "a", "total": 1}), &json!("commit")));
    server.sql("INSERT INTO t VALUES ('a', 2)");
    let all = lines(&whole, 5);
    assert_eq!(
        Vec::from_iter(all.iter().map(|line| line["op"].as_str().unwrap())),
        ["+I", "commit", "-U", "+U", "commit"]
    );
    let (_curl, resumed) =
        follow(server.curl(&format!("/v1/tables/totals/changes?after={}", first[1]["epoch"]), &[]));
    assert_eq!(lines(&resumed, 3), all[2..]);
    assert_eq!(server.get("/v1/tables/totals/changes?after=999999", &[]).0, 410);
    server.sql("DROP MATERIALIZED VIEW totals");
    assert_eq!(lines(&whole, 6)[5]["error"]["kind"], "gone");
}

#[test]
fn clients_that_stall_hold_up_no_flow_no_statement_and_no_exit() {
    let server = Server::start(&Folder::new(), "--workers 2");
    server.sql(
        "CREATE TABLE g (n BIGINT, text STRING) WITH ('connector' = 'datagen', 'number-of-rows' = '3000', 'fields.text.length' = '10000');
         CREATE MATERIALIZED VIEW big AS SELECT * FROM g; SELECT COUNT(*) FROM big",
    );
    let connect = |address: &str, bytes: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let http = &server.process.address();
    let mut follower =
        connect(http, b"GET /v1/tables/big/changes?backfill=true HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let _halves = [
        connect(http, b"GET /metr"),
        connect(http, b"POST /v1/sql HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/sql\r\nContent-Length: 99\r\n\r\nSEL"),
    ];
    let mut readers =
        ["SELECT * FROM big", "SELECT * FROM big", "SELECT * FROM g", "SUBSCRIBE big WITH BACKFILL"].map(
            |query| {
                let mut session = super::postgres::raw_session(&server);
                session.write_all(&super::postgres::message(b'Q', format!("{query}\0").as_bytes())).unwrap();
                session
            },
        );
    readers.iter_mut().chain([&mut follower]).for_each(|stream| stream.read_exact(&mut [0; 20_000]).unwrap());

    assert_eq!(
        server.sql(&format!("{TOTALS} INSERT INTO t VALUES ('a', 1); SELECT * FROM totals")),
        json!([["a", 1]])
    );
    assert_eq!(server.sql("SELECT COUNT(n) FROM big"), json!([[3000]]));
    server.sql("DROP TABLE g CASCADE");
    server.process.stop_with(Signal::TERM).assert_says(0, &["stopped"]);
}

#[test]
fn it_is_ready_only_once_its_script_has_run_and_a_bad_script_ends_it() {
    let folder = Folder::new();
    folder.write("job.sql", "CREATE TABLE g (n INT) WITH ('connector' = 'datagen', 'number-of-rows' = '9999', 'rows-per-second' = '1'); SELECT SUM(n) FROM g");
    let process = folder.start("serve job.sql --listen 127.0.0.1:0 --pg-listen 127.0.0.1:0");
    let server = Server { url: format!("http://{}", process.address()), process, pg_port: 0, password: None };
    assert_eq!([server.get("/healthz", &[]).0, server.get("/readyz", &[]).0], [200, 503]);
    folder
        .tidegate(&format!("serve --listen {}", server.process.address()))
        .assert_says(1, &["give --listen another address"]);
    server.process.stop_with(Signal::INT).assert_says(0, &[]);
    folder.write("job.sql", "SELECT 1;\nSELECT * FROM nowhere");
    folder
        .tidegate("serve job.sql --listen 127.0.0.1:0 --pg-listen 127.0.0.1:0")
        .assert_says(1, &["job.sql, line 2", "nowhere"]);
}

#[test]
fn every_route_of_the_openapi_document_is_served() {
    let server = Server::start(&Folder::new(), "");
    let document: Value = serde_json::from_str(&server.get("/openapi.json", &[]).1).unwrap();
    let paths = document["paths"].as_object().unwrap();
    for (path, methods) in paths {
        let method = methods.as_object().unwrap().keys().next().unwrap().to_uppercase();
        let status = |method| server.get(&path.replace("{name}", "t"), &["-X", method]).0;
        assert!(![404, 405].contains(&status(&method)) && status("PUT") == 405, "{path}");
    }
    assert_eq!((paths.len(), server.get("/v1/other", &[]).0), (6, 404));
}

#[test]
fn a_script_with_writes_runs_to_its_end_after_its_client_has_gone() {
    let server = Server::start(&Folder::new(), "");
    server.sql(TOTALS);
    let script = "INSERT INTO t VALUES ('a', 1);".repeat(200);
    let client = follow(server.curl("/v1/sql", &["-H", "Content-Type: application/sql", "-d", &script]));
    server.wait_for_rows("SELECT COUNT(*) > 0 FROM t", json!([[true]]));
    drop(client);
    server.wait_for_rows("SELECT COUNT(*) FROM t", json!([[200]]));
}

#[test]
fn a_delete_sees_the_results_of_its_sessions_writes() {
    let server = Server::start(&Folder::new(), "");
    let script = "CREATE TABLE p (k BIGINT); INSERT INTO p VALUES (49999), (60000);
        CREATE TABLE g (k BIGINT) WITH ('connector' = 'datagen', 'fields.k.kind' = 'sequence', 'fields.k.start' = '0', 'fields.k.end' = '50000');
        CREATE MATERIALIZED VIEW kept AS SELECT k FROM g; DELETE FROM p WHERE k NOT IN (SELECT k FROM kept); SELECT * FROM p";
    assert_eq!(server.sql(script), json!([[49999]]));
}

#[test]
fn sql_that_is_too_long_or_too_deep_is_refused() {
    let server = Server::start(&Folder::new(), "");
    server.assert_refuses(&format!("SELECT 1{}", " ".repeat(1 << 20)), "over 1 MiB");
    let ones = "+1".repeat(9000);
    for part in [format!("+(VALUES(1),(1)){ones}"), format!("+(VALUES(1{ones}),(1))")] {
        server.assert_refuses(&format!("SELECT 1{}", part.repeat(3)), "words and symbols");
    }
}
