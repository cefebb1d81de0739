//! `kill -9`, and power cuts.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use fastrand::Rng;
use rustix::process::Signal;

use super::{ROWS_PER_SLICE, Trial, with_shim};
use crate::process::{Folder, files_under, for_seeds, wait_for, written};

/// Kills the job once for each slice of its input, and calls `after_kill` each time.
fn survive(folder: Folder, kills: usize, mut rng: Rng, mut after_kill: impl FnMut(&Folder)) {
    let (mut trial, mut shown) = (Trial::new(folder, kills, &mut rng), Vec::new());
    for _ in 0..kills {
        trial.feed();
        let (process, folder) = (trial.start(&mut rng), &trial.folder);
        match rng.u8(..6) {
            // While it opens the store.
            0 => wait_for("the lock", || {
                let owner = fs::read_to_string(folder.path("state/OWNER")).ok()?;
                (owner.trim() == process.pid().to_string()).then_some(())
            }),
            // While its flows recover.
            1 => drop(process.address()),
            2 | 3 => {
                process.wait_for_metric("tidegate_rows_in_total", rng.usize(1..5 * ROWS_PER_SLICE / 2) as f64)
            }
            _ => process.wait_for_metric("tidegate_commit_latency_seconds_count", rng.u8(1..12).into()),
        }
        assert_eq!(process.stop_with(Signal::KILL).code, None);
        after_kill(folder);
        let before = std::mem::replace(&mut shown, written(&folder.path("copied")));
        assert!(before.iter().all(|row| shown.binary_search(row).is_ok()), "a row that was shown is gone");
    }
    assert!(!shown.is_empty(), "the killed processes committed nothing");
    trial.finish();
}

#[test]
fn thirty_kills_change_nothing_in_the_sinks() {
    for_seeds(1, |rng| survive(Folder::new(), 30, rng, |_| {}));
}

/// Cuts each file that the job wrote to somewhere between its last sync and its end. Returns how many bytes that took.
fn cut_power(folder: &Folder, durable: &mut HashMap<(u64, u64), u64>, rng: &mut Rng) -> u64 {
    for line in fs::read_to_string(folder.path("synced")).unwrap_or_default().lines() {
        let [inode, born, bytes] = Vec::from_iter(line.split(' ').map(|number| number.parse().unwrap()))[..]
        else {
            panic!("{line}")
        };
        let known = durable.entry((inode, born)).or_default();
        *known = bytes.max(*known);
    }
    folder.write("synced", "");
    let mut lost = 0;
    // It is hardest on the witness to outlive what it speaks of.
    let files = files_under(&folder.path("")).into_iter().filter(|path| !path.ends_with("WITNESS"));
    for path in files.filter(|path| path.parent() != Some(&folder.path(""))) {
        let file = fs::metadata(&path).unwrap();
        let born =
            file.created().map_or(0, |time| time.duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64);
        let known = durable.entry((file.ino(), born)).or_default();
        *known =
            if rng.bool() { file.len().min(*known) } else { rng.u64(file.len().min(*known)..=file.len()) };
        File::options().write(true).open(path).unwrap().set_len(*known).unwrap();
        lost += file.len() - *known;
    }
    lost
}

#[test]
fn the_loss_of_all_that_is_not_synced_changes_nothing_in_the_sinks() {
    for_seeds(1, |mut rng| {
        let (mut durable, mut lost) = (HashMap::new(), 0);
        survive(with_shim(), 15, rng.fork(), |folder| lost += cut_power(folder, &mut durable, &mut rng));
        assert!(lost > 1000, "only {lost} bytes were lost");
    });
}
