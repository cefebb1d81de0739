//! Backups of a running job, and what is restored from them.

use std::fs;

use rustix::process::Signal;

use crate::process::{Folder, files_under, for_seeds, wait_for};

const ROWS: usize = 3000;
const SINKS: [&str; 2] = ["csv", "parquet"];

/// Two sinks, whose files roll at `size`, behind a lookup in an index.
fn job(source_options: &str, size: &str) -> String {
    let sink = |format| {
        format!(
            "CREATE TABLE to_{format} WITH ('connector' = 'filesystem', 'path' = '{format}', 'format' = '{format}', 'sink.rolling-policy.file-size' = '{size}')
               AS SELECT id, name FROM e JOIN dim FOR SYSTEM_TIME AS OF e.seen AS d ON e.k = d.k;"
        )
    };
    format!(
        "CREATE TABLE e (id INT, k INT, seen AS PROCTIME()) WITH ('connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv' {source_options});
         CREATE TABLE dim (k INT, name STRING) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');
         CREATE INDEX by_k ON dim (k) INCLUDE (name); {}",
        SINKS.map(sink).concat()
    )
}

fn feed(folder: &Folder, slice: usize) {
    folder.append(
        "e.csv",
        (slice * ROWS..(slice + 1) * ROWS).map(|id| format!("{id},{}\n", id % 10)).collect::<String>(),
    );
}

fn new_job() -> Folder {
    let folder = Folder::new();
    folder.write("e.csv", "");
    folder.write("dim.csv", (0..10).map(|k| format!("{k},name {k}\n")).collect::<String>());
    folder
}

fn assert_each_row_is_written_once(folder: &Folder, slices: usize) {
    for format in SINKS {
        let count = format!(
            "CREATE TABLE t (id INT, name STRING) WITH ('connector' = 'filesystem', 'path' = '{format}', 'format' = '{format}');
             SELECT COUNT(name) AS n, COUNT(DISTINCT id) AS ids FROM t"
        );
        assert_eq!(folder.run(&count, "").lines()[1], format!("{0},{0}", slices * ROWS), "{format}");
    }
}

/// Does as the errors about sinks that are ahead say.
fn remove_what_is_ahead(folder: &Folder, errors: &str) {
    for format in SINKS {
        let error =
            errors.lines().find(|line| line.contains(&format!("{format} is ahead of this state"))).unwrap();
        let least = error
            .strip_suffix(" or more")
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        for path in files_under(&folder.path(format)) {
            let name = path.file_name().unwrap().to_string_lossy();
            let epoch = name.split('-').nth(2).unwrap().parse::<u64>().unwrap();
            if error.contains(&*name) || least.is_some_and(|least| epoch >= least) {
                fs::remove_file(&path).unwrap();
            }
        }
    }
}

#[test]
fn a_backup_of_a_busy_job_resumes_exactly_once_and_a_sink_that_is_ahead_is_seen() {
    for_seeds(3, |mut rng| {
        let (folder, size) = (new_job(), ["4KiB", "30KiB", "1GiB"][rng.usize(..3)]);
        let flags =
            format!("--state state --workers {} --checkpoint-interval 2ms --batch-rows 50", rng.u8(1..4));
        let process = folder.spawn(&job(super::FOLLOW, size), &flags);
        for slice in 0..4 {
            feed(&folder, slice);
            process.wait_for_metric("tidegate_rows_in_total", (2 * slice * ROWS + rng.usize(1..ROWS)) as f64);
            folder.tidegate(&format!("backup --state state backup{slice}")).assert_says(0, &[]);
        }
        feed(&folder, 4);
        process.wait_for_metric("tidegate_rows_in_total", (10 * ROWS) as f64);
        process.stop_with(Signal::TERM).assert_says(0, &[]);
        assert_each_row_is_written_once(&folder, 5);

        // The index alone now has the names.
        fs::remove_dir_all(folder.path("state")).unwrap();
        fs::remove_file(folder.path("dim.csv")).unwrap();
        folder.tidegate(&format!("restore backup{} --state state", rng.u8(..4))).assert_says(0, &[]);
        let refused = folder.run(&job("", size), "--state state");
        refused.assert_says(1, &["would be written twice"]);
        assert_each_row_is_written_once(&folder, 5);
        remove_what_is_ahead(&folder, &refused.stderr);
        folder.run(&job("", size), "--state state").assert_says(0, &[]);
        assert_each_row_is_written_once(&folder, 5);
    });
}

