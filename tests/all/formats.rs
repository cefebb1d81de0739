//! State that earlier releases wrote.

use std::path::Path;

use crate::process::{Folder, contents, files_under, parquet, sorted};

/// A copy of a fixture, as the folder `job`.
fn fixture(name: &str) -> Folder {
    let folder = Folder::new();
    folder.copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name), "job");
    folder
}

#[test]
fn state_in_format_1_resumes_whole() {
    let folder = fixture("format-1");
    folder.append("job/in/0.csv", "a,8,5.00,4.0,2026-01-01 00:01:20\n");
    folder.append(
        "job/job.sql",
        "SELECT * FROM ever ORDER BY k; SELECT * FROM hops ORDER BY window_end;
         SELECT flow, `position`, reason FROM system.rejected_rows",
    );
    let run = folder.tidegate("run job/job.sql --state job/state --until end --format csv --workers 3");
    let expected = [
        "k,c,n,d,f,ts",
        "a,3,13,3.000000,7.0,2026-01-01T00:01:20",
        "b,1,2,2.000000,1.5,2026-01-01T00:01:10",
        "window_end,k,n",
        "2026-01-01T00:01:00,a,1",
        "2026-01-01T00:02:00,a,15",
        "2026-01-01T00:03:00,a,10",
        "flow,position,reason",
        "hops,\"in/0.csv, line 4\",late",
    ];
    assert_eq!(run.lines(), expected);
    run.assert_says(0, &["flow `ever`: 1 row in", "flow `hops`: 1 row in"]);
}

/// The first run stopped with windows, joins and matches open. Resumed, each view must be as if one run had read all the input.
#[test]
fn every_operators_state_in_format_1_resumes_whole() {
    let folder = fixture("format-1-operators");
    for file in ["events.csv", "prices.json"] {
        folder.append(
            &format!("job/{file}"),
            std::fs::read(folder.path(&format!("job/later-{file}"))).unwrap(),
        );
    }
    let job = std::fs::read_to_string(folder.path("job/job.sql")).unwrap();
    let views: Vec<_> =
        job.split("MATERIALIZED VIEW ").skip(1).filter_map(|rest| rest.split(' ').next()).collect();
    let selects = views.iter().map(|view| format!("SELECT '{view}' AS name, * FROM {view};"));
    folder.append(
        "job/job.sql",
        format!("UPDATE stock SET n = n + 1 WHERE k = 'a'; {}", selects.collect::<String>()),
    );
    let [resumed, afresh] = ["state", "fresh"].map(|state| {
        folder.tidegate(&format!("run job/job.sql --state job/{state} --until end --format csv --workers 3"))
    });
    assert_eq!(sorted(resumed.lines()), sorted(afresh.lines()));
    assert!(views.iter().all(|view| resumed.stdout.contains(&format!("\n{view},"))), "{}", resumed.stdout);
    resumed.assert_says(0, &["flow `sessions`: 4 rows in"]);
}

/// The first run was killed after a barrier had passed its join, which had stored rows that it had not begun.
#[test]
fn the_backlog_of_a_join_in_format_1_resumes_whole() {
    let folder = fixture("format-1-backlog");
    let pairs =
        || folder.piped("sql --state job/state --read-only --format csv", "SELECT n, total FROM pairs");
    assert_eq!(pairs().lines(), ["n,total", "7055,12741330"]);
    folder
        .tidegate("run job/job.sql --state job/state --until caught-up --workers 3")
        .assert_says(0, &["`pairs`: 0 rows in"]);
    // Each of 1 to 200 with each.
    assert_eq!(pairs().lines(), ["n,total", &format!("40000,{}", 20_100 * 20_100)]);
}

#[test]
fn an_index_and_a_parquet_position_in_format_1_resume_whole() {
    let folder = fixture("format-1-indexes");
    let job = std::fs::read_to_string(folder.path("job/job.sql")).unwrap();
    let mut expected = vec!["id,name", "1,Astoria"];
    for (id, action, row) in [(2, "", "2,Battery"), (3, "REFRESH INDEX by_id INCREMENTAL;", "3,Battery Park")]
    {
        folder.write("job/job.sql", format!("{job}{action}"));
        let run = || folder.tidegate("run job/job.sql --state job/state --until caught-up --format csv");
        run().assert_says(0, &[]);
        folder.write(&format!("job/trips/{id}.parquet"), parquet(&format!("SELECT {id} AS id, 2 AS zone")));
        run().assert_says(0, &["flow `named`: 1 row in"]);
        folder.append("job/job.sql", "SELECT * FROM named ORDER BY id");
        expected.push(row);
        assert_eq!(run().lines(), expected);
    }
}

/// The first run was backed up and killed with two committed rows in its sinks' hidden files.
#[test]
fn hidden_sink_files_and_a_backup_in_format_1_resume_whole() {
    for restores in [false, true] {
        let folder = fixture("format-1-sinks");
        if restores {
            std::fs::remove_dir_all(folder.path("job/state")).unwrap();
            for path in files_under(&folder.path("job")) {
                if path.extension().is_some_and(|end| end == "inprogress") {
                    std::fs::remove_file(path).unwrap();
                }
            }
            folder.tidegate("restore job/backup --state job/state").assert_says(0, &[]);
        }
        folder.append("job/in.csv", "4,four\n");
        folder
            .tidegate("run job/job.sql --state job/state --until caught-up")
            .assert_says(0, &["`to_csv`: 1 row in"]);
        for format in ["csv", "parquet"] {
            let select = format!(
                "CREATE TABLE t (id INT, name STRING) WITH ('connector' = 'filesystem', 'path' = 'job/{format}', 'format' = '{format}');
                 SELECT * FROM t ORDER BY id"
            );
            assert_eq!(folder.run(&select, "").lines(), ["id,name", "1,one", "2,two", "3,three", "4,four"]);
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name_and_left_untouched() {
    let witness = [&[2], &xxhash_rust::xxh3::xxh3_64(&[2]).to_le_bytes()[..]].concat();
    for (file, newer, words) in [
        ("FORMAT", &b"tidegate state 2\n"[..], "\"tidegate state 2\""),
        ("db/WITNESS", &witness, "has format 2"),
    ] {
        let folder = fixture("format-1-sinks");
        folder.write(&format!("job/state/{file}"), newer);
        let before = contents(&folder.path("job"));
        for command in ["run job/job.sql", "sql --read-only", "backup elsewhere"] {
            folder.tidegate(&format!("{command} --state job/state")).assert_says(1, &[words]);
            assert!(contents(&folder.path("job")) == before, "`{command}` changed it");
        }
    }
}
