//! State files that are cut short, garbled or gone.

use std::fs;
use std::path::PathBuf;

use crate::process::{Folder, contents, files_under, for_seeds};

const TABLES: &str = "
    CREATE TABLE t (k INT PRIMARY KEY NOT ENFORCED, v INT);
    CREATE TABLE many (k BIGINT, text STRING) WITH ('connector' = 'filesystem', 'path' = 'many.csv', 'format' = 'csv');
    CREATE TABLE dim (k INT, name STRING) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');
    CREATE INDEX by_k ON dim (k) INCLUDE (name) WITH ('buckets' = '1');
    CREATE MATERIALIZED VIEW longest AS SELECT k, MAX(text) AS text FROM many GROUP BY k;";
const QUESTIONS: &str =
    "SELECT v FROM total; SELECT COUNT(DISTINCT text) AS n FROM longest; SELECT name FROM dim WHERE k = 7";

/// Its commits are in a table file that was flushed, in one that was taken in whole, and in two logs.
fn stored_state() -> Folder {
    let folder = Folder::new();
    let rows = |range: std::ops::Range<u32>| range.map(|k| format!("{k},{k:0>1000}\n")).collect::<String>();
    folder.write("dim.csv", (0..50).map(|k| format!("{k},name {k}\n")).collect::<String>());
    folder.write("many.csv", rows(0..10));
    folder.run(&format!("{TABLES} INSERT INTO t VALUES (1, 1)"), "--state state").assert_says(0, &[]);
    folder.append("many.csv", rows(10..2000));
    let later = "CREATE VIEW total AS SELECT SUM(v) AS v FROM t; SELECT COUNT(*) FROM longest; INSERT INTO t VALUES (2, 10); INSERT INTO t VALUES (3, 100)";
    folder.run(&format!("{TABLES} {later}"), "--state state --checkpoint-interval 1h").assert_says(0, &[]);
    folder.write("job.sql", QUESTIONS);
    folder
}

#[test]
fn a_damaged_file_gives_the_right_answer_or_a_refusal_that_touches_nothing() {
    let folder = stored_state();
    let (state, hurt) = (folder.path("state"), folder.path("hurt"));
    let is_data = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        fs::metadata(path).unwrap().len() > 0 && !name.starts_with("LOG") && !name.starts_with("OPTIONS")
    };
    for_seeds(1, |mut rng| {
        let mut refusals = 0;
        for (path, damage) in files_under(&state)
            .iter()
            .filter(|path| is_data(path))
            .flat_map(|path| (0..5).map(move |damage| (path, damage)))
        {
            drop(fs::remove_dir_all(&hurt));
            folder.copy(&state, "hurt");
            let (name, mut bytes) = (path.strip_prefix(&state).unwrap(), fs::read(path).unwrap());
            let (place, last) = (rng.usize(..bytes.len()), bytes.len() - 1);
            match damage {
                0 => bytes.truncate(place),
                1 => bytes.truncate(last),
                2 => bytes[place] ^= 1 << rng.u8(..8),
                _ => bytes[last] ^= 0x40,
            }
            if damage < 4 { fs::write(hurt.join(name), bytes) } else { fs::remove_file(hurt.join(name)) }
                .unwrap();
            let (before, run) = (contents(&hurt), folder.tidegate("run job.sql --state hurt --format csv"));
            let case = format!("{} with damage {damage} at {place}: {}", name.display(), run.stderr);
            if run.code == Some(0) {
                assert_eq!(run.lines(), ["v", "111", "n", "2000", "name", "name 7"], "{case}");
                continue;
            }
            refusals += 1;
            assert!(
                run.code == Some(1) && run.stderr.contains("hurt") && !run.stderr.contains("a bug"),
                "{case}"
            );
            assert!(!name.starts_with("db") || run.stderr.contains("restore a backup"), "no way out: {case}");
            let is_log = name.to_string_lossy().contains("MANIFEST")
                || name.extension().is_some_and(|end| end == "log");
            assert!(!is_log || contents(&hurt) == before, "it was changed: {case}");
        }
        assert!(refusals >= 20, "only {refusals} were refused");
    });
}

#[test]
fn no_backup_is_made_of_a_damaged_state() {
    let folder = stored_state();
    let files = files_under(&folder.path("state"));
    for (extension, words) in [("sst", "keep the last backup"), ("pages", "damaged"), ("parquet", "damaged")]
    {
        let of_kind = files.iter().filter(|path| path.extension().is_some_and(|end| end == extension));
        let path = of_kind.max_by_key(|path| fs::metadata(path).unwrap().len()).unwrap();
        let whole = fs::read(path).unwrap();
        let (start, end) = whole.split_at(whole.len() / 2);
        let middle = if extension == "parquet" { vec![] } else { vec![!end[0]] };
        fs::write(path, [start, &middle, &end[1..]].concat()).unwrap();
        folder.tidegate("backup --state state backup").assert_says(1, &[words]);
        assert!(files_under(&folder.path("backup")).is_empty());
        fs::write(path, whole).unwrap();
    }
    folder.tidegate("backup --state state backup").assert_says(0, &[]);
}
