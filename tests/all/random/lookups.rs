//! Lookups in a side input that keeps changing.

use std::collections::BTreeMap;
use std::fs;

use fastrand::Rng;
use tidegate::testing::TestJob;

use super::{Faults, Outcome};
use crate::process::for_seeds;

const KEYS: u32 = 4;
const FILES: &str =
    "(k INT, version INT) WITH ('connector' = 'filesystem', 'path' = 'dim', 'format' = 'csv')";
const FLOW: &str = "
    CREATE TABLE probes (id INT, k INT, seen AS PROCTIME()) WITH ('connector' = 'datagen');
    CREATE MATERIALIZED VIEW answer AS SELECT id, version FROM probes p LEFT JOIN dim FOR SYSTEM_TIME AS OF p.seen AS d ON p.k = d.k";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Loaded,
    Indexed,
    Stored,
}

/// Each version lacks some keys, so that the absence of a row is cached too.
fn row_of(version: u32, key: u32) -> Option<u32> {
    Some(version).filter(|version| !(version + key).is_multiple_of(3))
}

fn publish(job: &mut TestJob, kind: Kind, version: u32, rng: &mut Rng) -> Outcome {
    if kind == Kind::Stored {
        let row = |key| {
            format!("({key}, {})", row_of(version, key).map_or("NULL".to_owned(), |row| row.to_string()))
        };
        return Ok(job.execute(&format!(
            "INSERT INTO dim VALUES {}",
            Vec::from_iter((0..KEYS).map(row)).join(", ")
        ))?);
    }
    let (folder, row) = (job.folder().join("dim"), |key| Some(format!("{key},{}\n", row_of(version, key)?)));
    drop(fs::remove_dir_all(&folder));
    fs::create_dir(&folder)?;
    fs::write(folder.join(format!("{version}.csv")), (0..KEYS).filter_map(row).collect::<String>())?;
    Ok(job.execute(&match kind {
        Kind::Indexed if version == 1 => "CREATE INDEX i ON dim (k) INCLUDE (version)".to_owned(),
        Kind::Indexed => format!("REFRESH INDEX i {}", ["FULL", "INCREMENTAL", "QUICK"][rng.usize(..3)]),
        _ => String::new(),
    })?)
}

/// Returns how many lookups the cache answered since the last start.
fn check(mut rng: Rng) -> Outcome<f64> {
    let kind = [Kind::Loaded, Kind::Indexed, Kind::Stored][rng.usize(..3)];
    let columns = if kind == Kind::Stored { "(k INT PRIMARY KEY NOT ENFORCED, version INT)" } else { FILES };
    let builder = TestJob::builder().seed(rng.u64(..)).workers(rng.usize(1..4)).batch_rows(rng.usize(1..8));
    let (mut job, mut faults) =
        (builder.start(&format!("CREATE TABLE dim {columns}"))?, Faults::new(rng.fork()));
    publish(&mut job, kind, 1, &mut rng)?;
    job.execute(FLOW)?;
    // A probe meets a version from the one at the last barrier before it, up to the one at the first barrier after it.
    let (mut newest, mut committed, mut probes) = (1, 1, Vec::new());
    for steps_left in (0..rng.usize(10..40)).rev() {
        match if steps_left == 0 { 0 } else { rng.u8(..10) } {
            0 | 1 => {
                job.barrier()?;
                committed = newest;
                probes.iter_mut().for_each(|(_, _, last): &mut (_, _, u32)| *last = newest.min(*last));
            }
            2 | 3 => {
                newest += 1;
                publish(&mut job, kind, newest, &mut rng)?;
            }
            4 | 5 => faults.strike(&mut job)?,
            _ => {
                let key = rng.u32(..KEYS);
                job.push("probes", &format!("{},{key}", probes.len()))?;
                probes.push((key, committed, u32::MAX));
            }
        }
    }
    let mut found = BTreeMap::<usize, Vec<Option<u32>>>::new();
    for row in job.output("answer")? {
        let (id, version) = row.strip_prefix("+I,").and_then(|row| row.split_once(',')).ok_or(&*row)?;
        found.entry(id.parse()?).or_default().push(version.parse().ok());
    }
    for (id, (key, first, last)) in probes.into_iter().enumerate() {
        let rows = found.remove(&id).unwrap_or_default();
        if !(first..=last).any(|version| rows == [row_of(version, key)]) {
            return Err(format!(
                "{kind:?}: probe {id} of key {key} found {rows:?}, in the versions {first} to {last}"
            )
            .into());
        }
    }
    Ok(job.metric("tidegate_side_input_cache_hits_total")?)
}

#[test]
fn in_simulation_a_lookup_meets_a_version_of_its_own_time_once() {
    let hits = for_seeds(60, |rng| check(rng).unwrap_or_else(|error| panic!("{error}")));
    assert!(hits.len() < 50 || hits.iter().sum::<f64>() > 0.0, "the cache was never used");
}
