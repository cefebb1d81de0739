//! Actions that are killed, that race, that fail and that are scheduled.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};

use rustix::process::{Signal, getpid, kill_process};
use tidegate::blocking::Engine;
use tidegate::{ErrorKind, Result};

use super::{Trap, builder, files_in, metric, number, texts};
use crate::process::{Folder, parquet, sorted, wait_for};

const JOB: &str = "
    CREATE TABLE dim (k INT, v STRING) WITH ('connector' = 'filesystem', 'path' = 'dim', 'format' = 'csv');
    CREATE TABLE asked (round INT, k INT, seen AS PROCTIME());
    CREATE MATERIALIZED VIEW found AS
      SELECT a.round, d.v FROM asked a JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k;";
const CREATE: &str = "CREATE INDEX i ON dim (k) INCLUDE (v) WITH ('buckets' = '4')";
const KEYS: i32 = 20;

/// A file with a row for each key.
fn add(folder: &Folder, name: &str) {
    folder.replace(&format!("dim/{name}.csv"), String::from_iter((0..KEYS).map(|k| format!("{k},{name}\n"))));
}

/// Asserts that the flow finds each key once in each of these files.
#[track_caller]
fn assert_finds(engine: &Engine, files: &str) {
    let round = number(engine, "SELECT COUNT(*) FROM asked");
    engine.table("asked").unwrap().append(Vec::from_iter((0..KEYS).map(|k| (round, k)))).unwrap();
    engine.flush().unwrap();
    let found = format!("SELECT v || COUNT(*) FROM found WHERE round = {round} GROUP BY v ORDER BY v");
    assert_eq!(texts(engine, &found), Vec::from_iter(files.chars().map(|name| format!("{name}{KEYS}"))));
}

fn state(engine: &Engine) -> String {
    texts(engine, "SELECT state FROM system.index_log ORDER BY id DESC LIMIT 1").remove(0)
}

fn index_files(folder: &Folder) -> Vec<std::path::PathBuf> {
    sorted(files_in(folder.path("state/indexes")))
}

/// Runs `statement` in a process that is killed at the first count of `trap`.
fn kill_in(folder: &Folder, statement: &str, trap: &str) {
    assert!(std::env::var_os("VICTIM_RUNS").is_none(), "the test must begin with die_if_victim");
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim.args(["--exact", std::thread::current().name().unwrap()]).current_dir(folder.path(""));
    let output = victim.envs([("VICTIM_RUNS", statement), ("VICTIM_DIES_AT", trap)]).output().unwrap();
    assert_eq!(output.status.signal(), Some(9), "{statement}: {}", String::from_utf8_lossy(&output.stdout));
}

/// In the process that [`kill_in`] starts, runs its statement. A test that uses that must begin with this.
fn die_if_victim() -> Result<()> {
    if let (Ok(statement), Ok(trap)) = (std::env::var("VICTIM_RUNS"), std::env::var("VICTIM_DIES_AT")) {
        let trap = Trap(trap, Arc::new(|| kill_process(getpid(), Signal::KILL).unwrap()));
        let engine = tidegate::Engine::builder().state_dir("state").recorder(trap).open_blocking()?;
        panic!("it was not killed: {:?}", engine.execute(&statement).run());
    }
    Ok(())
}

