//! PostgreSQL's protocol. `tests/with_psycopg.py` has every type, in text and in binary.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt};
use rustix::process::{Pid, Signal, kill_process};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls};

use super::{Server, TOTALS, follow};
use crate::process::{Folder, for_seeds, wait_for};

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// A session that is ready for its first query.
pub fn raw_session(server: &Server) -> TcpStream {
    let (mut stream, mut seen) = (TcpStream::connect(("127.0.0.1", server.pg_port)).unwrap(), Vec::new());
    stream.write_all(&message(0, b"\0\x03\0\0user\0ann\0\0")[1..]).unwrap();
    while !seen.ends_with(&message(b'Z', b"I")) {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    stream
}

async fn connect(server: &Server) -> Client {
    let (client, connection) =
        tokio_postgres::connect(&format!("host=127.0.0.1 port={} user=ann", server.pg_port), NoTls)
            .await
            .unwrap();
    tokio::spawn(connection);
    client
}

#[test]
fn psql_creates_a_view_inserts_queries_and_describes() {
    let server = Server::start(&Folder::new(), "");
    let session = server.psql(&[
        TOTALS,
        "INSERT INTO t VALUES ('a;b', 1), ('a;b', 2), ('c', NULL)",
        "SELECT * FROM totals ORDER BY k",
        "CREATE TABLE pg_own (version INT); EXECUTE STATEMENT SET BEGIN INSERT INTO pg_own SELECT CAST(CASE WHEN v > 1 THEN 1 END AS INT) FROM t; END; SELECT COUNT(version) FROM pg_own",
        r"COPY (SELECT E'a\tb\\', CAST(NULL AS INT)) TO STDOUT",
    ]);
    let expected = [
        "CREATE TABLE",
        "CREATE MATERIALIZED VIEW",
        "INSERT 0 3",
        "a;b|3",
        "c|",
        "CREATE TABLE",
        "CREATE FLOW",
        "1",
        "a\\tb\\\\\t\\N",
    ];
    assert_eq!(session.lines(), expected);
    session.assert_says(0, &["WARNING:  flow `totals` keeps"]);
    let described = server.psql(&["DROP TABLE pg_own CASCADE", r"\dt", r"\dv", r"\d t"]);
    assert_eq!(
        described.lines()[1..],
        ["public|t|table|tidegate", "public|totals|view|tidegate", "k|text||not null|", "v|bigint|||"]
    );
    server.psql(&[r"\d", r"\d+", r"\d+ t", r"\d+ totals", r"\dn", r"\l", r"\du", r"\df"]).assert_says(0, &[]);
    server
        .psql(&["SELECT 1;\nSELECT 'é', nope FROM t"])
        .assert_says(1, &["LINE 2: SELECT 'é', nope FROM t\n                    ^"]);
}

#[test]
fn the_catalogs_session_reads_no_rows_and_writes_no_files() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    server.psql(&[TOTALS, "CREATE SCHEMA other; CREATE TABLE other.u (n INT)"]).assert_says(0, &[]);
    assert_eq!(
        server
            .psql(&["SET search_path TO other", "SELECT COUNT(*) FROM u", "SHOW search_path", r"\dt other.*"])
            .lines(),
        ["SET", "0", "other", "other|u|table|tidegate"]
    );
    let deep = format!("SELECT 1{} FROM pg_class", " + 1".repeat(5000));
    let casts = format!("SELECT {}1{} FROM pg_class", "CAST(".repeat(99), " AS INT)".repeat(99));
    for (sql, part) in [
        ("SELECT * FROM t, pg_class", "ask each apart"),
        ("COPY (SELECT * FROM pg_class) TO 'out.csv'", "TO STDOUT"),
        ("SELECT * INTO copied FROM pg_class", "not supported"),
        ("CREATE EXTERNAL TABLE pg_x STORED AS CSV LOCATION 'x'", "expected"),
        (&deep, "too deeply"),
        (&casts, "too deeply"),
    ] {
        server.psql(&[sql]).assert_says(1, &[part]);
    }
    assert!(!folder.path("out.csv").exists());
}

