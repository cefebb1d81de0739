//! Runs the case files of `tests/cases` on the real binary. A case is a run of sections:
//!
//! | Section | Does |
//! | --- | --- |
//! | `== case NAME` | Starts a case in an empty folder. |
//! | `== table T (COLUMNS) [OPTIONS]` | Declares a CSV table on the folder `T/`. The body becomes `T/0.txt`. |
//! | `== changes T (COLUMNS)` | The same in `debezium-json`, from lines such as `+a,1` and `-a,1`. |
//! | `== file PATH [utf-8-sig\|utf-16]`, `== append PATH`, `== move OLD NEW`, `== remove PATH` | Changes files. |
//! | `== parquet PATH` | Writes the rows of the body, a `SELECT`, as a Parquet file. |
//! | `== query` | Runs the body on fresh state, its last statement as a materialized view, and reads that. |
//! | `== run [FLAGS]` | Runs the tables and the body on the case's lasting state; by default `--until end`. |
//! | `== rows`, `== ordered` | What the last run printed below its header: in any order, or in this one. |
//! | `== written FOLDER` | The rows of a sink's JSON files. |
//! | `== error`, `== says` | The last run exited 1, or 0, and its stderr holds each of these lines. |
//!
//! `@7` is 7 seconds after 2026-01-01. `\r` and `\t` are what they are in Rust, and a closing `\c` drops the last newline.
//! Each case runs in every [`Mode`].

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use chrono::{NaiveDate, NaiveDateTime, TimeDelta};
use regex::{Captures, Regex};
use serde_json::json;

use crate::process::{Ended, Folder, parquet, sorted, written};
use crate::saved_files::utf_16;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    OneWorker,
    /// Three workers, one row at a time, and barriers all the time.
    Crowded,
    /// Each run is split over several processes with different numbers of workers, with windows open
    /// in between. The first process of a `query` sees only half of its input.
    Restarted,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).unwrap()
}

fn expand(body: &str) -> String {
    static MOMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\B@(-?\d+(?:\.\d+)?)"));
    let origin = NaiveDate::from_ymd_opt(2026, 1, 1).unwrap().and_hms_opt(0, 0, 0).unwrap();
    let moment = |found: &Captures<'_>| {
        let millis = (found[1].parse::<f64>().unwrap() * 1000.0).round() as i64;
        (origin + TimeDelta::milliseconds(millis)).format("%F %T%.3f").to_string()
    };
    let body =
        if body.trim().is_empty() { String::new() } else { format!("{}\n", body.trim_end_matches('\n')) };
    MOMENT
        .replace_all(&body.replace("\\r", "\r").replace("\\t", "\t").replace("\\c\n", ""), moment)
        .into_owned()
}

/// One spelling for each time and number.
fn canonical(cell: &str) -> String {
    match cell.replacen(' ', "T", 1).trim_end_matches('Z').parse::<NaiveDateTime>() {
        Ok(time) => time.to_string(),
        Err(_) if cell.contains('.') && !cell.contains('e') && cell.parse::<f64>().is_ok() => {
            cell.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        Err(_) => cell.to_owned(),
    }
}

fn csv_row(line: &str) -> Vec<String> {
    static CELL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?:"((?:[^"]|"")*)"|([^,]*)),"#));
    CELL.captures_iter(&format!("{line},"))
        .map(|cell| canonical(&cell.extract::<1>().1[0].replace("\"\"", "\"")))
        .collect()
}

fn json_row(line: &str) -> Vec<String> {
    static VALUE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"":(?:"((?:[^"\\]|\\.)*)"|null()|([^,}]*))"#));
    VALUE.captures_iter(line).map(|value| canonical(value.extract::<1>().1[0])).collect()
}

