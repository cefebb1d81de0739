//! A scan's positions as they are stored, and what can be read from them while it does not run.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tidegate_actors::Result;
use tidegate_actors::message::EventTime;
use tidegate_actors::state::{StateTableId, Store, record};

use super::clock::Clock;
use super::{PartitionReport, ScanReport};

pub(super) const SOURCE_KEY: &[u8] = b"source";
pub(super) const PARTITION_PREFIX: &[u8] = b"partition/";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct SourceRecord {
    pub(super) watermark: EventTime,
    /// The greatest watermark of a partition that was read to its end.
    pub(super) finished: EventTime,
    pub(super) next_partition: u64,
    /// Whether a listing was ever answered, if only with no partition.
    #[serde(default)]
    pub(super) has_looked: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PartitionRecord<C> {
    pub(super) name: String,
    /// Up to where rows are admitted.
    pub(super) cursor: C,
    pub(super) clock: Clock,
    /// Whether it has data or expects more, and so holds the watermark back.
    pub(super) unread: bool,
}

pub(super) fn partition_key(id: u64) -> Vec<u8> {
    [PARTITION_PREFIX, &id.to_be_bytes()].concat()
}

/// A scan's committed watermark, and each partition's name, watermark and whether it holds the others back.
#[expect(clippy::type_complexity)]
pub(crate) fn stored_watermarks(
    store: &Store,
    table: StateTableId,
) -> Result<(EventTime, Vec<(String, EventTime, bool)>)> {
    let source = record::get::<SourceRecord>(store, table, SOURCE_KEY)?
        .map_or(EventTime::START, |source| source.watermark);
    let partitions = record::list::<PartitionRecord<IgnoredAny>>(store, table, PARTITION_PREFIX)?;
    Ok((
        source,
        partitions
            .into_iter()
            .map(|(_, partition)| (partition.name, partition.clock.watermark, partition.unread))
            .collect(),
    ))
}

/// What the last commit tells of a scan.
pub(crate) fn stored_report(store: &Store, table: StateTableId) -> Result<ScanReport> {
    let (watermark, partitions) = stored_watermarks(store, table)?;
    let laggard =
        partitions.iter().filter(|(_, _, unread)| *unread).min_by_key(|(_, watermark, _)| *watermark);
    Ok(ScanReport {
        watermark,
        moved_at: None,
        partitions: partitions.len(),
        laggard: laggard.cloned().map(|(name, watermark, _)| PartitionReport {
            name,
            watermark,
            has_data: false,
        }),
        lead: partitions.iter().map(|(_, watermark, _)| *watermark).max().unwrap_or(watermark),
        unfinished: None,
        has_future_row: false,
        is_idle: false,
        has_answered: true,
        backlog: None,
        behind_ms: 0,
    })
}

/// A scan's committed position in each partition.
pub(crate) fn stored_cursors<C: DeserializeOwned>(store: &Store, table: StateTableId) -> Result<Vec<C>> {
    Ok(record::list::<PartitionRecord<C>>(store, table, PARTITION_PREFIX)?
        .into_iter()
        .map(|(_, partition)| partition.cursor)
        .collect())
}
