//! Kafka, on a real broker.

mod changelogs;
mod kills;
mod sink;
mod source;
mod wal;

use rustix::process::Signal;

use crate::process::Folder;
use crate::servers::{KAFKA, PASSWORD, free_port};

const BOUNDED: &str = "'scan.bounded.mode' = 'latest-offset'";

#[test]
fn a_broker_that_is_down_is_reported_and_retried_and_holds_up_no_exit() {
    let options = format!(
        "'connector' = 'kafka', 'topic' = 't', 'format' = 'csv', 'properties.bootstrap.servers' = '127.0.0.1:{}', 'properties.default.api.timeout.ms' = '300'",
        free_port()
    );
    for flow in ["CREATE MATERIALIZED VIEW v AS SELECT * FROM t", "INSERT INTO t SELECT * FROM numbers"] {
        let script = format!(
            "CREATE TABLE t (n INT) WITH ({options}); CREATE TABLE numbers (n INT) WITH ('connector' = 'datagen'); {flow}"
        );
        let folder = Folder::new();
        let running = folder.spawn(&script, "--checkpoint-interval 50ms");
        running.wait_for_metric("tidegate_flow_restarts_total", 2.0);
        let ended = running.stop_with(Signal::TERM);
        assert!(
            ended.code.is_some()
                && ended.stderr.contains("in 200ms: Kafka at 127.0.0.1")
                && ended.stderr.contains("refused"),
            "{ended:?}"
        );
    }
    Folder::new()
        .run(&format!("CREATE TABLE t (n INT) WITH ({options}, {BOUNDED}); SELECT * FROM t"), "")
        .assert_says(1, &["refused"]);
}

#[test]
fn tls_and_sasl_work_and_no_password_is_shown() {
    let table = |password: &str, certificate: &str| {
        format!(
            "CREATE TABLE t (n INT) WITH ('connector' = 'kafka', 'topic' = 'secure', 'format' = 'csv', {BOUNDED},
               'properties.bootstrap.servers' = '{}', 'properties.security.protocol' = 'SASL_SSL', 'properties.sasl.mechanism' = 'PLAIN', {certificate}
               'properties.sasl.jaas.config' = 'org.apache.kafka.common.security.plain.PlainLoginModule required username=\"ann\" password=\"{password}\";');",
            KAFKA.secure_address
        )
    };
    let trusting = format!(
        "'properties.ssl.truststore.type' = 'PEM', 'properties.ssl.truststore.location' = '{}',",
        KAFKA.certificate.display()
    );
    let mut folder = Folder::new();
    folder.run(&table("${env:KEY}", &trusting), "").assert_says(1, &["needs the environment variable KEY"]);
    folder.1.push(("KEY", PASSWORD));
    let script =
        "INSERT INTO t VALUES (7); SELECT * FROM t; SHOW CREATE TABLE t; SELECT * FROM system.metadata";
    for (password, expected) in [("${env:KEY}", 1), (PASSWORD, 2)] {
        let ended = folder.run(&format!("{}{script}", table(password, &trusting)), "");
        assert_eq!(ended.lines().iter().filter(|line| **line == "7").count(), expected);
        assert!(
            ended.stdout.contains("'properties.sasl.jaas.config' = '******'")
                && !format!("{ended:?}").contains(PASSWORD),
            "{ended:?}"
        );
    }
    for (table, cause) in
        [(table("sesame-2", &trusting), "Invalid username or password"), (table(PASSWORD, ""), "certificate")]
    {
        let ended = folder.run(&format!("{table} SELECT * FROM t"), "");
        ended.assert_says(1, &[cause]);
        assert!(!ended.stderr.contains("sesame"), "{ended:?}");
    }
}

#[test]
fn wrong_options_are_named_before_any_broker_is_asked() {
    let kafka = "'connector' = 'kafka', 'topic' = 't', 'properties.bootstrap.servers' = '127.0.0.1:1'";
    let upsert = kafka.replace("'kafka'", "'upsert-kafka'");
    for (columns, options, rest, expected) in [
        (
            "",
            "'connector' = 'kafka', 'topic' = 't', 'format' = 'csv'".to_owned(),
            "",
            "needs 'properties.bootstrap.servers'",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'avro'"),
            "",
            "the formats are 'csv', 'json', 'debezium-json', 'raw'",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'csv', 'scan.start.mode' = 'x'"),
            "",
            "did you mean `scan.startup.mode`",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'csv', 'properties.sasl.pasword' = 'x'"),
            "",
            "No such configuration property",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'csv', 'scan.startup.timestamp-millis' = '5'"),
            "",
            "would have no effect",
        ),
        (
            "",
            format!("{kafka}, 'value.format' = 'csv', 'csv.field-delimiter' = ';'"),
            "",
            "would have no effect",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'csv', 'key.format' = 'raw', 'key.fields' = 'm'"),
            "",
            "records hold no column `m`",
        ),
        ("", format!("{upsert}, 'key.format' = 'csv', 'value.format' = 'csv'"), "", "PRIMARY KEY"),
        (
            ", o INT METADATA FROM 'offset'",
            format!("{kafka}, 'format' = 'csv'"),
            "",
            "the METADATA 'offset' is a BIGINT",
        ),
        (", ofset BIGINT METADATA", format!("{kafka}, 'format' = 'csv'"), "", "did you mean `offset`"),
        (
            ", `offset` BIGINT METADATA",
            format!("{kafka}, 'format' = 'csv'"),
            "INSERT INTO t VALUES (1, 2)",
            "VIRTUAL",
        ),
        (
            "",
            format!("{kafka}, 'format' = 'csv'"),
            "INSERT INTO t SELECT n FROM t",
            "would read its own output",
        ),
        ("", format!("{kafka}, 'format' = 'csv'"), "INSERT INTO t SELECT MAX(n) FROM t", "'upsert-kafka'"),
    ] {
        Folder::new()
            .run(&format!("CREATE TABLE t (n INT{columns}) WITH ({options}); {rest}"), "")
            .assert_says(1, &[expected]);
    }
}

#[test]
fn a_test_of_a_job_reaches_no_server() -> tidegate::Result<()> {
    let options = "'properties.bootstrap.servers' = '${env:NO_SUCH_VARIABLE}', 'value.format' = 'json'";
    let mut job = tidegate::testing::TestJob::start(&format!(
        "CREATE TABLE orders (item INT, p AS PROCTIME()) WITH ('connector' = 'kafka', 'topic' = 'a', {options});
         CREATE TABLE items (id INT PRIMARY KEY, name STRING) WITH ('connector' = 'upsert-kafka', 'topic' = 'b', 'key.format' = 'json', {options});
         CREATE TABLE named (name STRING) WITH ('connector' = 'kafka', 'topic' = 'c', {options});
         INSERT INTO named SELECT name FROM orders JOIN items FOR SYSTEM_TIME AS OF p ON item = id"
    ))?;
    job.push("items", "1,tea")?;
    job.barrier()?;
    job.push("orders", "1")?;
    job.barrier()?;
    assert_eq!(job.output("named")?, ["+I,tea"]);
    Ok(())
}