/// Lines such as `+a,1` as Debezium's records, for a table with these `columns`.
fn debezium(columns: &str, lines: &str) -> String {
    static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\(|, )`?([a-z_]\w*)`? [A-Z]"));
    let record = |line: &str| {
        let cells = NAME.captures_iter(columns).zip(line[1..].split(','));
        let row: BTreeMap<_, _> = cells
            .map(|(name, cell)| (name[1].to_owned(), Some(cell).filter(|cell| !cell.is_empty())))
            .collect();
        format!(
            "{}\n",
            if line.starts_with('+') {
                json!({"op": "c", "after": row})
            } else {
                json!({"op": "d", "before": row})
            }
        )
    };
    lines.lines().map(record).collect()
}

struct Case {
    mode: Mode,
    folder: Folder,
    tables: String,
    /// The tables whose one file can be cut in two without changing which rows are late.
    cuttable: Vec<String>,
    last: Option<Ended>,
    /// Whether the last run failed, and no section has expected that.
    must_fail: bool,
}

impl Case {
    fn declare(&mut self, header: &str, format: &str, body: &str) {
        let (name, rest) = header.split_once(' ').unwrap();
        let (columns, options) =
            rest.split_once(") '").map_or((rest.to_owned(), String::new()), |(columns, options)| {
                (format!("{columns})"), format!(", '{options}"))
            });
        let format =
            if options.contains("'format'") { String::new() } else { format!(", 'format' = '{format}'") };
        self.tables += &format!(
            "CREATE TABLE {name} {columns} WITH ('connector' = 'filesystem', 'path' = '{name}'{format}{options});\n"
        );
        fs::create_dir_all(self.folder.path(name)).unwrap();
        if !body.is_empty() {
            self.folder.write(&format!("{name}/0.txt"), body);
            self.cuttable.extend((!options.contains("unsorted")).then(|| name.to_owned()));
        }
    }

    fn process(&self, script: &str, flags: &str) -> Ended {
        self.folder.run(&format!("{}{script}", self.tables), flags)
    }

    /// Runs `script` on `state`. If it ends in a `SELECT`, a restart comes before that.
    fn run(&mut self, script: &str, state: &str, flags: &str) {
        self.last = Some(match self.mode {
            Mode::OneWorker => self.process(script, &format!("{state} --workers 1 {flags}")),
            Mode::Crowded => self.process(
                script,
                &format!("{state} --workers 3 --batch-rows 1 --checkpoint-interval 1ms {flags}"),
            ),
            Mode::Restarted => {
                match script
                    .find("\nSELECT")
                    .filter(|_| script.starts_with("CREATE MATERIALIZED") || state.ends_with("fresh"))
                {
                    Some(select) => {
                        let (definitions, select) =
                            script.split_at(script.rfind(";\nSELECT").map_or(select, |end| end + 1));
                        let first =
                            self.process(definitions, &format!("{state} --workers 3 --until caught-up"));
                        if first.code == Some(0) {
                            self.process(select, &format!("{state} --workers 2 {flags}"))
                        } else {
                            first
                        }
                    }
                    None => self.process(script, &format!("{state} --workers 2 {flags}")),
                }
            }
        });
        self.must_fail = self.last.as_ref().is_some_and(|last| last.code != Some(0));
    }

    fn query(&mut self, select: &str) {
        drop(fs::remove_dir_all(self.folder.path("fresh")));
        let (before, select) = select.split_at(select.trim().rfind(";\n").map_or(0, |end| end + 2));
        let view = format!("{before}CREATE MATERIALIZED VIEW answer AS {};", select.trim());
        if self.mode == Mode::Restarted {
            // A lookup would find the half that is there.
            let is_looked_up = |table: &String| {
                self.tables.contains("PROCTIME") && view.contains(&format!("{table} FOR SYSTEM_TIME"))
            };
            let alone = self
                .cuttable
                .iter()
                .filter(|table| !is_looked_up(table))
                .filter(|table| fs::read_dir(self.folder.path(table)).unwrap().count() == 1);
            let files: Vec<_> = alone
                .map(|table| format!("{table}/0.txt"))
                .map(|file| (fs::read(self.folder.path(&file)).unwrap(), file))
                .collect();
            files.iter().for_each(|(text, file)| self.folder.write(file, &text[..text.len() / 2]));
            // A failure here comes again in the run that follows, which is checked.
            self.process(&view, "--state fresh --workers 1 --until caught-up");
            files.iter().for_each(|(text, file)| self.folder.append(file, &text[text.len() / 2..]));
        }
        self.run(&format!("{view}\nSELECT * FROM answer"), "--state fresh", "--until end");
    }