#[test]
fn after_a_kill_in_any_action_a_cancel_leaves_right_answers_and_no_orphan() -> Result<()> {
    die_if_victim()?;
    const BUILD: &[&str] = &["started", "source_bytes", "files_written"];
    // What comes first, the action, where it dies, its state then and after a cancel, and the files that lookups see.
    let kills: &[(&str, &str, &[&str], [&str; 3])] = &[
        ("DROP INDEX i; VACUUM INDEX i", CREATE, BUILD, ["CREATING", "DOESNOTEXIST", "bcd"]),
        ("", "REFRESH INDEX i FULL", BUILD, ["REFRESHING", "ACTIVE", "abc"]),
        ("", "REFRESH INDEX i INCREMENTAL", BUILD, ["REFRESHING", "ACTIVE", "abc"]),
        ("", "REFRESH INDEX i QUICK", &["started"], ["REFRESHING", "ACTIVE", "abc"]),
        ("", "OPTIMIZE INDEX i QUICK", &["started", "files_written"], ["OPTIMIZING", "ACTIVE", "abc"]),
        ("", "OPTIMIZE INDEX i FULL", &["pages_read", "files_written"], ["OPTIMIZING", "ACTIVE", "abc"]),
        ("", "DROP INDEX i", &["started"], ["DELETING", "ACTIVE", "abc"]),
        ("DROP INDEX i", "RESTORE INDEX i", &["started"], ["RESTORING", "DELETED", "bcd"]),
        (
            "DROP INDEX i",
            "VACUUM INDEX i",
            &["started", "files_removed"],
            ["VACUUMING", "DOESNOTEXIST", "bcd"],
        ),
        (
            "REFRESH INDEX i FULL",
            "VACUUM INDEX i",
            &["started", "files_removed"],
            ["VACUUMINGOUTDATED", "ACTIVE", "bcd"],
        ),
    ];
    for &(first, action, traps, [cut_off, cancelled, seen]) in kills {
        for trap in traps {
            let folder = Folder::new();
            ["a", "b"].into_iter().for_each(|name| add(&folder, name));
            let engine = builder(&folder).open_blocking()?;
            engine.execute(&format!("{JOB} {CREATE}")).run()?;
            add(&folder, "c");
            engine.execute("REFRESH INDEX i INCREMENTAL").run()?;
            add(&folder, "d");
            std::fs::remove_file(folder.path("dim/a.csv")).unwrap();
            assert_finds(&engine, "abc");
            engine.execute(first).run()?;
            engine.close()?;
            let before = index_files(&folder);

            kill_in(&folder, action, trap);
            let engine = builder(&folder).open_blocking()?;
            assert_eq!(state(&engine), cut_off, "{action} at {trap}");
            assert_finds(&engine, seen);
            let refusal = engine.execute("REFRESH INDEX i").run().unwrap_err().to_string();
            assert!(refusal.contains("CANCEL INDEX i"), "{refusal}");
            engine.close()?;
            if *trap == "files_written" {
                assert!(index_files(&folder).len() > before.len());
                kill_in(&folder, "CANCEL INDEX i", "files_removed");
            }

            let engine = builder(&folder).open_blocking()?;
            engine.execute("CANCEL INDEX i").run()?;
            assert_eq!(state(&engine), cancelled, "{action} at {trap}");
            assert_finds(&engine, seen);
            assert_eq!(texts(&engine, "SELECT v FROM dim WHERE k = 3 ORDER BY v"), ["b", "c", "d"]);
            match cut_off {
                "VACUUMING" => assert_eq!(index_files(&folder).len(), 0),
                "VACUUMINGOUTDATED" => {}
                _ => assert_eq!(index_files(&folder), before, "{action} at {trap}"),
            }

            engine.execute(action).run().or_else(|_| engine.execute(CREATE).run())?;
            if state(&engine) == "ACTIVE" {
                engine.execute("REFRESH INDEX i INCREMENTAL; VACUUM INDEX i").run()?;
            }
            assert_finds(&engine, "bcd");
            let listed = number(&engine, "SELECT SUM(files) FROM system.indexes");
            assert_eq!(index_files(&folder).len() as i64, 2 * listed, "{action} at {trap}");
            engine.close()?;
        }
    }
    Ok(())
}

/// An engine with an index that lacks the file `b`, and whose next build calls `meanwhile` as it reads.
fn during_a_refresh(
    folder: &Folder,
    meanwhile: impl FnOnce(&Engine, mpsc::Sender<()>),
) -> (Engine, Result<()>) {
    add(folder, "a");
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel());
    let gate = Arc::new(Mutex::new(None::<mpsc::Receiver<()>>));
    let shared = Arc::clone(&gate);
    let hold = move || {
        if let Some(released) = shared.lock().unwrap().take() {
            arrive.send(()).unwrap();
            _ = released.recv();
        }
    };
    let engine =
        builder(folder).recorder(Trap("source_bytes".into(), Arc::new(hold))).open_blocking().unwrap();
    engine.execute(&format!("{JOB} {CREATE}")).run().unwrap();
    add(folder, "b");
    *gate.lock().unwrap() = Some(released);
    let outcome = std::thread::scope(|scope| {
        let refresh = scope.spawn(|| engine.execute("REFRESH INDEX i FULL").run().map(drop));
        arrived.recv().unwrap();
        meanwhile(&engine, release);
        refresh.join().unwrap()
    });
    (engine, outcome)
}

#[test]
fn of_two_racing_actions_one_wins_and_the_flow_runs_throughout() -> Result<()> {
    let folder = Folder::new();
    let (engine, outcome) = during_a_refresh(&folder, |engine, _release| {
        for rival in ["REFRESH INDEX i INCREMENTAL", "DROP INDEX i", "OPTIMIZE INDEX i"] {
            let error = engine.execute(rival).run().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains("conflict: refresh full is running"), "{error}");
        }
        assert_eq!(texts(engine, "SELECT state FROM system.indexes WHERE progress < 1"), ["REFRESHING"]);
        assert_finds(engine, "a");
    });
    outcome?;
    assert_finds(&engine, "ab");
    let log = texts(&engine, "SELECT state FROM system.index_log ORDER BY id");
    assert_eq!(log, ["CREATING", "ACTIVE", "REFRESHING", "ACTIVE"]);
    engine.close()
}

