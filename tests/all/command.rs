//! The command line: flags, exit codes, signals, output and the summary.

use std::fs;

use rustix::process::Signal;

use crate::process::{Folder, wait_for, written};

const FOLLOWED: &str = "CREATE TABLE t (k STRING, v INT) WITH ('connector' = 'filesystem', 'path' = 'in', 'format' = 'csv', 'source.monitor-interval' = '5ms');";
const COPY: &str = "CREATE TABLE copied WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv') AS SELECT v FROM t;";

fn hourly(delay: &str, options: &str) -> String {
    format!(
        "CREATE TABLE e (v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - {delay}) WITH ('connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv' {options});
         CREATE MATERIALIZED VIEW w AS SELECT SUM(v) AS v FROM TABLE(TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' HOUR)) GROUP BY window_start, window_end;
         SELECT SUM(v) AS total FROM w"
    )
}

#[test]
fn wrong_usage_exits_2_and_a_missing_script_1() {
    let folder = Folder::new();
    for (flags, part) in [
        ("--workers 0", "workers"),
        ("--workers 257", "256"),
        ("--memory 1MiB", "16MiB"),
        ("--memory lots", "256MiB"),
        ("--batch-rows 0", "batch"),
        ("--checkpoint-interval 0s", "1ms"),
        ("--until soon", "caught-up"),
        ("--listen 80", "port"),
    ] {
        folder.run("SELECT 1", flags).assert_says(2, &[part]);
    }
    folder.tidegate("sql --state state --read-only --listen 127.0.0.1:0").assert_says(2, &["--listen"]);
    folder.tidegate("run absent.sql").assert_says(1, &["absent.sql"]);
}

#[test]
fn the_readmes_first_job_does_what_it_says() {
    let (folder, readme) = (Folder::new(), include_str!("../../README.md"));
    let between = |start, end| readme.split_once(start).unwrap().1.split_once(end).unwrap().0;
    let job = between("```sql\n", "```");
    folder.write("trips.csv", between("printf '", "'").replace("\\n", "\n"));
    let hours = ["window_start,zone,takings", "2026-01-01T09:00:00,1,42.50", "2026-01-01T10:00:00,2,8.00"];
    assert_eq!(folder.run(job, "").lines(), hours);
    assert_eq!(folder.run(job, "--state state").lines(), hours[..2]);
    folder.append("trips.csv", format!("{}\n", between("echo '", "'")));
    assert_eq!(folder.run(job, "--state state").lines(), hours);
}

#[test]
fn results_print_in_each_format_and_nothing_else_goes_to_stdout() {
    let folder = Folder::new();
    folder.write("job.sql", "SELECT 1.50 AS Price, '' AS empty, CAST(NULL AS STRING) AS nothing, 'a,\"b\"' AS odd, TIMESTAMP '2026-01-01 10:00:00' AS ts");
    assert_eq!(
        folder.tidegate("run job.sql --format csv").lines(),
        ["Price,empty,nothing,odd,ts", r#"1.50,"",,"a,""b""",2026-01-01T10:00:00"#]
    );
    assert_eq!(
        folder.tidegate("run job.sql --format json").lines(),
        [r#"{"Price":1.50,"empty":"","nothing":null,"odd":"a,\"b\"","ts":"2026-01-01T10:00:00"}"#]
    );
    assert_eq!(
        folder.tidegate("run job.sql").lines()[3],
        r#"| 1.50  |       | NULL    | a,"b" | 2026-01-01 10:00:00 |"#
    );
}

#[test]
fn data_cannot_steer_the_terminal() {
    let folder = Folder::new();
    folder.write("t.csv", "\x1b[2J,1\nb,\x1b[2J\n");
    folder.write("job.sql", "CREATE TABLE t (k STRING, v INT) WITH ('connector' = 'filesystem', 'path' = 't.csv', 'format' = 'csv', 'on-error' = 'reject'); SELECT * FROM t");
    let run = folder.tidegate("run job.sql");
    run.assert_says(0, &["1 row of `t` set aside", "t.csv, line 2"]);
    assert!(run.stdout.contains("[2J") && !run.stdout.contains('\x1b') && !run.stderr.contains('\x1b'));
}

#[test]
fn an_error_shows_its_line_and_a_script_with_bad_syntax_runs_nothing() {
    let folder = Folder::new();
    let run = folder.run("SELECT 1;\nSELECT 2 +;", "--state state");
    run.assert_says(1, &["job.sql, line 2, column 11", "  SELECT 2 +;\n            ^"]);
    assert!(run.stdout.is_empty() && !folder.path("state").exists());
}

#[test]
fn both_remedies_that_the_summary_gives_for_late_rows_work() {
    let folder = Folder::new();
    folder.write(
        "e.csv",
        "1,2026-01-01 09:30:00\n2,2026-01-01 02:10:00\n4,2026-01-01 09:10:00\n8,2026-01-01 08:59:00\n",
    );
    let lossy = folder.run(&hourly("INTERVAL '1' MINUTE", ""), "");
    assert_eq!(lossy.lines(), ["total", "5"]);
    lossy.assert_says(
        0,
        &[
            "2 of 4 rows (50.0%) of `e` came late",
            "'scan.order' = 'unsorted'",
            "INTERVAL '7' HOUR",
            "e.csv, line 2",
        ],
    );
    assert_eq!(folder.run(&hourly("INTERVAL '7' HOUR", ""), "").lines(), ["total", "15"]);
    assert_eq!(
        folder.run(&hourly("INTERVAL '1' MINUTE", ", 'scan.order' = 'unsorted'"), "").lines(),
        ["total", "15"]
    );
}

#[test]
fn with_state_windows_stay_open_and_the_summary_counts_them() {
    let folder = Folder::new();
    folder.write("e.csv", "1,2026-01-01 07:30:00\n2,2026-01-01 08:30:00\n4,2026-01-01 09:10:00\n");
    let run = folder.run(&hourly("INTERVAL '30' MINUTE", ""), "--state state");
    assert_eq!(run.lines(), ["total", "1"]);
    run.assert_says(0, &["3 rows in, 1 out, 2 windows still open", "--until end"]);
}

#[test]
fn the_summary_tells_of_open_sessions_until_they_close() {
    let folder = Folder::new();
    folder.write("e.csv", "1,2026-01-01 07:30:00\n");
    let script = hourly("INTERVAL '1' MINUTE", "").replace("TUMBLE", "SESSION");
    folder.run(&script, "--state state").assert_says(0, &["0 out, some sessions still open", "--until end"]);
    let ended = folder.run(&script, "--state state --until end");
    assert_eq!(ended.lines(), ["total", "1"]);
    assert!(!ended.stderr.contains("open"), "{}", ended.stderr);
}

#[test]
fn a_signal_checkpoints_and_the_next_run_carries_on() {
    let (folder, job) = (Folder::new(), format!("{FOLLOWED}{COPY}"));
    folder.write("in/0.csv", "a,0\n");
    for (round, signal) in [(1, Signal::INT), (2, Signal::TERM)] {
        let process = folder.spawn(&job, "--state state --checkpoint-interval 1h");
        process.wait_for_metric("tidegate_commit_latency_seconds_count", 1.0);
        let before = process.metric("tidegate_rows_in_total");
        folder.write(&format!("in/{round}.csv"), format!("a,{round}\n"));
        process.wait_for_metric("tidegate_rows_in_total", before + 1.0);
        process.stop_with(signal).assert_says(0, &["Stopped by a signal"]);
        assert_eq!(written(&folder.path("out")), ["0", "1", "2"][..=round]);
    }
}

#[test]
fn a_followed_flow_that_meets_a_bad_line_ends_the_run() {
    let folder = Folder::new();
    folder.write("in/0.csv", "a,1\n");
    let process = folder.spawn(&format!("{FOLLOWED}{COPY}"), "");
    process.wait_for_metric("tidegate_commit_latency_seconds_count", 1.0);
    folder.append("in/0.csv", "a,many\n");
    process.wait().assert_says(1, &["flow `copied`: in/0.csv, line 2, column `v`: \"many\""]);
}

#[test]
fn a_changelog_follows_its_input() {
    let (folder, job) = (Folder::new(), format!("{FOLLOWED} SELECT k, SUM(v) AS total FROM t GROUP BY k"));
    folder.write("in/0.csv", "a,1\n");
    folder.run(&job, "").assert_says(1, &["--changelog", "--until caught-up"]);
    assert_eq!(folder.run(&job, "--until caught-up").lines(), ["k,total", "a,1"]);

    let process = folder.spawn(&job, "--changelog --checkpoint-interval 10ms");
    wait_for("the insert", || process.stdout.so_far().contains("+I").then_some(()));
    folder.append("in/0.csv", "a,2\n");
    wait_for("the update", || process.stdout.so_far().contains("+U").then_some(()));
    assert_eq!(process.stop_with(Signal::INT).lines(), ["op,k,total", "+I,a,1", "-U,a,1", "+U,a,3"]);
}

#[test]
fn a_second_process_on_a_state_folder_names_the_first_and_explain_works_beside_it() {
    let (folder, job) = (Folder::new(), format!("{FOLLOWED}{COPY}"));
    folder.write("in/0.csv", "a,1\n");
    let first = folder.spawn(&job, "--state state");
    first.wait_for_metric("tidegate_commit_latency_seconds_count", 1.0);
    folder.tidegate("run job.sql --state state").assert_says(1, &[&format!("process {}", first.pid())]);

    folder.write(
        "next.sql",
        format!(
            "{job} DROP FLOW copied; CREATE MATERIALIZED VIEW n AS SELECT k, COUNT(*) AS n FROM t GROUP BY k"
        ),
    );
    let explained = folder.tidegate("explain next.sql --state state");
    for part in
        ["Shuffle by k", "UNBOUNDED", "resumes flow `copied`", "drops flow `copied`", "creates flow `n`"]
    {
        assert!(explained.lines().iter().any(|line| line.contains(part)), "no {part:?} in {explained:?}");
    }
    first.stop_with(Signal::TERM).assert_says(0, &[]);
    assert_eq!(folder.run("SHOW FLOWS", "--state state --until caught-up").lines(), ["name", "copied"]);
}

#[test]
fn a_folder_that_is_foreign_or_damaged_is_refused() {
    let folder = Folder::new();
    folder.write("photos/cat.png", "");
    folder.run("SELECT 1", "--state photos").assert_says(1, &["not a state folder", "cat.png"]);
    assert_eq!(fs::read_dir(folder.path("photos")).unwrap().count(), 1);

    folder.run("SELECT 1", "--state state").assert_says(0, &[]);
    assert_eq!(fs::read_to_string(folder.path("state/FORMAT")).unwrap(), "tidegate state 1\n");
    fs::remove_dir_all(folder.path("state/db")).unwrap();
    folder.run("SELECT 1", "--state state").assert_says(1, &["has lost its store"]);
}

#[test]
fn a_job_moves_with_its_folder() {
    let folder = Folder::new();
    folder.write("old/job.sql", format!("{FOLLOWED}{COPY}"));
    folder.write("old/in/0.csv", "a,1\n");
    folder.tidegate("run old/job.sql --state old/state --until caught-up").assert_says(0, &["1 row in"]);
    folder.copy(&folder.path("old"), "new");
    fs::remove_dir_all(folder.path("old")).unwrap();
    folder.append("new/in/0.csv", "a,2\n");
    folder.tidegate("run new/job.sql --state new/state --until caught-up").assert_says(0, &["1 row in"]);
    assert_eq!(written(&folder.path("new/out")), ["1", "2"]);
}

#[test]
fn a_start_from_another_folder_does_not_split_a_sinks_output() {
    let folder = Folder::new();
    let input = format!("'{}'", folder.path("in").display());
    folder.write("job/job.sql", format!("{}{COPY}", FOLLOWED.replace("'in'", &input)));
    let run =
        || folder.tidegate("run job/job.sql --state state --until caught-up").assert_says(0, &["1 row in"]);
    folder.write("in/0.csv", "a,1\n");
    run();
    folder.write("in/1.csv", "a,2\n");
    for _ in 0..2 {
        folder
            .piped("sql --state state", "SELECT 1")
            .assert_says(1, &["flow `copied` writes to 'out' under"]);
    }
    folder.piped("sql --state state --read-only", "SELECT 1").assert_says(0, &[]);
    run();
    assert_eq!(written(&folder.path("job/out")), ["1", "2"]);

    fs::create_dir(folder.path("out")).unwrap();
    folder.write("in/2.csv", "a,3\n");
    folder.piped("sql --state state", "SELECT 1").assert_says(0, &["1 row in"]);
    assert_eq!(written(&folder.path("out")), ["3"]);
}

#[test]
fn the_print_sink_shows_each_change_with_its_kind() {
    let script = "CREATE TABLE g (n INT) WITH ('connector' = 'datagen', 'fields.n.kind' = 'sequence', 'fields.n.start' = '1', 'fields.n.end' = '3');
                  CREATE TABLE p WITH ('connector' = 'print') AS SELECT n, 'x' AS x FROM g";
    assert_eq!(Folder::new().run(script, "--workers 1").lines(), ["+I[1, x]", "+I[2, x]", "+I[3, x]"]);
}

#[test]
fn show_create_gives_sql_that_defines_the_same_objects() {
    let folder = Folder::new();
    folder.write("it's/0.csv", "");
    let script = "CREATE SCHEMA s;
        CREATE TABLE s.`odd``Name` (`a b` INT NOT NULL, ts TIMESTAMP_LTZ(3), twice AS `a b` * 2, WATERMARK FOR ts AS ts - INTERVAL '1.5' SECOND, PRIMARY KEY (`a b`) NOT ENFORCED)
          WITH ('connector' = 'filesystem', 'path' = 'it''s', 'format' = 'csv');
        CREATE TABLE hole (n INT, m INT) WITH ('connector' = 'blackhole');
        CREATE VIEW v (x) AS SELECT twice FROM s.`odd``Name`;
        CREATE MATERIALIZED VIEW m AS SELECT COUNT(*) AS n FROM v;
        CREATE FLOW f SINK TO hole (m) AS SELECT x FROM v;
        SHOW CREATE TABLE s.`odd``Name`; SHOW CREATE VIEW v; SHOW CREATE MATERIALIZED VIEW m; SHOW CREATE FLOW f;";
    folder.write("job.sql", script);
    let shown = folder.tidegate("run job.sql --state state --format json");
    let statement = |line: &&str| {
        format!(
            "{};\n",
            serde_json::from_str::<serde_json::Value>(line).unwrap()["statement"].as_str().unwrap()
        )
    };
    folder.write("again.sql", shown.lines().iter().map(statement).collect::<String>());
    assert_eq!(
        folder.tidegate("explain again.sql --state state").lines().iter().rev().take(3).collect::<Vec<_>>(),
        [
            &"  resumes flow `f` with its state",
            &"  resumes flow `m` with its state",
            &"On this state, the script:"
        ]
    );
}

#[test]
fn a_limit_that_abandons_a_flow_holds_up_no_other() {
    let script = "CREATE TABLE g (k BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH (
          'connector' = 'datagen', 'number-of-rows' = '300000', 'fields.k.kind' = 'sequence', 'fields.ts.kind' = 'sequence');
        SELECT COUNT(*) AS n FROM (
          SELECT k FROM TABLE(HOP(TABLE g, DESCRIPTOR(ts), INTERVAL '1' MINUTE, INTERVAL '2' MINUTE)) GROUP BY window_start, window_end, k LIMIT 5
        ) a JOIN g ON a.k = g.k";
    assert_eq!(Folder::new().spawn(script, "--memory 32MiB --workers 2").wait().lines(), ["n", "5"]);
}

#[test]
fn logs_can_be_json_and_have_a_level() {
    let folder = Folder::new();
    let script = "SET 'parallelism.default' = '2';\nSELECT `a\nb`";
    let levels = |flags| {
        let entries = Vec::from_iter(
            folder
                .run(script, flags)
                .stderr
                .lines()
                .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()),
        );
        assert!(
            entries.iter().all(|entry| entry["time"].is_string())
                && entries.last().unwrap()["message"].as_str().unwrap().contains("`a\nb`")
        );
        Vec::from_iter(entries.iter().map(|entry| entry["level"].as_str().unwrap().to_owned()))
    };
    assert_eq!(levels("--log-format json"), ["warn", "error"]);
    assert_eq!(levels("--log-format json --log-level error"), ["error"]);
}

#[test]
fn bash_completes_flags_and_each_commands_help_has_an_example() {
    let folder = Folder::new();
    let ask =
        "COMP_WORDS=(tidegate serve --pg); COMP_CWORD=2; _tidegate tidegate --pg serve; echo $COMPREPLY";
    folder.write("complete.sh", folder.tidegate("completions bash").stdout + ask);
    let completed = std::process::Command::new("bash").arg(folder.path("complete.sh")).output().unwrap();
    assert_eq!(completed.stdout, b"--pg-listen\n");
    for command in ["run", "sql", "serve", "explain", "backup", "restore", "test", "completions"] {
        assert!(
            folder
                .tidegate(&format!("{command} --help"))
                .stdout
                .contains(&format!("\n  tidegate {command} ")),
            "{command}"
        );
    }
}
