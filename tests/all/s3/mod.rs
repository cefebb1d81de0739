//! `s3://` paths on one machine.

pub mod store;

use std::io::Write;

use rustix::process::Signal;

use self::store::S3;
use crate::process::{parquet, sorted, wait_for};

fn files(path: &str, format: &str) -> String {
    format!("'connector' = 'filesystem', 'path' = 's3://tests/{path}', 'format' = '{format}'")
}

/// The lines of the objects in a folder.
fn lines(folder: &str) -> Vec<String> {
    let texts = Vec::from_iter(S3.keys(folder).iter().map(|key| String::from_utf8(S3.get(key)).unwrap()));
    sorted(texts.iter().flat_map(|text| text.lines().map(str::to_owned)).collect())
}

#[test]
fn objects_are_read_as_files_are() {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(b"id,name\n3,c\n").unwrap();
    S3.put("read/text/a.csv", "id,name\n1,a\n2,b\n");
    S3.put("read/text/b.csv.gz", packed.finish().unwrap());
    S3.put("read/text/_SUCCESS", "x");
    S3.put("read/textual/c.csv", "id,name\n9,z\n");
    S3.put("read/columns/day%3D7/a.parquet", parquet("SELECT 5 AS id"));
    let script = format!(
        "CREATE TABLE t WITH ({}); CREATE TABLE one WITH ({}); CREATE TABLE p (id INT, day INT) PARTITIONED BY (day) WITH ({});
         SELECT (SELECT SUM(id) FROM t) AS a, (SELECT MAX(name) FROM one) AS b, id, day FROM p",
        files("read/text", "csv"),
        files("read/text/*.csv", "csv"),
        files("read/columns", "parquet")
    );
    assert_eq!(S3.folder().run(&script, "").lines(), ["a,b,id,day", "6,b,5,7"]);
}

#[test]
fn a_job_from_objects_to_objects_writes_each_row_once_though_it_is_killed() {
    let (folder, mut rows) = (S3.folder(), Vec::new());
    let script = format!(
        "CREATE TABLE t (n INT) WITH ({}, 'source.monitor-interval' = '50ms'); CREATE TABLE u (n INT) WITH ({}, 'sink.rolling-policy.file-size' = '1KiB'); INSERT INTO u SELECT * FROM t",
        files("copy/in", "csv"),
        files("copy/out", "csv")
    );
    for round in 0..6 {
        let new = Vec::from_iter((round * 2000..(round + 1) * 2000).map(|n| n.to_string()));
        S3.put(&format!("copy/in/{round}.csv"), new.join("\n"));
        rows.extend(new);
        let process = folder.spawn(&script, "--state state --checkpoint-interval 10ms --batch-rows 16");
        process.wait_for_metric("tidegate_rows_in_total", f64::from(round * 300 + 1));
        if round == 3 {
            wait_for("an object", || S3.keys("copy/out").pop());
        }
        process.stop_with(Signal::KILL);
    }
    folder.run(&script, "--state state --until caught-up").assert_says(0, &[]);
    assert!(lines("copy/out") == sorted(rows), "the objects differ");
}

#[test]
fn an_index_in_a_bucket_serves_queries_and_goes_with_its_vacuum() {
    let (folder, rows) = (S3.folder(), String::from_iter((0..500).map(|id| format!("{id},n{id}\n"))));
    S3.put("indexed/table/a.csv", rows);
    let create = format!(
        "CREATE TABLE t (id INT, name STRING) WITH ({}); CREATE INDEX i ON t (id) INCLUDE (name) WITH ('path' = 's3://tests/indexed/index', 'buckets' = '4')",
        files("indexed/table", "csv")
    );
    folder.run(&create, "--state state").assert_says(0, &[]);
    assert_eq!(S3.keys("indexed/index").iter().filter(|key| key.ends_with(".parquet")).count(), 4);
    S3.put("indexed/table/b.csv", "500,new\n");
    let query = "SELECT name FROM t WHERE id IN (7, 500) ORDER BY id";
    let ended =
        folder.run(&format!("REFRESH INDEX i INCREMENTAL; {query}; EXPLAIN {query}"), "--state state");
    assert!(ended.stdout.contains("name\nn7\nnew\n"), "{ended:?}");
    assert!(ended.stdout.contains("Rows of index i"), "{ended:?}");
    folder.run("DROP INDEX i; VACUUM INDEX i", "--state state").assert_says(0, &[]);
    assert_eq!(S3.keys("indexed/index"), [""; 0]);
}

#[test]
fn a_backup_in_a_bucket_is_restored_whole_or_not_at_all() {
    let folder = S3.folder();
    let script = "CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW v AS SELECT SUM(n) AS s FROM t; INSERT INTO t VALUES (1), (2)";
    folder.run(script, "--state state").assert_says(0, &[]);
    folder.tidegate("backup s3://tests/backup --state state").assert_says(0, &[]);
    folder.tidegate("backup s3://tests/backup --state state").assert_says(1, &["s3://tests/backup"]);
    folder.tidegate("restore s3://tests/backup --state again").assert_says(0, &[]);
    folder.run("INSERT INTO t VALUES (4)", "--state again").assert_says(0, &[]);
    assert_eq!(folder.run("SELECT * FROM v", "--state again").lines(), ["s", "7"]);

    let lost = S3.keys("backup").into_iter().find(|key| key.contains("MANIFEST-")).unwrap();
    S3.remove(&lost);
    folder.tidegate("restore s3://tests/backup --state broken").assert_says(1, &["MANIFEST-"]);
    assert_eq!(std::fs::read_dir(folder.path("broken")).unwrap().count(), 0);
}

#[test]
fn what_is_wrong_with_a_bucket_or_its_keys_is_named() {
    let read = |path: &str| {
        format!(
            "CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = '{path}', 'format' = 'csv'); SELECT * FROM t"
        )
    };
    S3.put("wrong/a.csv", "1\n");
    for (path, variable, expected) in [
        ("s3://tests/wrong/b.csv", None, "s3://tests/wrong/b.csv"),
        ("s3://tests/wrong/../a.csv", None, "expected s3://bucket/key"),
        ("gs://tests/wrong", None, "s3://"),
        ("s3://tests/wrong", Some(("AWS_SECRET_ACCESS_KEY", "sesame-2")), "check AWS_ACCESS_KEY_ID"),
        ("s3://tests/wrong", Some(("AWS_ACCESS_KEY_ID", "")), "S3 needs keys"),
    ] {
        let mut folder = S3.folder();
        folder.1.extend(variable);
        let ended = folder.run(&read(path), "");
        ended.assert_says(1, &[expected]);
        assert!(!ended.stderr.contains("sesame"), "{ended:?}");
    }
}
