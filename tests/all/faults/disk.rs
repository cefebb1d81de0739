//! Disks that fill or fail, folders that vanish, and a clock that steps back.

use std::fs;

use rustix::io::Errno;
use rustix::process::Signal;

use super::{ROWS_PER_SLICE, Trial, job, with_shim};
use crate::process::{Folder, Running, for_seeds, wait_for, written};

const COMMITS: &str = "tidegate_commit_latency_seconds_count{flow=\"copied\"";

fn wait_for_commits(process: &Running) {
    process.wait_for_metric(COMMITS, process.metric(COMMITS) + 3.0);
}

#[test]
fn a_job_outlasts_failing_writes_and_syncs_and_goes_on_by_itself() {
    let faults = [
        ("write", Errno::NOSPC, "/state/", "No space left"),
        ("write", Errno::IO, ".log", "Input/output error"),
        ("sync", Errno::IO, "/state/", "Input/output error"),
        ("write", Errno::NOSPC, "/copied/", "No space left"),
        ("write", Errno::ROFS, "/copied/", "Read-only file system"),
        ("sync", Errno::IO, "/copied", "Input/output error"),
    ];
    for_seeds(1, |mut rng| {
        let mut trial = Trial::new(with_shim(), 2 * faults.len(), &mut rng);
        for (call, number, files, words) in faults {
            trial.feed();
            let process = trial.start(&mut rng);
            // A flow that cannot start ends the run.
            process.wait_for_metric("tidegate_flow_up", job("").matches(" AS SELECT ").count() as f64);
            process.wait_for_metric("tidegate_rows_in_total", rng.usize(1..ROWS_PER_SLICE) as f64);
            trial.folder.replace("fault", format!("{call} {} {files}", number.raw_os_error()));
            trial.feed();
            process.wait_until_it_says(words);
            process.wait_for_metric("tidegate_flow_restarts_total", 1.0);
            fs::remove_file(trial.folder.path("fault")).unwrap();
            wait_for_commits(&process);
            assert!(!process.stop_with(Signal::KILL).stderr.contains("panicked"));
        }
        trial.finish();
    });
}

#[test]
fn a_sink_folder_that_vanishes_is_waited_for_and_not_made_anew() {
    for_seeds(1, |mut rng| {
        let mut trial = Trial::new(Folder::new(), 3, &mut rng);
        let (sink, away) = (trial.folder.path("copied"), trial.folder.path("away"));
        let mut few_rows = || trial.slices_left.last_mut().unwrap().drain(..100).collect::<Vec<_>>();
        let (first, second) = (few_rows(), few_rows());
        trial.folder.append("e.csv", first);
        let process = trial.start(&mut rng);
        // What is there at the start is shown at once. The next rows fill no file, and so stay hidden.
        let shown = wait_for("a file", || Some(written(&sink).len()).filter(|rows| *rows > 0));
        trial.folder.append("e.csv", second);
        process.wait_for_metric("tidegate_rows_out_total{flow=\"copied\"", shown as f64 + 1.0);
        wait_for_commits(&process);
        fs::rename(&sink, &away).unwrap();
        trial.feed();
        process.wait_until_it_says("held committed rows, and is gone");
        drop(process);
        trial.folder.run(&job(""), "--state state").assert_says(1, &["copied held committed rows"]);
        assert!(!sink.exists());
        fs::rename(&away, &sink).unwrap();
        trial.finish();
    });
}

#[test]
fn a_clock_that_steps_back_loses_no_row_and_repeats_no_window() {
    let folder = with_shim();
    let script = "
        CREATE TABLE e (v INT, seen AS PROCTIME()) WITH ('connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'source.monitor-interval' = '10ms');
        CREATE TABLE counts WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv', 'sink.rolling-policy.rollover-interval' = '1ms') AS
          SELECT window_end, COUNT(*) AS n FROM TUMBLE(TABLE e, DESCRIPTOR(seen), INTERVAL '0.05' SECOND) GROUP BY window_start, window_end";
    let windows = || {
        let split = |line: &String| {
            line.split_once(',').map(|(end, n)| (end.to_owned(), n.parse::<usize>().unwrap()))
        };
        Vec::from_iter(written(&folder.path("out")).iter().filter_map(split))
    };
    let wait_for_rows = |rows: usize| {
        wait_for("the windows", || (windows().iter().map(|(_, n)| n).sum::<usize>() >= rows).then_some(()))
    };
    let start = || folder.spawn(script, "--state state --checkpoint-interval 10ms");
    folder.write("e.csv", "1\n2\n");
    folder.replace("fault", "clock 3600 -");
    let process = start();
    wait_for_rows(2);

    // It steps back both under a running job, and between two runs.
    folder.replace("fault", "clock 1800 -");
    folder.append("e.csv", "3\n4\n5\n");
    process.wait_for_metric("tidegate_rows_in_total", 5.0);
    process.stop_with(Signal::TERM).assert_says(0, &[]);
    fs::remove_file(folder.path("fault")).unwrap();
    folder.append("e.csv", "6\n");
    let process = start();
    process.wait_for_metric("tidegate_rows_in_total", 1.0);
    folder.replace("fault", "clock 7200 -");
    wait_for_rows(6);
    process.stop_with(Signal::TERM).assert_says(0, &[]);
    let windows = windows();
    assert_eq!(windows.iter().map(|(_, n)| n).sum::<usize>(), 6);
    assert!(windows.windows(2).all(|pair| pair[0].0 < pair[1].0), "{windows:?}");
}
