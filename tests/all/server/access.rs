//! Who may connect, with how much, and which files they reach.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::json;

use super::Server;
use crate::process::{Ended, Folder};
use crate::servers::{PASSWORD, certified_folder};

const CREATE: [&str; 4] = ["-H", "Content-Type: application/sql", "-d", "CREATE TABLE t (n INT)"];

fn files(path: &str) -> String {
    format!(
        "CREATE OR REPLACE TABLE f (n STRING) WITH ('connector' = 'filesystem', 'path' = '{path}', 'format' = 'raw');"
    )
}

#[test]
fn an_address_that_other_machines_reach_needs_a_password() {
    let mut folder = Folder::new();
    for flags in ["--listen 0.0.0.0:0", "--pg-listen 0.0.0.0:0", "--listen [::]:0"] {
        folder.tidegate(&format!("serve {flags}")).assert_says(2, &["needs a password"]);
    }
    folder.write("empty", "\n");
    folder.tidegate("serve --password-file empty").assert_says(2, &["empty must hold"]);
    folder.tidegate("serve --tls-cert empty --tls-key empty").assert_says(2, &["empty must be a PEM file"]);
    folder.1.push(("TIDEGATE_PASSWORD", ""));
    folder.tidegate("serve").assert_says(2, &["TIDEGATE_PASSWORD must hold"]);
}

#[test]
fn a_wrong_password_is_refused_on_both_ports() {
    let folder = Folder::new();
    folder.write("password", format!("{PASSWORD}\n"));
    let mut server = Server::start(&folder, "--password-file password");
    for (password, part) in [(None, "no password supplied"), (Some("open-sesam"), "the password is wrong")] {
        server.password = password;
        server.psql(&["CREATE TABLE t (n INT)"]).assert_says(2, &[part]);
        assert_eq!(server.get("/v1/sql", &CREATE).0, 401);
        let statuses = ["/metrics", "/page/status", "/v1/tables/t/changes", "/healthz", "/readyz", "/"]
            .map(|path| server.get(path, &[]).0);
        assert_eq!(statuses, [401, 401, 401, 200, 200, 200]);
    }
    // A query in place of the proof.
    let mut session = TcpStream::connect(("127.0.0.1", server.pg_port)).unwrap();
    let (startup, query) = (
        super::postgres::message(0, b"\0\x03\0\0user\0ann\0\0"),
        super::postgres::message(b'Q', b"CREATE TABLE t (n INT)\0"),
    );
    session.write_all(&[&startup[1..], &query].concat()).unwrap();
    drop(session.read_to_end(&mut Vec::new()));

    server.password = Some(PASSWORD);
    assert_eq!((server.sql("SHOW TABLES"), server.psql(&["SELECT 7"]).lines()), (json!([]), vec!["7"]));
    assert!(
        server
            .get("/metrics", &[])
            .1
            .contains("refusals_total{protocol=\"postgres\",reason=\"password\"} 1\n")
    );
    let connect = |target: &str| {
        Ended::from(
            server
                .psql_command(&["SELECT current_schema(), current_setting('statement_timeout')"])
                .args(["-d", target])
                .output()
                .unwrap(),
        )
    };
    server.sql("CREATE SCHEMA x");
    assert_eq!(
        connect("dbname=tidegate options='-c search_path=x --statement-timeout=90s'").lines(),
        ["x|90s"]
    );
    connect("nosuch").assert_says(2, &["there is no catalog `nosuch`"]);
    connect("dbname=tidegate options='-c search_path=y'").assert_says(2, &["there is no schema `y`"]);
    server.assert_refuses(&files("password"), "the server's own");
    assert!(!server.process.stop_with(Signal::TERM).stderr.contains("sesam"));
}

#[test]
fn with_a_certificate_both_ports_take_only_tls() {
    let keys = certified_folder();
    let (certificate, mut folder) = (keys.join("server.crt").display().to_string(), Folder::new());
    folder.1.push(("TIDEGATE_PASSWORD", PASSWORD));
    let flags = format!("--tls-cert {certificate} --tls-key {}", keys.join("server.key").display());
    let mut server = Server { password: Some(PASSWORD), ..Server::start(&folder, &flags) };
    let psql = |mode| {
        Ended::from(
            server
                .psql_command(&["SELECT 7"])
                .env("PGSSLMODE", mode)
                .env("PGSSLROOTCERT", &certificate)
                .output()
                .unwrap(),
        )
    };
    assert_eq!(psql("verify-full").lines(), ["7"]);
    psql("disable").assert_says(2, &["only TLS"]);
    assert_eq!(server.get("/metrics", &["--cacert", &certificate]).0, 200);
    server.url = server.url.replace("https", "http");
    assert_eq!(server.get("/metrics", &[]).0, 0);
    std::fs::remove_dir_all(keys).unwrap();
}