#[test]
fn psql_subscribes_and_ctrl_c_ends_that() {
    let server = Server::start(&Folder::new(), "");
    server.psql(&[TOTALS]).assert_says(0, &[]);
    let psql = server.psql_command(&["COPY (SUBSCRIBE TO totals WITH BACKFILL) TO STDOUT"]);
    let mut unbuffered = Command::new("stdbuf");
    unbuffered.args(["-oL", "psql"]).args(psql.get_args());
    let (mut psql, output) = follow(unbuffered);
    for (value, line) in [(1, "\t+I\ta\t1\n"), (2, "\t+U\ta\t3\n")] {
        server.sql(&format!("INSERT INTO t VALUES ('a', {value})"));
        wait_for(line, || {
            Some(output.so_far()).filter(|text| text.contains(line) && text.ends_with("\tcommit\t\\N\t\\N\n"))
        });
    }
    kill_process(Pid::from_child(&psql.0), Signal::INT).unwrap();
    let mut said = String::new();
    psql.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert!(said.contains("was cancelled"), "{said}");
}

#[tokio::test]
async fn a_driver_is_told_the_types_of_parameters_and_columns() -> Result<(), tokio_postgres::Error> {
    let server = Server::start(&Folder::new(), "");
    let mut client = connect(&server).await;
    client.batch_execute("CREATE TABLE t (id INT PRIMARY KEY, name STRING, seen TIMESTAMP_LTZ(3))").await?;
    for (sql, types) in [
        ("INSERT INTO t (seen, id) VALUES ($1, $2)", &[Type::TIMESTAMPTZ, Type::INT4][..]),
        ("UPDATE t SET seen = $2 WHERE id IN ($1, 7)", &[Type::INT4, Type::TIMESTAMPTZ]),
        (
            "SELECT $1, $2::DOUBLE FROM t WHERE id > $3 LIMIT $4",
            &[Type::TEXT, Type::FLOAT8, Type::INT4, Type::INT8],
        ),
        ("SELECT relname FROM pg_catalog.pg_class WHERE relnatts = $1", &[Type::INT2]),
    ] {
        assert_eq!(client.prepare(sql).await?.params(), types, "{sql}");
    }
    let (insert, seen) = (
        client.prepare("INSERT INTO t VALUES ($1, $2, $3)").await?,
        SystemTime::UNIX_EPOCH + Duration::from_millis(1500),
    );
    for id in 0..5 {
        assert_eq!(client.execute(&insert, &[&id, &"O'Neill", &seen]).await?, 1);
    }
    let select = client.prepare("SELECT * FROM t WHERE id >= $1 ORDER BY id").await?;
    let row = client.query_one(&select, &[&4]).await?;
    assert_eq!((row.get("id"), row.get("name"), row.get("seen")), (4, "O'Neill", seen));

    let transaction = client.transaction().await?;
    let portal = transaction.bind(&select, &[&0]).await?;
    for expected in [&[0, 1][..], &[2, 3], &[4], &[]] {
        assert_eq!(
            Vec::from_iter(
                transaction.query_portal(&portal, 2).await?.iter().map(|row| row.get::<_, i32>(0))
            ),
            expected
        );
    }
    assert_eq!(transaction.execute("DELETE FROM t WHERE id < $1", &[&2]).await?, 2);
    assert_eq!(transaction.rollback().await.unwrap_err().code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));

    client.batch_execute("DROP TABLE t; CREATE TABLE t (id INT, name DOUBLE, seen INT)").await?;
    assert!(
        client
            .query(&select, &[&0])
            .await
            .unwrap_err()
            .as_db_error()
            .unwrap()
            .message()
            .contains("prepare it again")
    );
    Ok(())
}