#[test]
fn a_bad_file_fails_the_action_by_name_and_the_last_version_serves() -> Result<()> {
    let whole = parquet("SELECT 1 AS k, 'b' AS v");
    let files: [(&str, &[u8], &[u8]); 3] = [
        ("csv", b"1,a\n", b"1,b\n2,\"half"),
        ("json", b"{\"k\":1,\"v\":\"a\"}\n", b"{\"k\":1,\"v\":\"b\"}\n{\"k\":2,\"v"),
        ("parquet", &parquet("SELECT 1 AS k, 'a' AS v"), &whole[..whole.len() - 20]),
    ];
    for (format, good, half) in files {
        let folder = Folder::new();
        folder.write("dim/good", good);
        let engine = builder(&folder).open_blocking()?;
        engine.execute(&format!("{} {CREATE}", JOB.replace("csv", format))).run()?;
        let before = index_files(&folder);
        folder.write("dim/half-written", half);
        for mode in ["FULL", "INCREMENTAL"] {
            let error = engine.execute(&format!("REFRESH INDEX i {mode}")).run().unwrap_err();
            assert!(error.to_string().contains("dim/half-written"), "{format} {mode}: {error}");
            assert_eq!((state(&engine), index_files(&folder)), ("ACTIVE".into(), before.clone()));
        }
        // A quick refresh reads no text, so it is the flow that turns the version down.
        assert_eq!(engine.execute("REFRESH INDEX i QUICK").run().is_err(), format == "parquet");
        let epoch = engine.table("asked")?.append([(0, 1)])?;
        let found = engine.query("SELECT v FROM found").after(epoch).run()?;
        assert_eq!(found.deserialize::<(String,)>()?, [("a".into(),)], "{format}");
        engine.close()?;

        let engine = builder(&folder).open_blocking()?;
        engine.table("asked")?.append([(1, 1)])?;
        engine.flush()?;
        assert_eq!(texts(&engine, "SELECT v FROM found"), ["a", "a"], "{format}");
        engine.close()?;
    }
    Ok(())
}

#[test]
fn a_damaged_index_file_is_named_and_a_full_refresh_mends_it() -> Result<()> {
    for extension in ["parquet", "pages"] {
        let folder = Folder::new();
        add(&folder, "a");
        let engine = builder(&folder).open_blocking()?;
        engine.execute(&format!("{JOB} {CREATE}")).run()?;
        engine.close()?;
        for path in index_files(&folder).iter().filter(|path| path.extension().unwrap() == extension) {
            let mut bytes = std::fs::read(path).unwrap();
            bytes[25] ^= 1;
            std::fs::write(path, bytes).unwrap();
        }
        let engine = builder(&folder).open_blocking()?;
        let error = engine.query("SELECT v FROM dim WHERE k = 3").run().unwrap_err().to_string();
        assert!(error.contains(&format!(".{extension} is damaged")), "{error}");
        assert!(error.contains("REFRESH INDEX i FULL"), "{error}");
        engine.execute("REFRESH INDEX i FULL").run()?;
        assert_eq!(texts(&engine, "SELECT v FROM dim WHERE k = 3"), ["a"]);
        assert_finds(&engine, "a");
        engine.close()?;
    }
    Ok(())
}

#[test]
fn an_interval_refreshes_merges_and_vacuums_by_itself() -> Result<()> {
    let (folder, names) = (Folder::new(), "abcdefghijk");
    add(&folder, "a");
    let engine = builder(&folder).open_blocking()?;
    engine.execute(&format!("{JOB} {}", CREATE.replace("'4'", "'4', 'refresh-interval' = '10ms'"))).run()?;
    for files in 2..=names.len() {
        let name = &names[files - 1..files];
        add(&folder, name);
        wait_for("a refresh", || {
            (number(&engine, "SELECT source_files FROM system.indexes") == files as i64).then_some(())
        });
        assert_finds(&engine, &names[..files]);
    }
    wait_for("a vacuum", || (index_files(&folder).len() < 2 * 4 * 8).then_some(()));
    assert_eq!(number(&engine, "SELECT COUNT(*) FROM system.index_log WHERE NOT scheduled"), 2);
    assert!(metric(&engine, "tidegate_index_files_removed_total") > 0.0);
    engine.close()
}

#[test]
fn a_create_that_was_cut_off_runs_again_with_no_help() -> Result<()> {
    die_if_victim()?;
    let folder = Folder::new();
    add(&folder, "a");
    let engine = builder(&folder).open_blocking()?;
    engine.execute(JOB).run()?;
    engine.close()?;
    kill_in(&folder, CREATE, "files_written");
    let engine = builder(&folder).open_blocking()?;
    assert_eq!(state(&engine), "CREATING");
    engine.execute(CREATE).run()?;
    assert_eq!(state(&engine), "ACTIVE");
    assert_eq!(index_files(&folder).len() as i64, 2 * number(&engine, "SELECT files FROM system.indexes"));
    engine.close()
}
