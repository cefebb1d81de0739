//! What the watermark cache is worth, and point deletes against range deletes, over many checkpoints.
//!
//! Rows live for a fixed number of epochs. Each epoch commits without a sync, reads some rows by key, and scans a virtual node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::PrometheusBuilder;
use tidegate_actors::Result;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::EventTime;
use tidegate_actors::metrics::{Metrics, RANGE_TOMBSTONES};
use tidegate_actors::state::{
    Checkpoint, Cleaning, Environment, StateTable, StateTableId, Store, VirtualNode, VirtualNodes,
    encode_time,
};

const EPOCHS: i64 = 3000;
const LIFETIME_EPOCHS: i64 = 60;
const READ_ROWS: usize = 4;

fn row(expiry: i64, number: u32) -> (VirtualNode, Vec<u8>) {
    let key = [&encode_time(EventTime(expiry))[..], &number.to_be_bytes()].concat();
    (VirtualNode::of(&key), key)
}

/// `count` rows are added, and as many expire, at one epoch in `period`. Returns the cells of the result.
fn run(count: u32, period: i64, cleaning: Cleaning) -> Result<String> {
    let (folder, memory) = (tempfile::tempdir().expect("a temporary folder"), MemoryBudget::new(1 << 30));
    let recorder = PrometheusBuilder::new().build_recorder();
    let page = recorder.handle();
    let environment = Environment {
        store: Arc::new(Store::open(folder.path(), memory.store_bytes(), false)?),
        memory,
        metrics: Metrics::new(Arc::new(recorder)),
        batch_rows: 4096,
        clock: Default::default(),
        resumed_from: Default::default(),
        audits: false,
        pace: Default::default(),
        share: None,
    };
    let id = StateTableId { owner: 1, number: 2 };
    let mut table = StateTable::open(&environment, id, VirtualNodes::ALL, Some(cleaning))?;
    let (mut committing, mut reading, mut newest) = (Duration::ZERO, Duration::ZERO, Vec::new());
    for epoch in 0..EPOCHS {
        if epoch % period == 0 {
            newest = (0..count).map(|number| row(epoch + LIFETIME_EPOCHS, number)).collect();
            newest.iter().try_for_each(|(vnode, key)| table.insert(*vnode, key, &[0; 16]))?;
        }
        let (start, mut checkpoint) = (Instant::now(), Checkpoint::default());
        table.commit(EventTime(epoch), &mut checkpoint)?;
        environment.store.commit([&checkpoint])?;
        drop(checkpoint);
        committing += start.elapsed();

        let (start, read, mut found) = (Instant::now(), &newest[..newest.len().min(READ_ROWS)], 0);
        table.get_many(read.iter().map(|(vnode, key)| (*vnode, &key[..])), |_, _| found += 1)?;
        table.scan(read[0].0, &[], None, |_, _| (found += 1, false).1)?;
        reading += start.elapsed();
        assert_eq!(found, read.len() + 1, "a live row went missing");
    }
    let page = page.render();
    let tombstones =
        page.lines().find_map(|line| line.strip_prefix(RANGE_TOMBSTONES.name)).expect("the counter");
    let [commit, read] = [committing, reading].map(|time| (time / EPOCHS as u32).as_micros());
    Ok(format!("{} | {commit} | {read}", tombstones.trim()))
}

fn main() -> Result<()> {
    println!(
        "| Rows that expire | Cleaning | Range tombstones | Commit, µs | Read, µs |\n| --- | --- | --- | --- | --- |"
    );
    let cached = Cleaning::default();
    let ways = [
        ("No cache", Cleaning { uses_cache: false, ..cached }),
        ("Cache, range deletes", Cleaning { point_deletes: false, ..cached }),
        ("Cache, point deletes", cached),
    ];
    for (count, period, ways) in
        [(1000, 60, &ways[..2]), (1000, 1, &ways[..2]), (4, 1, &ways), (12, 1, &ways[1..])]
    {
        let when = if period == 1 { "each commit".to_owned() } else { format!("one commit in {period}") };
        for (name, cleaning) in ways {
            println!("| {count} at {when} | {name} | {} |", run(count, period, *cleaning)?);
        }
    }
    Ok(())
}