#[tokio::test]
async fn a_cancel_a_timeout_a_hang_up_and_the_servers_end_each_stop_a_query()
-> Result<(), tokio_postgres::Error> {
    let server = Server::start(&Folder::new(), "");
    let client = connect(&server).await;
    client
        .batch_execute("CREATE TABLE g (n INT) WITH ('connector' = 'datagen', 'rows-per-second' = '100')")
        .await?;
    let mut rows = Box::pin(client.query_raw("SELECT n FROM g", [0; 0]).await?);
    rows.next().await.unwrap()?;
    client.cancel_token().cancel_query(NoTls).await?;
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    let timed_out = client.batch_execute("SET statement_timeout = '20ms'; SELECT n FROM g").await;
    assert_eq!(timed_out.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    client.batch_execute("RESET statement_timeout; CREATE TABLE quiet (n INT)").await?;

    let mut other = raw_session(&server);
    other.write_all(&message(b'Q', b"SUBSCRIBE quiet\0")).unwrap();
    other.read_exact(&mut [0]).unwrap();
    drop(other);
    wait_for("the hang-up", || {
        (server.process.metric("tidegate_server_connections{protocol=\"postgres\"}") == 1.0).then_some(())
    });

    let mut rows = Box::pin(client.query_raw("SUBSCRIBE quiet WITH BACKFILL", [0; 0]).await?);
    assert_eq!(rows.next().await.unwrap()?.get::<_, &str>("op"), "commit");
    server.process.stop_with(Signal::TERM).assert_says(0, &[]);
    assert_eq!(rows.next().await.unwrap().unwrap_err().code(), Some(&SqlState::ADMIN_SHUTDOWN));
    Ok(())
}

#[test]
fn damaged_messages_end_at_most_their_own_session() {
    let server = Server::start(&Folder::new(), "");
    let round = [
        message(b'P', b"\0SELECT $1\0\0\x01\0\0\x06\xa4"),
        message(b'B', b"\0\0\0\x01\0\x01\0\x01\0\0\0\x0a\0\x01\0\0\0\0\0\0\0\x07\0\0"),
        message(b'D', b"P\0"),
        message(b'E', b"\0\0\0\0\0"),
        message(b'S', b""),
        message(b'X', b""),
    ]
    .concat();
    let reply = |mut session: TcpStream, bytes: &[u8]| {
        let mut reply = Vec::new();
        session.write_all(bytes).unwrap();
        drop(session.shutdown(std::net::Shutdown::Write).and_then(|()| session.read_to_end(&mut reply)));
        reply
    };
    let mut folder = Folder::new();
    folder.1.push(("TIDEGATE_PASSWORD", "secret"));
    let locked = Server::start(&folder, "");
    let greeting = [
        &message(0, b"\0\x03\0\0user\0ann\0\0")[1..],
        &message(b'p', b"SCRAM-SHA-256\0\0\0\0\x0an,,n=,r=ab"),
        &message(b'p', b"c=biws,r=ab,p=AAAA"),
    ]
    .concat();
    for_seeds(300, |mut random| {
        let mut damaged = |bytes: &[u8]| {
            let mut bytes = bytes.to_vec();
            for _ in 0..random.u8(1..3) {
                let (place, any) = (random.usize(..bytes.len()), random.u8(..));
                bytes[place] = random.choice([0, 1, 0x7f, 0xff, any]).unwrap();
            }
            bytes
        };
        reply(raw_session(&server), &damaged(&round));
        let answer = reply(TcpStream::connect(("127.0.0.1", locked.pg_port)).unwrap(), &damaged(&greeting));
        assert!(!answer.windows(6).any(|part| part == message(b'Z', b"I")));
    });
    locked.process.stop_with(Signal::TERM).assert_says(0, &[]);
    let seven = message(b'D', b"\0\x01\0\0\0\x017");
    assert!(reply(raw_session(&server), &round).windows(seven.len()).any(|part| part == seven));
    server.process.stop_with(Signal::TERM).assert_says(0, &[]);
}

#[test]
fn a_query_that_computes_without_a_pause_freezes_no_other_session() {
    let server = Server::start(&Folder::new(), "--workers 1");
    server.sql("CREATE TABLE g (a INT) WITH ('connector' = 'datagen', 'number-of-rows' = '200000', 'fields.a.min' = '0', 'fields.a.max' = '9');
        CREATE MATERIALIZED VIEW n AS SELECT a FROM g; SELECT COUNT(*) FROM n");
    let mut session = raw_session(&server);
    session.write_all(&message(b'Q', b"SELECT COUNT(*) FROM n a, n b WHERE a.a + b.a = -1\0")).unwrap();
    server.process.wait_for_metric("tidegate_server_statements_total{protocol=\"postgres\"", 1.0);
    for _ in 0..10 {
        assert_eq!(server.psql(&["SELECT COUNT(*) FROM n"]).lines(), ["200000"]);
    }
    session.set_nonblocking(true).unwrap();
    assert!(session.read(&mut [0]).is_err());
}
