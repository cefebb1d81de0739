//! Files as people save them: compressed, in other encodings, as JSON documents, and through a pipe.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::process::{Collected, Folder, Killed, for_seeds, sorted, wait_for};

pub fn utf_16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

fn pick<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Some rows as text, and the options that reading it needs.
fn saved(random: &mut fastrand::Rng, rows: &[(usize, String)]) -> (String, &'static str) {
    let objects =
        Vec::from_iter(rows.iter().map(|(n, note)| json!({"n": n, "note": note, "other": [{"]": "}"}]})));
    let each =
        |write: fn(&serde_json::Value) -> String| objects.iter().map(|object| write(object) + "\n").collect();
    match random.u8(..6) {
        0 => (each(|object| object.to_string()), "'format' = 'json'"),
        1 => (each(|object| format!("{object:#}")), "'format' = 'json'"),
        2 => (format!("{:#}", json!(objects)), "'format' = 'json'"),
        3 => {
            let pages = objects
                .chunks(random.usize(1..40))
                .map(|page| json!({"a": {"rows": []}, "data": {"rows": page, "z": "]"}, "z": [1]}));
            (pages.map(|page| format!("{page}\n")).collect(), "'format' = 'json', 'json.root' = '/data/rows'")
        }
        _ => {
            let (delimiter, end) = (pick(random, &[",", ";", "\t"]), pick(random, &["\n", "\r\n"]));
            let lines =
                rows.iter().map(|(n, note)| format!("\"{}\"{delimiter}{n}{end}", note.replace('"', "\"\"")));
            (format!("Note{delimiter}N{end}{}", lines.collect::<String>()), "'format' = 'csv'")
        }
    }
}

#[test]
fn rows_are_read_once_however_they_are_saved_and_wherever_their_copying_is_cut() {
    for_seeds(40, |mut random| {
        let note = |random: &mut fastrand::Rng| {
            (0..random.u8(1..9))
                .map(|_| pick(random, &['a', 'é', '€', '"', '\\', ',', ']', '{', '\n']))
                .collect()
        };
        let rows = Vec::from_iter((0..random.usize(1..200)).map(|n| (n, note(&mut random))));
        let (text, options) = saved(&mut random, &rows);
        let (bytes, encoding) = match random.u8(..6) {
            0 => (utf_16(&format!("\u{feff}{text}"), u16::to_le_bytes), ""),
            1 => (utf_16(&text, u16::to_be_bytes), ""),
            2 => (encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(), ", 'encoding' = 'latin1'"),
            3 => (format!("\u{feff}{text}").into_bytes(), ""),
            _ => (text.into_bytes(), ""),
        };
        // Either may be several streams, one after another.
        let (start, rest) = bytes.split_at(random.usize(4..bytes.len()));
        let (name, bytes) = match random.u8(..4) {
            0 => ("in/rows.gz", [gzip(start), gzip(rest)].concat()),
            1 => ("in/rows.zst", zstd(&bytes)),
            _ => ("in/rows", bytes),
        };
        let (folder, (start, rest)) = (Folder::new(), bytes.split_at(random.usize(..bytes.len())));
        let source = format!("WITH ('connector' = 'filesystem', 'path' = 'in', {options}{encoding})");
        let script = format!(
            "CREATE TABLE t (n BIGINT, note STRING) {source}; CREATE MATERIALIZED VIEW v AS SELECT * FROM t;"
        );
        let flags = format!("--state state --batch-rows {}", random.u8(1..9));
        folder.write(name, start);
        folder.run(&script, &flags).assert_says(0, &[]);
        folder.append(name, rest);
        let queries = format!(
            "CREATE TABLE inferred {source}; SELECT * FROM v ORDER BY n; SELECT n, note FROM inferred ORDER BY n"
        );
        folder.write("job.sql", script + &queries);
        let ended = folder.tidegate(&format!("run job.sql --format json --until end {flags}"));
        let read = ended
            .lines()
            .into_iter()
            .map(|line| serde_json::from_str::<serde_json::Value>(&line.to_lowercase()).unwrap());
        assert_eq!(
            Vec::from_iter(read),
            Vec::from_iter(rows.iter().chain(&rows).map(|(n, note)| json!({"n": n, "note": note})))
        );
    });
}

fn numbers(folder: &Folder, flags: &str) -> crate::process::Ended {
    let script = "CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = 'in', 'format' = 'csv');
        CREATE MATERIALIZED VIEW v AS SELECT n FROM t; SELECT n FROM v ORDER BY n";
    folder.run(script, &format!("--state state {flags}"))
}

