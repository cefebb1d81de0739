//! What passes a limit is refused by name, in a process that has little memory, processor time and files.

use std::fs;
use std::io::Write;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::process::{Ended, Folder, files_under, wait_for};

const MOST_MIB: u64 = 640;
/// For a debug build. To go past a limit unchecked would take hours.
const MOST_PROCESSOR_SECONDS: u64 = 60;
const MOST_FILES: u64 = 128;

const EVENTS: &str = "CREATE TABLE t (v BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)
    WITH ('connector' = 'datagen', 'number-of-rows' = '400', 'fields.ts.kind' = 'sequence');";

fn run_capped(folder: &Folder, script: &str) -> Ended {
    folder.write("job.sql", script);
    let process = folder.start("run job.sql --format csv --memory 64MiB --workers 2");
    for (resource, most) in [(Resource::Cpu, MOST_PROCESSOR_SECONDS), (Resource::Nofile, MOST_FILES)] {
        let limit = Rlimit { current: Some(most), maximum: Some(most) };
        prlimit(Pid::from_raw(process.pid() as i32), resource, limit).unwrap();
    }
    wait_for("the exit", || {
        let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
        // A process that has ended has no memory.
        let Some((_, rest)) = status.split_once("VmHWM:") else { return Some(()) };
        let kib: u64 = rest.split_whitespace().next().unwrap().parse().unwrap();
        assert!(kib >> 10 <= MOST_MIB, "it took {} MiB: {script:.300}", kib >> 10);
        None
    });
    process.wait()
}

fn assert_refused(cases: &[(String, &str)]) {
    for (script, words) in cases {
        println!("{script:.200}");
        run_capped(&Folder::new(), &format!("{EVENTS} {script}")).assert_says(1, &[words]);
    }
}

fn nest(open: &str, core: &str, close: &str, depth: usize) -> String {
    format!("{}{core}{}", open.repeat(depth), close.repeat(depth))
}

fn listed(count: usize, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(", ")
}

#[test]
fn a_statement_that_is_too_long_or_too_deep_is_refused() {
    let longest = format!(
        "{EVENTS} SELECT MAX(CHAR_LENGTH(s)) AS n FROM (SELECT s{} AS s FROM (SELECT LEFT(CAST(v AS STRING), 1) AS s FROM t))",
        " || s".repeat(255)
    );
    assert_eq!(run_capped(&Folder::new(), &longest).lines(), ["n", "256"]);
    assert_refused(&[
        (format!("SELECT v{} FROM t", ", v".repeat(100_000)), "over 20000 words"),
        (format!("SELECT v{} FROM t", " + v".repeat(9000)), "over 256 operators"),
        (format!("SELECT {} FROM t", nest("(", "v", ")", 5000)), "too deep"),
        (format!("SELECT {} FROM t", nest("CAST(", "v", " AS INT)", 3000)), "too deep"),
        (format!("SELECT {} FROM t", nest("ARRAY[", "v", "]", 5000)), "too deep"),
        (format!("SELECT {} FROM t", nest("CASE WHEN ", "TRUE", " THEN TRUE END", 3000)), "too deep"),
        (nest("SELECT * FROM (", "SELECT * FROM t", ")", 3000), "too deep"),
        (format!("SELECT v FROM t{}", " UNION ALL SELECT v FROM t".repeat(3000)), "too deep"),
        (format!("SELECT 1 FROM {}", listed(300, |n| format!("t AS t{n}"))), "over 256 tables"),
        (format!("CREATE TABLE deep (v {})", nest("ARRAY<", "INT", ">", 5000)), "over 32 levels"),
    ]);
}

#[test]
fn a_short_statement_that_stands_for_a_huge_plan_is_refused() {
    let twice = |name: &str, n| format!("SELECT v FROM {name}{n} UNION ALL SELECT v FROM {name}{n}");
    let views = |count| {
        let later = (0..count).map(|n| format!("CREATE VIEW v{} AS {};", n + 1, twice("v", n)));
        format!("CREATE VIEW v0 AS SELECT v FROM t; {}", String::from_iter(later))
    };
    let with = |first: &str, count| {
        let later = listed(count, |n| format!("w{} AS ({})", n + 1, twice("w", n)));
        format!("WITH w0 AS ({first}), {later} SELECT COUNT(*) AS n FROM w{count}")
    };
    let copied =
        |open, close| (format!("SELECT {} FROM t", nest(open, "(v)", close, 20)), "to over 100000 terms");
    let deep = listed(40, |n| format!("s{} AS (SELECT s{} AS s FROM s{n})", n + 1, " || 'x'".repeat(52)));
    let within = format!("{EVENTS} {} {}", views(3), with("SELECT v FROM v3", 2));
    assert_eq!(run_capped(&Folder::new(), &within).lines(), ["n", "12800"]);
    assert_refused(&[
        (views(40), "reads over 1024"),
        (
            format!(
                "CREATE MATERIALIZED VIEW m AS WITH s0 AS (SELECT CAST(v AS STRING) AS s FROM t), {deep} SELECT v FROM s40 JOIN t ON s = CAST(v AS STRING) WHERE s > 'a'"
            ),
            "over 2048 levels",
        ),
        copied("COALESCE(", ", 1)"),
        copied("SIGN(", ")"),
        copied("ROW(", ")"),
        copied("IF(", " > 0, 1, 2)"),
        copied("CASE WHEN ", " THEN v > 1 ELSE v < 0 END"),
        copied("(", " IN (v, v + 1))"),
        copied("(", " BETWEEN v AND v)"),
        copied("(SELECT v FROM t WHERE v IN ", ")"),
        (format!("SELECT {} FROM t", nest("POSITION(", "v v", ")", 40)), "line 2"),
        (
            format!(
                "SELECT 1 FROM {} AS x JOIN t ON x.v = t.v WHERE x.v > 0",
                nest("(SELECT v + v AS v FROM ", "t", ")", 20)
            ),
            "a condition has over 100000 terms",
        ),
        (with("SELECT 1 AS v", 40), "reads over 1024"),
        (views(7) + &with("SELECT v FROM v7", 6), "reads over 1024"),
        (
            format!("SELECT COUNT(*) FROM t GROUP BY v, CUBE ({})", listed(40, |n| format!("v + {n}"))),
            "over 256 grouping sets",
        ),
    ]);
}

