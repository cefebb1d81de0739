//! A stored table whose write-ahead log is in Kafka.

use std::fs;

use rdkafka::consumer::Consumer;
use tidegate::Result;

use crate::embedding::{assert_fails, builder, pairs};
use crate::process::Folder;
use crate::servers::{KAFKA, PATIENCE, free_port};

fn table(columns: &str, topic: &str, address: &str) -> String {
    format!(
        "CREATE TABLE t ({columns}) WITH ('wal.topic' = '{topic}', 'wal.properties.bootstrap.servers' = '{address}');"
    )
}

#[test]
fn acknowledged_writes_outlive_the_state_folder() -> Result<()> {
    let (folder, totals) =
        (Folder::new(), "CREATE MATERIALIZED VIEW v AS SELECT COUNT(*) AS n, SUM(v) AS total FROM t");
    let script = table("k BIGINT PRIMARY KEY, v BIGINT, note STRING", "wal-keyed", &KAFKA.address) + totals;
    let engine = builder(&folder).open_blocking()?;
    engine.execute(&script).run()?;
    // It is larger than a record may be.
    engine.table("t")?.append([
        (1, 10, "x".repeat(1 << 21)),
        (2, 20, String::new()),
        (3, 30, String::new()),
    ])?;
    engine.execute("UPDATE t SET k = k + 1; DELETE FROM t WHERE v = 20").run()?;
    engine.table("t")?.append_once("till", 5, [(9, 90, "")])?;
    drop(engine);
    fs::remove_dir_all(folder.path("state")).unwrap();

    let engine = builder(&folder).open_blocking()?;
    engine.execute(&script).run()?;
    engine.table("t")?.append_once("till", 5, [(9, 91, "")])?;
    engine.flush()?;
    assert_eq!(pairs(&engine, "SELECT k, v FROM t")?, [(2, 10), (4, 30), (9, 90)]);
    assert_eq!(pairs(&engine, "SELECT * FROM v")?, [(3, 130)]);
    assert_fails(engine.execute("INSERT INTO t SELECT n, total, 'x' FROM v").run(), &["'wal.topic'"]);
    assert_fails(
        engine.execute(&table("k INT", "wal-keyed", &KAFKA.address).replace("TABLE t", "TABLE u")).run(),
        &["its own 'wal.topic'"],
    );

    // A second writer shuts the first out.
    let other = Folder::new();
    other
        .run(&format!("{script}; INSERT INTO t VALUES (7, 70, '')"), "")
        .assert_says(0, &["replayed 4 writes"]);
    assert!(engine.table("t")?.append([(8, 80, "")]).is_err());
    assert_fails(engine.table("t")?.append([(8, 80, "")]), &["another process writes"]);
    other.run(&table("k INT", "wal-keyed", &KAFKA.address), "").assert_says(1, &["Restore that definition"]);
    Ok(())
}

#[test]
fn a_backup_prunes_the_log_and_recovery_replays_from_one_past_it() {
    let (folder, table) = (Folder::new(), table("n INT", "wal-pruned", &KAFKA.address));
    let run = |state: &str, sql: &str| folder.run(&format!("{table} {sql}"), &format!("--state {state}"));
    run("state", "INSERT INTO t VALUES (1), (1); INSERT INTO t VALUES (2)").assert_says(0, &[]);
    folder.tidegate("backup --state state backup").assert_says(0, &[]);
    folder.tidegate("restore backup --state saved").assert_says(0, &[]);
    let first = KAFKA.consumer(&[]).fetch_watermarks("wal-pruned", 0, PATIENCE).unwrap().0;
    let keys = run(
        "state",
        "INSERT INTO t VALUES (3); DELETE FROM t WHERE n = 2; SELECT * FROM system.metadata WHERE key LIKE '__topic%' ORDER BY key",
    );
    assert!(first > 0);
    let expected = [
        format!(r#"__topic_name/kafka/wal-pruned,"{{""format"":1,""pruned_entry_id"":{}}}""#, first - 1),
        format!(r#"__topic_region/wal-pruned/{},"{{""format"":1}}""#, 1u64 << 32),
    ];
    assert_eq!(keys.lines()[1..], expected);

    run("empty", "").assert_says(1, &["was pruned", "newest backup"]);
    folder.tidegate("sql --state empty -c SELECT/**/*FROM/**/t").assert_says(1, &["was pruned"]);
    let restored = run("saved", "SELECT n FROM t ORDER BY n");
    restored.assert_says(0, &["replayed 2 writes"]);
    assert_eq!(restored.lines(), ["n", "1", "1", "3"]);
    let dropped = run("saved", "DROP TABLE t; SELECT key FROM system.metadata WHERE key LIKE '__topic%'");
    assert_eq!(dropped.lines(), ["key"]);
}

#[test]
fn an_entry_that_was_shipped_before_a_crash_counts_once() -> Result<()> {
    let (folder, script) = (Folder::new(), table("k BIGINT, v BIGINT", "wal-crash", &KAFKA.address));
    let engine = builder(&folder).open_blocking()?;
    engine.execute(&script).run()?;
    let down = script.replace(
        &KAFKA.address,
        &format!("127.0.0.1:{}', 'wal.properties.default.api.timeout.ms' = '100", free_port()),
    );
    assert_fails(engine.execute(&down).run(), &["Kafka at"]);
    assert_fails(engine.table("t")?.append([(1, 1)]), &["only on the local disk"]);
    drop(engine);
    // Once the first has shipped the entry, the copy is as a crash would leave it before it had noted that.
    folder.copy(&folder.path("state"), "crashed");
    for state in ["state", "crashed", "new"] {
        assert_eq!(
            folder.run(&format!("{script} SELECT * FROM t"), &format!("--state {state}")).lines(),
            ["k,v", "1,1"],
            "{state}"
        );
    }
    Ok(())
}