#[test]
fn what_a_page_of_another_site_can_send_runs_nothing() {
    let server = Server::start(&Folder::new(), "");
    for header in [
        "Origin: http://shop.example",
        "Origin: null",
        "Origin: http://127.0.0.1:1",
        "Sec-Fetch-Site: same-site",
        "Host: shop.example",
        "Host: 127.0.0.1.shop.example",
    ] {
        assert_eq!(server.get("/v1/sql", &[&CREATE[..], &["-H", header]].concat()).0, 403, "{header}");
    }
    for kind in ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/sql"] {
        assert_eq!(server.post("/v1/sql", kind, CREATE[3]).0, 415);
    }
    let on_other_port = Server { url: format!("http://127.0.0.1:{}", server.pg_port), ..server };
    assert_eq!(on_other_port.get("/", &CREATE).0, 0);
    let server = Server { url: format!("http://{}", on_other_port.process.address()), ..on_other_port };
    assert_eq!(server.sql("SHOW TABLES"), json!([]));
    assert_eq!(
        server.get("/v1/sql", &[&CREATE[..], &["-H", &format!("Origin: {}", server.url)]].concat()).0,
        200
    );
}

#[test]
fn a_request_past_the_size_limit_is_refused() {
    let server = Server::start(&Folder::new(), "--max-request-size 1KiB");
    let [fits, large] = [900, 1100].map(|length| format!("SELECT CHAR_LENGTH('{}')", "x".repeat(length)));
    assert_eq!((server.sql(&fits), server.psql(&[&fits]).lines()), (json!([[900]]), vec!["900"]));
    server.assert_refuses(&large, "--max-request-size");
    assert_eq!(
        server.get("/v1/sql", &[CREATE[0], CREATE[1], "-H", "Transfer-Encoding: chunked", "-d", &large]).0,
        413
    );
    server.psql(&[&large]).assert_says(2, &["--max-request-size"]);
}

#[test]
fn tables_reach_only_the_allowed_folders() {
    let (folder, elsewhere) = (Folder::new(), Folder::new());
    folder.write("in/a.txt", "mine\n");
    folder.write("linked/a.txt", "mine\n");
    elsewhere.write("a.txt", "theirs\n");
    for (target, link) in [("", "door"), ("a.txt", "linked/b.txt"), ("new", "dangling")] {
        symlink(elsewhere.path(target), folder.path(link)).unwrap();
    }
    symlink("loop", folder.path("loop")).unwrap();
    symlink("missing/../far-loop", folder.path("far-loop")).unwrap();
    let outside = elsewhere.path("").display().to_string();
    let sibling = format!("in/../../{}", elsewhere.path("").file_name().unwrap().display());
    folder.run(&format!("CREATE TABLE old WITH ('connector' = 'filesystem', 'path' = '{outside}out', 'format' = 'csv') AS SELECT 1"), "--state state").assert_says(0, &[]);

    let server = Server::start(&folder, "--state state");
    assert_eq!(server.sql(&format!("{} SELECT * FROM f", files("in/*.txt"))), json!([["mine"]]));
    for path in [&outside, &sibling, "door", "door/*.txt", "dangling/x"] {
        server.assert_refuses(&files(path), "--allow-folder");
    }
    let kafka = |property| {
        format!(
            "CREATE TABLE k (n INT) WITH ('connector' = 'kafka', 'topic' = 't', 'format' = 'csv', 'properties.bootstrap.servers' = '127.0.0.1:1', 'properties.{property}' = '{outside}a.txt')"
        )
    };
    for (script, part) in [
        (format!("{} SELECT * FROM f", files("linked")), "linked/b.txt is outside"),
        (format!("{} CREATE INDEX i ON f (n)", files("linked")), "linked/b.txt is outside"),
        (format!("{} SELECT * FROM f", files("stat*")), "the server's own"),
        (files("state/db"), "the server's own"),
        (files("state/made/../../in"), "a missing folder"),
        (files("loop"), "a loop of links"),
        (files("far-loop"), "a loop of links"),
        (files("-"), "standard input"),
        ("CREATE TABLE guessed WITH ('connector' = 'filesystem', 'path' = 'door', 'format' = 'csv')".to_owned(), "--allow-folder"),
        ("CREATE TABLE out WITH ('connector' = 'filesystem', 'path' = 'door/new', 'format' = 'csv') AS SELECT 1".to_owned(), "--allow-folder"),
        ("SELECT * FROM old".to_owned(), "--allow-folder"),
        (kafka("ssl.ca.location"), "--allow-folder"),
        (kafka("plugin.library.paths"), "plugin.library.paths"),
        (format!("CREATE TABLE p (n INT) WITH ('connector' = 'jdbc', 'table-name' = 'p', 'url' = 'jdbc:postgresql://127.0.0.1:1/d?sslkey={outside}a.txt')"), "--allow-folder"),
    ] {
        server.assert_refuses(&script, part);
    }
    assert_eq!(server.sql("SELECT state FROM system.flows"), json!([["failed"]]));
    assert!(!elsewhere.path("new").exists());
    server.process.stop_with(Signal::TERM);

    let server = Server::start(&folder, &format!("--state state --allow-folder {outside}"));
    assert_eq!(server.sql(&format!("{} SELECT * FROM f", files("door/*.txt"))), json!([["theirs"]]));
    assert_eq!(server.sql("SELECT state FROM system.flows"), json!([["running"]]));
    server.assert_refuses(&files("in"), "--allow-folder");
}
