//! Point deletes against range deletes, for commits at which a few rows expire.
//!
//! Each epoch inserts some rows that live for a fixed number of epochs, commits without a sync, and
//! reads some live rows back. The time covers all three, so it includes what tombstones cost readers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_actors::Result;
use tidegate_actors::checkpoint::Checkpoint;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::EventTime;
use tidegate_actors::metrics::Metrics;
use tidegate_actors::operator::Environment;
use tidegate_actors::state::{
    Cleaning, StateTable, StateTableId, Store, VirtualNode, VirtualNodes, encode_time,
};

const EPOCHS: i64 = 5000;
const LIFETIME_EPOCHS: i64 = 50;

fn row(expiry: i64, number: u32) -> (VirtualNode, Vec<u8>) {
    let key = [&encode_time(EventTime(expiry))[..], &number.to_be_bytes()].concat();
    (VirtualNode::of(&key), key)
}

fn run(rows_per_epoch: u32, point_deletes: bool) -> Result<Duration> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let memory = MemoryBudget::new(1 << 30);
    let store = Arc::new(Store::open(folder.path(), memory.share_bytes(), false)?);
    let environment = Environment {
        store,
        memory,
        metrics: Metrics::new(Arc::new(metrics::NoopRecorder)),
        batch_rows: 4096,
        clock: Default::default(),
        resumed_from: Default::default(),
    };
    let cleaning = Cleaning { point_deletes, ..Cleaning::default() };
    let mut table = StateTable::open(
        &environment,
        StateTableId { owner: 1, number: 2 },
        VirtualNodes::ALL,
        Some(cleaning),
    )?;
    let rows = |expiry| (0..rows_per_epoch).map(move |number| row(expiry, number)).collect::<Vec<_>>();
    let (start, mut found) = (Instant::now(), 0);
    for epoch in 0..EPOCHS {
        rows(epoch + LIFETIME_EPOCHS)
            .iter()
            .try_for_each(|(vnode, key)| table.insert(*vnode, key, &[0; 16]))?;
        let mut checkpoint = Checkpoint::default();
        table.commit(EventTime(epoch), &mut checkpoint)?;
        environment.store.commit([&checkpoint])?;
        drop(checkpoint);
        table.get_many(rows(epoch).iter().map(|(vnode, key)| (*vnode, &key[..])), |_, _| found += 1)?;
    }
    assert_eq!(found, i64::from(rows_per_epoch) * (EPOCHS - LIFETIME_EPOCHS), "a live row went missing");
    Ok(start.elapsed() / EPOCHS as u32)
}

fn main() -> Result<()> {
    println!("rows expiring per commit\tpoint deletes\trange deletes");
    for rows in [1, 4, 12] {
        println!("{rows}\t{} µs\t{} µs", run(rows, true)?.as_micros(), run(rows, false)?.as_micros());
    }
    Ok(())
}