#[test]
fn a_backup_brings_back_the_committed_rows_that_no_file_showed_yet() {
    let folder = new_job();
    folder.append("e.csv", "-1,0\n");
    let process = folder.spawn(&job(super::FOLLOW, "1GiB"), "--state state --checkpoint-interval 10ms");
    // What is there at the start is shown at once.
    for format in SINKS {
        let is_shown = |file: fs::DirEntry| file.file_name().to_string_lossy().starts_with("part-");
        wait_for("a file", || fs::read_dir(folder.path(format)).ok()?.flatten().any(is_shown).then_some(()));
    }
    feed(&folder, 0);
    process.wait_for_metric("tidegate_rows_out_total", (2 * ROWS + 2) as f64);
    for format in SINKS {
        let commits = format!("tidegate_commit_latency_seconds_count{{flow=\"to_{format}\"");
        process.wait_for_metric(&commits, process.metric(&commits) + 3.0);
    }
    folder.tidegate("backup --state state backup").assert_says(0, &[]);
    drop(process);
    for lost in ["state", "csv", "parquet"] {
        fs::remove_dir_all(folder.path(lost)).unwrap();
    }
    // A backup of a state that has not run since its restore has them too.
    for command in
        ["restore backup --state middle", "backup --state middle second", "restore second --state state"]
    {
        folder.tidegate(command).assert_says(0, &[]);
    }
    folder.run(&job("", "1GiB"), "--state state").assert_says(0, &["flow `to_csv`: 0 rows in"]);
    assert_each_row_is_written_once(&folder, 1);
    assert!(files_under(&folder.path("state/saved")).is_empty());
}

#[test]
fn a_backup_is_never_changed_and_one_that_is_damaged_or_newer_restores_nothing() {
    let folder = Folder::new();
    folder.run("CREATE TABLE t (v INT); INSERT INTO t VALUES (7)", "--state state").assert_says(0, &[]);
    folder.tidegate("backup --state state backup").assert_says(0, &[]);
    folder.tidegate("backup --state state backup").assert_says(1, &["is not empty"]);
    folder.tidegate("backup --state nowhere other").assert_says(1, &["holds no state"]);
    folder.tidegate("restore state --state other").assert_says(1, &["is not a backup"]);
    folder.tidegate("restore backup --state state").assert_says(1, &["is not empty"]);
    folder.run("SELECT * FROM t", "--state backup").assert_says(1, &["is a backup", "tidegate restore"]);
    assert_eq!(
        folder.piped("sql --state backup --read-only --format csv", "SELECT * FROM t").lines(),
        ["v", "7"]
    );

    for path in files_under(&folder.path("backup/db")) {
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, [&bytes[..], b"x"].concat()).unwrap();
        let name = path.file_name().unwrap().to_string_lossy();
        folder.tidegate("restore backup --state other").assert_says(1, &[&format!("{name} is damaged")]);
        assert!(files_under(&folder.path("other")).is_empty());
        fs::write(&path, bytes).unwrap();
    }
    let listing = fs::read_to_string(folder.path("backup/BACKUP")).unwrap();
    for (from, to, words) in
        [("\"format\": 1", "\"format\": 2", "has format 2"), ("db/IDENTITY", "../job.sql", "is damaged")]
    {
        folder.write("backup/BACKUP", listing.replace(from, to));
        folder.tidegate("restore backup --state other").assert_says(1, &[words]);
    }
    folder.write("backup/BACKUP", listing);
    folder.tidegate("restore backup --state other").assert_says(0, &[]);
    assert_eq!(folder.run("SELECT * FROM t", "--state other").lines(), ["v", "7"]);
}

#[test]
fn a_restored_state_is_kept_from_the_files_of_the_job_that_still_runs() {
    let folder = new_job();
    let process = folder.spawn(&job(super::FOLLOW, "1GiB"), "--state state --checkpoint-interval 10ms");
    feed(&folder, 0);
    process.wait_for_metric("tidegate_rows_out_total", (2 * ROWS) as f64);
    for command in ["backup --state state backup", "restore backup --state copy"] {
        folder.tidegate(command).assert_says(0, &[]);
    }
    folder.run(&job("", "1GiB"), "--state copy").assert_says(1, &["a job on a copy of this state writes to"]);
    folder.piped("sql --state copy", "DROP FLOW to_csv").assert_says(1, &["a job on a copy of this state"]);
    feed(&folder, 1);
    process.wait_for_metric("tidegate_rows_out_total", (4 * ROWS) as f64);
    process.stop_with(Signal::TERM).assert_says(0, &[]);
    assert_each_row_is_written_once(&folder, 2);
    assert!(files_under(&folder.path("csv")).iter().all(|path| path.extension().unwrap() == "csv"));
}
