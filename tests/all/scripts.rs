//! `tidegate test`, `tidegate sql`, and the manual's SQL.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::process::{Collected, Ended, Folder, Killed, files_under, sorted, wait_for};

fn project(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The code blocks of a page of the manual, each with its language.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

#[test]
fn the_scripted_tests_pass_also_in_chaos() {
    let folder = Folder::new();
    folder.copy(&project("tests/scripts"), "scripts");
    folder.copy(&project("examples/fraud"), "fraud");
    let manual = blocks(include_str!("../../docs/testing.md"));
    for (language, name) in [("sql", "spent.sql"), ("text", "spent.test")] {
        folder.write(name, manual.iter().find(|block| block.0 == language).unwrap().1);
    }
    let run = folder
        .tidegate("test --chaos --runs 5 scripts/clock.test scripts/late.test fraud/fraud.test spent.test");
    assert_eq!(run.code, Some(0), "{}", run.stdout);
}

#[test]
fn a_failed_test_shows_its_line_and_a_diff_and_the_others_still_run() {
    let folder = Folder::new();
    let setup = "sql CREATE TABLE t (v INT); CREATE MATERIALIZED VIEW m AS SELECT v FROM t\npush t\n  1\n  2\nbarrier\n";
    folder.write("a.test", format!("{setup}test wrong\nexpect output m\n  +I,1\n  +I,3\ntest empty\ntest right\nexpect query SELECT SUM(v) FROM m\n  3\n"));
    folder.write("b.test", "barier\n");
    let run = folder.tidegate("test a.test b.test");
    run.assert_says(1, &["1 passed, 3 failed"]);
    let expected = [
        "FAILED  a.test: wrong",
        "  line 7: the rows differ:",
        "             +I,1",
        "  missing    +I,3",
        "  unexpected +I,2",
        "FAILED  a.test: empty",
        "  line 5: the test expects nothing; add an `expect`",
        "ok      a.test: right",
        "FAILED  b.test",
        "  line 1: there is no command `barier`; did you mean `barrier`?",
    ];
    assert_eq!(Vec::from_iter(run.stdout.lines()), expected);
}

#[test]
fn chaos_finds_an_answer_that_hangs_on_a_race_and_its_seed_replays_it() {
    let folder = Folder::new();
    let rows = (1..=12).map(|v| format!("push t{}\n  {v}\n", v % 2)).collect::<String>();
    folder.write(
        "a.test",
        format!(
            "sql CREATE SCHEMA s; USE s; CREATE TABLE t0 (v INT) WITH ('connector' = 'datagen'); CREATE TABLE t1 (v INT) WITH ('connector' = 'datagen');
               CREATE VIEW t AS SELECT v FROM t0 UNION ALL SELECT v FROM t1;
               CREATE MATERIALIZED VIEW m AS SELECT SUM(v) AS total, LAST_VALUE(v) AS last FROM t\n{rows}barrier
test sum\nexpect query SELECT total FROM m\n  78\ntest last\nexpect query SELECT last FROM m\n  12\n"
        ),
    );
    folder.tidegate("test a.test").assert_says(0, &["2 passed"]);
    // About one seed in sixteen finds it.
    let found = folder.tidegate("test --chaos --runs 100 a.test");
    found.assert_says(1, &["1 passed, 1 failed"]);
    assert!(found.stdout.contains("FAILED  a.test: last"), "{}", found.stdout);
    let replay = found.stdout.split_once("Replay it with").unwrap().1;
    assert_eq!(folder.tidegate(&format!("test a.test {replay}")).stdout, found.stdout);
}

#[test]
fn a_warning_comes_once_however_many_runs_meet_it() {
    let folder = Folder::new();
    folder.write(
        "a.test",
        "sql CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
           CREATE MATERIALIZED VIEW m AS SELECT COUNT(*) AS n FROM HOP(TABLE t, DESCRIPTOR(ts), INTERVAL '2' MINUTE, INTERVAL '1' MINUTE)
           GROUP BY window_start, window_end\nexpect query SELECT COUNT(*) FROM m\n  0\n",
    );
    let run = folder.tidegate("test --chaos --runs 3 a.test");
    run.assert_says(0, &["1 passed"]);
    assert_eq!(run.stderr.matches("has gaps").count(), 1, "{}", run.stderr);
}

#[test]
fn the_prompt_takes_several_lines_outlives_an_error_and_keeps_a_history() {
    // `script` lends it a terminal.
    let (folder, mut command) = (Folder::new(), Command::new("script"));
    command.args(["-qefc", "\"$TIDEGATE\" sql --state state", "/dev/null"]).current_dir(folder.path(""));
    command.envs([
        ("TIDEGATE", env!("CARGO_BIN_EXE_tidegate")),
        ("TIDEGATE_HISTORY", "history"),
        ("TERM", "dumb"),
    ]);
    let mut prompt = Killed(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut keys, screen) =
        (prompt.0.stdin.take().unwrap(), Collected::from(prompt.0.stdout.take().unwrap()));
    write!(keys, "CREATE TABLE t (s STRING);\nSELECT z FROM t;\nINSERT INTO t\nVALUES ('a;\nb');\nSELECT CHAR_LENGTH(s) AS chars\nFROM t;\n").unwrap();
    wait_for("the table", || screen.so_far().contains("| chars |\n+-------+\n| 4     |").then_some(()));
    assert!(screen.so_far().contains("there is no column `z`"));

    assert_eq!(
        folder.piped("sql --state state --read-only --format csv", "SELECT COUNT(*) FROM t").lines(),
        ["count(*)", "1"]
    );
    folder.piped("sql --state state --read-only", "DELETE FROM t").assert_says(1, &["read-only"]);
    folder.piped("sql --state state", "SELECT 1").assert_says(1, &["process"]);

    writeln!(keys, "exit").unwrap();
    assert!(wait_for("the exit", || prompt.0.try_wait().unwrap()).success());
    assert!(std::fs::read_to_string(folder.path("history")).unwrap().contains("SELECT z FROM t;"));
}

#[test]
fn explain_previews_what_a_replacement_keeps_and_resets_and_changes_nothing() {
    let (folder, table) = (
        Folder::new(),
        "CREATE TABLE t (k INT, v INT) WITH ('retention' = '1 h'); SET 'flow.on-mismatch' = 'reset-state';",
    );
    let view = |call| {
        format!(
            "CREATE MATERIALIZED VIEW m AS SELECT {call}(total) AS x FROM (SELECT k, SUM(v) AS total FROM t GROUP BY k);"
        )
    };
    folder
        .run(&format!("{table} {} INSERT INTO t VALUES (1, 5)", view("SUM")), "--state state")
        .assert_says(0, &["without bound"]);
    folder.write("new.sql", format!("{table} {}", view("COUNT")));
    let plan = folder.tidegate("explain new.sql --state state --replace").lines().join("\n");
    for part in [
        "UNBOUNDED: a row for each k",
        "keeps the state of `Scan t`",
        "discards the state of",
        "`Aggregate SUM(total)",
    ] {
        assert!(plan.contains(part), "no {part:?} in:\n{plan}");
    }
    let run = folder.run(&format!("{table} {} SELECT * FROM m", view("SUM")), "--state state");
    assert_eq!((run.lines(), run.stderr.contains("without bound")), (vec!["x", "5"], false));
}

/// A `sql` block that a `csv` block follows is a query, which runs both as a `SELECT` and as a flow. Any other runs as it is, in order.
fn check_answers(page: &str) -> usize {
    let (folder, page) = (Folder::new(), blocks(page));
    let (mut definitions, mut queries) = (String::new(), 0);
    for (place, &(language, text)) in page.iter().enumerate() {
        match (language, page.get(place + 1)) {
            ("sql", Some(&("csv", answer))) => {
                let (before, select) = text.split_at(text.trim().rfind(";\n").map_or(0, |end| end + 2));
                for script in [
                    text.to_owned(),
                    format!("{before}CREATE MATERIALIZED VIEW answer AS {select} SELECT * FROM answer"),
                ] {
                    let run = folder.run(&format!("{definitions}{script}"), "--workers 2");
                    assert_eq!(sorted(run.lines()), sorted(answer.lines().collect()), "{script}");
                }
                queries += 1;
            }
            ("sql", _) => definitions += text,
            (file, _) if let Some((_, name)) = file.split_once(' ') => folder.write(name, text),
            _ => {}
        }
    }
    queries
}

#[test]
fn the_manual_gives_the_answers_that_it_prints() {
    assert!(check_answers(include_str!("../../docs/queries.md")) >= 15);
    assert!(check_answers(include_str!("../../docs/side-inputs.md")) >= 2);
}

/// A block with a name is a file, and a block of commands is followed by what they print.
#[test]
fn the_tutorial_prints_what_it_shows() {
    let (folder, page) = (Folder::new(), blocks(include_str!("../../docs/tutorial.md")));
    let (binaries, mut commands) = (Path::new(env!("CARGO_BIN_EXE_tidegate")).parent().unwrap(), 0);
    for (&(label, text), &(_, next)) in page.iter().zip(&page[1..]) {
        if let Some((_, name)) = label.split_once(' ') {
            folder.write(name, text);
        } else if label == "sh" {
            let mut shell = Command::new("/bin/sh");
            let run = Ended::from(
                shell
                    .args(["-ec", text])
                    .env("PATH", binaries)
                    .current_dir(folder.path(""))
                    .output()
                    .unwrap(),
            );
            assert_eq!((run.code, &run.stdout[..]), (Some(0), next), "{text}{}", run.stderr);
            commands += 1;
        }
    }
    assert!(commands >= 5);
}

#[test]
fn each_link_of_the_manual_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches(['#', ' '])
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.to_lowercase().replace(' ', "-")
    };
    let (link, mut broken) = (regex::Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap(), Vec::new());
    let pages = files_under(&project("docs")).into_iter().chain([project("README.md")]);
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        for found in link.captures_iter(&std::fs::read_to_string(&page).unwrap()) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has = |wanted: regex::Match<'_>| {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted.as_str())
            };
            if !target.exists() || !found.get(2).is_none_or(has) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_example_of_zones_picks_up_its_changed_file() {
    let run =
        Command::new(project("examples/zones/run.sh")).arg(env!("CARGO_BIN_EXE_tidegate")).output().unwrap();
    let trips = String::from_utf8(run.stdout).unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    assert!(trips.rfind("unknown").unwrap() < trips.find("Airport").unwrap(), "{trips}");
}