#[test]
fn a_compressed_file_gives_no_row_until_it_is_whole_and_sound() {
    let text: String = (0..50_000).map(|n| format!("{n}\n")).collect();
    for mut bytes in [gzip(&text), zstd(&text)] {
        let folder = Folder::new();
        folder.write("in/a", &bytes[..bytes.len() - 3]);
        let waiting = numbers(&folder, "");
        waiting.assert_says(0, &["in/a is not a whole compressed file"]);
        assert_eq!(waiting.lines(), ["n"]);
        numbers(&folder, "--until end").assert_says(1, &["in/a is cut off or damaged"]);
        bytes.extend(b"and other bytes after its end");
        folder.write("in/a", &bytes);
        numbers(&folder, "").assert_says(1, &["in/a is cut off or damaged"]);
    }
}

#[test]
fn a_log_that_rotation_compresses_is_read_once() {
    let folder = Folder::new();
    let expect = |last: usize| {
        assert_eq!(numbers(&folder, "").lines()[1..], Vec::from_iter((1..=last).map(|n| n.to_string())))
    };
    folder.write("in/app.log", "1\n2\n");
    expect(2);
    folder.write("in/app.log.1.gz", gzip("1\n2\n3\n"));
    fs::remove_file(folder.path("in/app.log")).unwrap();
    folder.write("in/app.log", "4\n");
    expect(4);
    fs::rename(folder.path("in/app.log.1.gz"), folder.path("in/app.log.2.gz")).unwrap();
    folder.write("in/app.log.zst", zstd("4\n"));
    expect(4);
    fs::remove_file(folder.path("in/app.log")).unwrap();
    folder.write("in/other.gz", gzip("5\n"));
    expect(5);
    folder.append("in/other.gz", gzip("6\n"));
    expect(6);
}

#[test]
fn standard_input_is_a_file_that_each_run_reads_anew() {
    let folder = Folder::new();
    let script = "CREATE TABLE t WITH ('connector' = 'filesystem', 'path' = '-', 'format' = 'csv');
        CREATE MATERIALIZED VIEW v AS SELECT SUM(n) AS total FROM t; SELECT COUNT(*) AS n FROM t; SELECT * FROM v";
    folder.write("job.sql", script);
    let run = |input: &[u8]| folder.piped("run job.sql --format csv --state state", input);
    assert_eq!(run(b"n\n1\n2").lines(), ["n", "2", "total", "3"]);
    assert_eq!(run(b"n\n1\n2").lines(), ["n", "2", "total", "6"]);
    assert_eq!(run(&gzip("n\n10\n")).lines(), ["n", "1", "total", "16"]);
    run(b"n\nx\n").assert_says(1, &["standard input, line 2"]);
}

#[test]
fn rows_of_a_pipe_come_out_before_it_ends() {
    let folder = Folder::new();
    folder.write("job.sql", "CREATE TABLE t (s STRING) WITH ('connector' = 'filesystem', 'path' = '-', 'format' = 'raw'); SELECT * FROM t");
    let mut process = Killed(
        folder
            .command("run job.sql --format csv")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let (mut input, output) =
        (process.0.stdin.take().unwrap(), Collected::from(process.0.stdout.take().unwrap()));
    input.write_all(b"one\ntw").unwrap();
    wait_for("the first row", || (output.so_far() == "s\none\n").then_some(()));
    input.write_all(b"o").unwrap();
    drop(input);
    assert!(process.0.wait().unwrap().success());
    wait_for("the last row", || (output.so_far() == "s\none\ntwo\n").then_some(()));
}

#[test]
fn a_parquet_sink_shows_each_row_once_across_kills() {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(1));
    let script = |following: &str| {
        format!(
            "CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = 'in.csv', 'format' = 'csv' {following});
             CREATE TABLE p (n INT, k INT) PARTITIONED BY (k) WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'parquet', 'sink.rolling-policy.file-size' = '8KiB');
             INSERT INTO p SELECT n, n % 3 FROM t;"
        )
    };
    folder.write("in.csv", "");
    for round in 0..8 {
        folder.append(
            "in.csv",
            (round * 2000..(round + 1) * 2000).map(|n| format!("{n}\n")).collect::<String>(),
        );
        let process = folder.spawn(
            &script(", 'source.monitor-interval' = '5ms'"),
            "--state state --checkpoint-interval 3ms --batch-rows 16",
        );
        process.wait_for_metric("tidegate_rows_out_total", f64::from(random.u16(1..2000)));
        process.stop_with(rustix::process::Signal::KILL);
    }
    let ended = folder.run(
        &format!(
            "{} SELECT COUNT(*) AS a, COUNT(DISTINCT n) AS b, SUM(ABS(n % 3 - k)) AS c FROM p",
            script("")
        ),
        "--state state",
    );
    assert_eq!(ended.lines(), ["a,b,c", "16000,16000,0"]);
    let names = fs::read_dir(folder.path("out")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(sorted(names.collect()), ["k=0", "k=1", "k=2"]);
}