    fn step(&mut self, header: &str, body: &str) {
        let (verb, rest) = header.split_once(' ').unwrap_or((header, ""));
        assert!(verb == "error" || !self.must_fail, "{}", self.last.as_ref().unwrap().stderr);
        let expected = || body.lines().map(csv_row).collect::<Vec<_>>();
        let printed = || self.last.as_ref().unwrap().stdout.lines().skip(1).map(csv_row).collect::<Vec<_>>();
        match (verb, rest.split_once(' ')) {
            ("table", _) => self.declare(rest, "csv", body),
            ("changes", _) => self.declare(rest, "debezium-json", &debezium(rest, body)),
            ("file", Some((name, "utf-8-sig"))) => self.folder.write(name, format!("\u{feff}{body}")),
            ("file", Some((name, "utf-16"))) => {
                self.folder.write(name, utf_16(&format!("\u{feff}{body}"), u16::to_le_bytes))
            }
            ("file", None) => self.folder.write(rest, body),
            ("parquet", None) => self.folder.write(rest, parquet(body)),
            ("append", None) => self.folder.append(rest, body),
            ("move", Some((old, new))) => fs::rename(self.folder.path(old), self.folder.path(new)).unwrap(),
            ("remove", None) => fs::remove_file(self.folder.path(rest)).unwrap(),
            ("query", _) => self.query(body),
            ("run", _) => self.run(body, "--state state", if rest.is_empty() { "--until end" } else { rest }),
            ("rows", _) => assert_eq!(sorted(printed()), sorted(expected())),
            ("ordered", _) => assert_eq!(printed(), expected()),
            ("written", _) => assert_eq!(
                sorted(written(&self.folder.path(rest)).iter().map(|line| json_row(line)).collect()),
                sorted(expected())
            ),
            ("error" | "says", _) => {
                let last = self.last.as_ref().unwrap();
                let folded =
                    Ended { code: last.code, stdout: String::new(), stderr: last.stderr.to_lowercase() };
                folded.assert_says(
                    i32::from(verb == "error"),
                    &body.to_lowercase().lines().collect::<Vec<_>>(),
                );
                self.must_fail = false;
            }
            ("end", _) => {}
            _ => panic!("there is no section `{header}`"),
        }
    }
}

fn run_file(text: &str) {
    let cases: Vec<_> = text.split("\n== case ").skip(1).collect();
    assert!(!cases.is_empty());
    let mut failed = Vec::new();
    for (text, mode) in cases
        .iter()
        .flat_map(|text| [Mode::OneWorker, Mode::Crowded, Mode::Restarted].map(|mode| (text, mode)))
    {
        let mut sections = text
            .split("\n== ")
            .chain(["end"])
            .map(|section| section.split_once('\n').unwrap_or((section, "")));
        let name = format!("{} ({mode:?})", sections.next().unwrap().0);
        let mut case = Case {
            mode,
            folder: Folder::new(),
            tables: String::new(),
            cuttable: Vec::new(),
            last: None,
            must_fail: false,
        };
        // A panic names its thread, and so its case.
        let run = || sections.for_each(|(header, body)| case.step(header, &expand(body)));
        if let Err(panic) = std::thread::scope(|scope| {
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, run).unwrap().join()
        }) {
            failed.push(format!("{name}: {}", panic.downcast_ref::<String>().map_or("", String::as_str)));
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

macro_rules! case_files {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            run_file(include_str!(concat!("../cases/", stringify!($name), ".txt")));
        }
    )*};
}

case_files!(catalog core errors files flows lookups operators queries side_inputs sql tables);