#[test]
fn a_query_that_makes_too_much_of_one_row_is_refused() {
    let window = |function| {
        format!(
            "SELECT COUNT(*) FROM {function}(TABLE t, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '99' DAY) GROUP BY window_start, window_end"
        )
    };
    let long = |call: &str| (format!("SELECT {call} FROM t"), "longer than 1048576");
    assert_refused(&[
        (window("HOP"), "over 100000 windows"),
        (window("CUMULATE"), "over 100000 windows"),
        (
            "CREATE MATERIALIZED VIEW top AS SELECT v FROM t ORDER BY v LIMIT 100001".to_owned(),
            "at most 100000",
        ),
        (
            "SELECT * FROM t MATCH_RECOGNIZE (ORDER BY ts MEASURES Z.v AS v PATTERN (A+? B+? C+? D+? E+? Z) DEFINE Z AS Z.v IS NULL)".to_owned(),
            "over 100000 partial matches",
        ),
        long("REPEAT(REPEAT('x', 1000000), 2000)"),
        long("LPAD('x', 2000000000, CAST(v AS STRING))"),
        long("ARRAY_REPEAT(v, 2000000000)"),
        long("LIST_RESIZE(ARRAY[v], 2000000000)"),
        long("RANGE(2000000000)"),
        long("GENERATE_SERIES(1048576, 0, -1)"),
        long("GENERATE_SERIES(ts, ts + INTERVAL '1' YEAR, INTERVAL '0.001' SECOND)"),
    ]);
    let within = "SELECT CHAR_LENGTH(REPEAT('é', 1048576)) + CARDINALITY(RANGE(DATE '2026-01-01', DATE '2027-01-01', INTERVAL '1' DAY)) AS n";
    assert_eq!(run_capped(&Folder::new(), within).lines(), ["n", "1048941"]);
}

fn table(format: &str, columns: &str) -> String {
    format!(
        "CREATE TABLE t {columns} WITH ('connector' = 'filesystem', 'path' = 'in', 'format' = '{format}');"
    )
}

#[test]
fn a_record_that_never_ends_is_refused() {
    for (format, start) in [("csv", "\""), ("json", "{\"s\": \""), ("json", "[{\"s\": \""), ("raw", "")] {
        let (folder, filler) = (Folder::new(), zstd::encode_all(&vec![b'x'; 8 << 20][..], 1).unwrap());
        let mut packed = zstd::encode_all(start.as_bytes(), 1).unwrap();
        (0..128).for_each(|_| packed.write_all(&filler).unwrap());
        folder.write("in/0.zst", packed);
        run_capped(&folder, &format!("{} SELECT COUNT(s) FROM t", table(format, "(s STRING)")))
            .assert_says(1, &["0.zst, line 1", "longer than 64 MiB"]);
    }
}

#[test]
fn json_of_any_depth_is_text_or_is_refused() {
    let folder = Folder::new();
    folder.write("in/0.json", format!("{{\"s\": {}}}\n", nest("[{\"s\":", "1", "}]", 100_000)));
    let run = |columns, select| {
        run_capped(&folder, &format!("{} SELECT {select} AS n FROM t", table("json", columns)))
    };
    assert_eq!(run("(s STRING)", "CHAR_LENGTH(s)").lines(), ["n", "800001"]);
    assert_eq!(run("(s STRING)", "JSON_VALUE(s, '$[0].t') IS NULL").lines(), ["n", "true"]);
    assert_eq!(run("", "CARDINALITY(s)").lines(), ["n", "1"]);
    run("(s ARRAY<ROW<s INT>>)", "s").assert_says(1, &["0.json, line 1"]);
}

#[test]
fn a_job_reads_and_writes_more_files_than_it_may_open() {
    let (folder, files) = (Folder::new(), 3 * MOST_FILES as usize);
    for n in 0..files {
        let line = format!("{n},2026-01-01 00:00:00\n").into_bytes();
        folder.write(&format!("in/{n}.csv.zst"), zstd::encode_all(&line[..], 1).unwrap());
    }
    let source = table("csv", "(n INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts)");
    let sink = "CREATE TABLE parts (n INT, ts TIMESTAMP(3)) PARTITIONED BY (n) WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'parquet')";
    run_capped(&folder, &format!("{source} {sink}; INSERT INTO parts SELECT * FROM t")).assert_says(0, &[]);
    assert_eq!(files_under(&folder.path("out")).len(), files);
}
