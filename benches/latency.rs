//! How long a row takes to reach a subscriber, how long a small job takes, and what an idle engine costs.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use tidegate::Result;
use tidegate::blocking::Engine;

const ROWS_PER_SECOND: u32 = 100_000;
const ROWS_PER_SEND: u32 = 100;
const SENDS: u32 = 10_000;
const APPENDS: u32 = 1000;
const APPEND_INTERVAL: Duration = Duration::from_millis(10);

const TABLE: &str = "CREATE TABLE t (id BIGINT, sent BIGINT, seen AS PROCTIME())";
const FILTER: &str = "CREATE MATERIALIZED VIEW v AS SELECT sent FROM t WHERE id >= 0";
/// Every id is new, so each row is shuffled and adds a key to the state.
const DEDUPLICATE: &str = "CREATE MATERIALIZED VIEW v AS SELECT sent FROM
      (SELECT *, ROW_NUMBER() OVER (PARTITION BY id ORDER BY seen) AS place FROM t) WHERE place = 1";

fn open(folder: &Path) -> Result<Engine> {
    tidegate::Engine::builder().state_dir(folder.join("state")).workers(2).open_blocking()
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    let at = |share: f64| times[((times.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e3;
    println!("| {what} | {:.2} | {:.2} | {:.2} |", at(0.5), at(0.99), at(1.0));
}

/// Each row's time runs from when its call was due, so a call that is held up counts against those behind it.
fn delivery(
    folder: &Path,
    view: &str,
    is_committed: bool,
    calls: u32,
    rows: u32,
    interval: Duration,
) -> Result<Vec<Duration>> {
    let engine = open(folder)?;
    engine.execute(&format!("{TABLE}; {view}")).run()?;
    let (table, subscribe) = (engine.table("t")?, engine.subscribe("v"));
    let mut changes = if is_committed { subscribe } else { subscribe.uncommitted() }.run()?;
    let start = Instant::now();
    let writer = thread::spawn(move || {
        (0..calls).try_for_each(|call| {
            let due = interval * call;
            sleep(due.saturating_sub(start.elapsed()));
            let rows =
                Vec::from_iter((0..rows).map(|row| (i64::from(call * rows + row), due.as_nanos() as i64)));
            if is_committed { table.append(rows).map(drop) } else { table.send(rows) }
        })
    });
    let mut times = Vec::with_capacity((calls * rows) as usize);
    while times.len() < times.capacity() {
        let (changes, now) = (changes.next().expect("more rows")?, start.elapsed());
        times.extend(
            changes.rows().deserialize::<(u64,)>()?.into_iter().map(|(due,)| now - Duration::from_nanos(due)),
        );
    }
    writer.join().expect("the writer")?;
    engine.close().map(|()| times)
}

fn syncs(folder: &Path) -> Vec<Duration> {
    let mut file = File::create(folder.join("probe")).expect("a file");
    let once = |_| {
        sleep(APPEND_INTERVAL);
        let start = Instant::now();
        file.write_all(&[0; 200]).and_then(|()| file.sync_data()).expect("a sync");
        start.elapsed()
    };
    (0..APPENDS).map(once).collect()
}

/// What the machine adds to any delivery: a thread wakes at its time, and wakes another.
fn wakes(interval: Duration) -> Vec<Duration> {
    let ((sender, receiver), start) = (std::sync::mpsc::channel(), Instant::now());
    thread::spawn(move || {
        (0..SENDS).map(|call| interval * call).try_for_each(|due| {
            sleep(due.saturating_sub(start.elapsed()));
            sender.send(due)
        })
    });
    receiver.into_iter().map(|due| start.elapsed() - due).collect()
}

fn small_job(folder: &Path) -> Result<Duration> {
    let start = Instant::now();
    let engine = open(folder)?;
    engine.execute("CREATE TABLE t (k INT, v INT); CREATE MATERIALIZED VIEW s AS SELECT k, SUM(v) AS total FROM t GROUP BY k").run()?;
    let epoch = engine.table("t")?.append(Vec::from_iter((0..1000).map(|row| (row % 10, row))))?;
    assert_eq!(engine.query("SELECT * FROM s").after(epoch).run()?.len(), 10);
    engine.close().map(|()| start.elapsed())
}

/// As Linux reports it for each thread.
fn processor_time() -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").expect("Linux").flatten();
    let reports = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(reports.filter_map(|report| report.split(' ').next()?.parse::<u64>().ok()).sum())
}

fn idle_share(folder: &Path) -> Result<f64> {
    let (engine, wait) = (open(folder)?, Duration::from_secs(10));
    engine.execute(&format!("{TABLE}; {DEDUPLICATE}")).run()?;
    engine.table("t")?.append([(1, 1)])?;
    engine.flush()?;
    let before = processor_time();
    sleep(wait);
    let share = processor_time().saturating_sub(before).div_duration_f64(wait);
    engine.close().map(|()| share)
}

fn fresh<T>(measure: impl FnOnce(&Path) -> T) -> T {
    measure(tempfile::tempdir().expect("a temporary folder").path())
}

fn main() -> Result<()> {
    println!("| Milliseconds | Median | 99% | Most |\n| --- | --- | --- | --- |");
    let interval = Duration::from_secs(1) * ROWS_PER_SEND / ROWS_PER_SECOND;
    for (name, view) in [("a filter", FILTER), ("deduplication", DEDUPLICATE)] {
        let sends = fresh(|folder| delivery(folder, view, false, SENDS, ROWS_PER_SEND, interval))?;
        report(&format!("`send` through {name}, uncommitted"), sends);
        let appends = fresh(|folder| delivery(folder, view, true, APPENDS, 10, APPEND_INTERVAL))?;
        report(&format!("`append` through {name}, committed"), appends);
    }
    report("One thread wakes another, with no engine", wakes(interval));
    report("One disk sync", fresh(syncs));
    report("Open, run a small job, close", (0..100).map(|_| fresh(small_job)).collect::<Result<_>>()?);
    println!("\nIdle: {:.2}% of a core", 100.0 * fresh(idle_share)?);
    Ok(())
}
