//! What the readers of a scan share under its lock: the partitions, and the source's watermark.
//!
//! The source's watermark is the least of the partitions that have data or expect more. With none left, it is the
//! greatest that any has reached. A partition that gets data starts no lower than it, so it never goes back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use tidegate_actors::message::{EventTime, event_times};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::state::{Checkpoint, StateTableId, Store, record};
use tidegate_actors::{Error, Result};

use super::clock::{Clock, TimeColumn};
use super::stored::{PARTITION_PREFIX, PartitionRecord, SOURCE_KEY, SourceRecord, partition_key};
use super::{Cursor, Decoded, Input, PartitionReport, ScanReport, ScanSetup};

/// A block that is decoded, and the position after it. A read that found nothing has no rows.
pub(super) struct Finished<C> {
    pub(super) cursor: C,
    pub(super) rows: Option<(Decoded, Rejects)>,
}

/// A partition that has data.
struct Active<C> {
    /// Where the next read starts; absent during a read.
    ahead: Option<C>,
    /// Blocks taken and not admitted, in order; each absent until it is decoded.
    blocks: VecDeque<Option<Result<Finished<C>>>>,
    admitted: usize,
    /// Its watermark or, with `ScanSetup::level_by`, the earliest time in its last block.
    level: EventTime,
    /// How far its last block moved that.
    stride_ms: i64,
}

/// The right to read one block.
pub(super) struct Lease<C> {
    pub(super) partition: u64,
    pub(super) number: usize,
    pub(super) cursor: C,
}

pub(super) struct Partitions<C> {
    source: SourceRecord,
    stored_source: Option<SourceRecord>,
    records: BTreeMap<u64, PartitionRecord<C>>,
    active: BTreeMap<u64, Active<C>>,
    /// Those that hold the watermark back.
    holding: BTreeSet<u64>,
    /// Those whose records changed or went since the last barrier.
    dirty: BTreeSet<u64>,
    /// Whether the last listing came before the input had answered, so that a partition's end is not known.
    pub(super) is_awaited: bool,
    warned_of_future: bool,
}

impl<C: Cursor> Partitions<C> {
    pub(super) fn recover(store: &Store, table: StateTableId) -> Result<Self> {
        let stored_source = record::get(store, table, SOURCE_KEY)?;
        let id = |key: Vec<u8>| {
            key.try_into()
                .map(u64::from_be_bytes)
                .map_err(|_| Error::Corrupt("a partition has no id".to_owned()))
        };
        let records = record::list(store, table, PARTITION_PREFIX)?
            .into_iter()
            .map(|(key, partition)| Ok((id(key)?, partition)));
        Ok(Self {
            source: stored_source.unwrap_or(SourceRecord {
                watermark: EventTime::START,
                finished: EventTime::START,
                next_partition: 0,
                has_looked: false,
            }),
            stored_source,
            records: records.collect::<Result<_>>()?,
            active: BTreeMap::new(),
            holding: BTreeSet::new(),
            dirty: BTreeSet::new(),
            is_awaited: false,
            warned_of_future: false,
        })
    }

    /// The positions that have changed since the last barrier.
    pub(super) fn moved(&self) -> Vec<&C> {
        self.dirty.iter().filter_map(|id| Some(&self.records.get(id)?.cursor)).collect()
    }

    pub(super) fn commit(&mut self, table: StateTableId, checkpoint: &mut Checkpoint) -> Result<()> {
        if self.stored_source.replace(self.source) != Some(self.source) {
            checkpoint.put_record(table, SOURCE_KEY, &self.source)?;
        }
        for id in std::mem::take(&mut self.dirty) {
            match self.records.get(&id) {
                Some(partition) => checkpoint.put_record(table, &partition_key(id), partition)?,
                None => checkpoint.delete_record(table, &partition_key(id)),
            }
        }
        Ok(())
    }

    pub(super) fn watermark(&self) -> EventTime {
        self.source.watermark
    }

    /// What the partitions tell. The rest is as of a scan that is not running.
    pub(super) fn report(&self) -> ScanReport {
        let holding = self.holding.iter().map(|id| &self.records[id]);
        let laggard =
            holding.min_by_key(|partition| (partition.clock.watermark, partition.cursor.remaining() > 0));
        let watermarks = self.records.values().map(|partition| partition.clock.watermark);
        ScanReport {
            watermark: self.source.watermark,
            moved_at: None,
            partitions: self.records.len(),
            laggard: laggard.map(|partition| PartitionReport {
                name: partition.name.clone(),
                watermark: partition.clock.watermark,
                has_data: partition.cursor.remaining() > 0,
            }),
            lead: watermarks.max().unwrap_or(self.source.watermark),
            unfinished: self
                .records
                .values()
                .find(|partition| partition.cursor.ends_midway())
                .map(|partition| partition.name.clone()),
            has_future_row: self.warned_of_future,
            is_idle: false,
            has_answered: true,
            backlog: C::UNIT.map(|unit| {
                (self.records.values().map(|partition| partition.cursor.remaining()).sum(), unit)
            }),
            behind_ms: 0,
        }
    }

    pub(super) fn has_data(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether a partition holds the watermark back.
    pub(super) fn holds(&self) -> bool {
        !self.holding.is_empty()
    }

    /// The level of the partition that is furthest behind.
    pub(super) fn level(&self) -> Option<EventTime> {
        self.active.values().map(|active| active.level).min()
    }

    /// Whether a bounded partition has more to come than was listed.
    pub(super) fn awaits_listing(&self) -> bool {
        self.records.values().any(|partition| partition.cursor.unlisted() > 0)
    }

    pub(super) fn blocks_under_way(&self) -> usize {
        self.active.values().map(|active| active.blocks.len()).sum()
    }

    /// Moves the watermark with no row. The end of input closes every window for good.
    pub(super) fn raise_watermark(&mut self, to: EventTime) {
        self.source.watermark = self.source.watermark.max(to);
    }

    /// Lists the input. No block may be under way.
    pub(super) fn list<I: Input<Cursor = C>>(&mut self, input: &I, setup: &ScanSetup) -> Result<()> {
        let mut cursors: BTreeMap<_, _> =
            self.records.iter().map(|(&id, partition)| (id, partition.cursor.clone())).collect();
        if self.source.has_looked {
            input.resume();
        }
        for cursor in input.list(&mut cursors)? {
            cursors.insert(self.source.next_partition, cursor);
            self.source.next_partition += 1;
        }
        self.dirty.extend(self.records.extract_if(.., |id, _| !cursors.contains_key(id)).map(|(id, _)| id));
        self.is_awaited = input.is_awaited();
        self.source.has_looked |= !self.is_awaited;
        self.active.clear();
        self.holding.clear();
        let mut listed = 0;
        for (id, cursor) in cursors {
            let (name, unread) = (cursor.name().to_owned(), cursor.remaining() > 0);
            let known = self.records.get(&id);
            let mut clock = known.map_or(Clock::START, |partition| partition.clock);
            if unread && self.source.watermark == EventTime::END {
                return Err(Error::Input(format!(
                    "table `{}` has new input in {name}, but an earlier run with --until end closed this flow's windows for good. \
                     Use --until caught-up for input that grows. To start afresh, DROP the flow or use a new --state folder",
                    setup.options.policy.name
                )));
            }
            if unread {
                clock.raise_to(self.source.watermark);
                self.active.insert(
                    id,
                    Active {
                        ahead: Some(cursor.clone()),
                        blocks: VecDeque::new(),
                        admitted: 0,
                        level: clock.watermark,
                        stride_ms: 0,
                    },
                );
            } else {
                if !self.is_awaited {
                    clock.raise_to(clock.earned);
                }
                self.source.finished = self.source.finished.max(clock.watermark);
            }
            let unread = unread || cursor.expects_more();
            self.holding.extend(unread.then_some(id));
            listed += cursor.remaining() + cursor.unlisted();
            if known
                .is_none_or(|known| (&known.cursor, known.clock, known.unread) != (&cursor, clock, unread))
            {
                self.records.insert(id, PartitionRecord { name, cursor, clock, unread });
                self.dirty.insert(id);
            }
        }
        self.settle_watermark();
        // The scans of a flow share one measure of progress, so each adds only its own part.
        setup.progress.total.fetch_add(listed, Relaxed);
        Ok(())
    }

    /// What was listed and is not admitted.
    pub(super) fn outstanding(&self) -> u64 {
        self.records
            .values()
            .map(|partition| partition.cursor.remaining() + partition.cursor.unlisted())
            .sum()
    }

    fn settle_watermark(&mut self) {
        let least = self.holding.iter().map(|id| self.records[id].clock.watermark).min();
        self.source.watermark = self.source.watermark.max(least.unwrap_or(self.source.finished));
    }

    /// Leases the next block of the partition that will be furthest behind once the blocks under way
    /// are admitted. If that one is being read or fetched, no other takes its place: it could be far ahead.
    pub(super) fn lease(&mut self, by_name: bool, can_read: impl Fn(&C) -> bool) -> Option<Lease<C>> {
        let only = self.active.keys().filter(|_| by_name).min_by_key(|id| &self.records[id].name).copied();
        let open = self
            .active
            .iter_mut()
            .filter(|(id, _)| only.is_none_or(|only| only == **id))
            .filter(|(_, active)| active.ahead.as_ref().is_none_or(|cursor| cursor.remaining() > 0));
        let (&partition, active) = open.min_by_key(|(_, active)| {
            let expected_ms = active.stride_ms.saturating_mul(active.blocks.len() as i64);
            (active.level.0.saturating_add(expected_ms), active.ahead.is_none())
        })?;
        let cursor = active.ahead.take_if(|cursor| can_read(cursor))?;
        active.blocks.push_back(None);
        Some(Lease { partition, number: active.admitted + active.blocks.len() - 1, cursor })
    }

    /// Lets the next read of a partition start.
    pub(super) fn read_done(&mut self, lease: &Lease<C>) {
        if let Some(active) = self.active.get_mut(&lease.partition) {
            active.ahead = Some(lease.cursor.clone());
        }
    }

    pub(super) fn decode_done(&mut self, partition: u64, number: usize, block: Result<Finished<C>>) {
        if let Some(active) = self.active.get_mut(&partition) {
            active.blocks[number - active.admitted] = Some(block);
        }
    }

    /// Admits a block whose turn it is. An error shows only then, so the first in a file is the one reported.
    /// It keeps its place, since the other readers run on until they are stopped.
    pub(super) fn admit(
        &mut self,
        setup: &ScanSetup,
        is_one_partition: bool,
        admits: impl Fn(u64) -> bool,
        rejects: &mut Rejects,
    ) -> Result<Option<Option<Decoded>>> {
        let next = self.active.iter_mut().filter(|(id, _)| admits(**id)).find_map(|(&id, active)| {
            let block = match active.blocks.front()?.as_ref()? {
                Ok(_) => active.blocks.pop_front()??,
                Err(error) => Err(error.clone()),
            };
            Some((id, block, active))
        });
        let Some((id, block, active)) = next else { return Ok(None) };
        let Finished { cursor, rows } = block?;
        let partition = self
            .records
            .get_mut(&id)
            .ok_or_else(|| Error::Internal("a block has no partition".to_owned()))?;
        // A read may find that there is more than was listed.
        let (before, after) = (partition.cursor.remaining(), cursor.remaining());
        setup.progress.done.fetch_add(before.saturating_sub(after), Relaxed);
        setup.progress.total.fetch_add(after.saturating_sub(before), Relaxed);
        partition.clock.raise_to(self.source.watermark);
        let mut earliest = None;
        let rows = rows.map(|(mut rows, mut rejected)| {
            rejects.absorb(&mut rejected);
            if let Some(TimeColumn { index, delay_ms: Some(delay_ms) }) = setup.time {
                let horizon = EventTime(chrono::Utc::now().timestamp_millis() + setup.options.max_future.as_millis() as i64);
                if setup.is_changelog {
                    rows.chunk = partition.clock.date_retractions(rows.chunk, index, delay_ms, horizon)?;
                }
                let times = event_times(&rows.chunk.columns()[index])?;
                let observed = partition.clock.observe(&times, delay_ms, horizon, setup.options.unsorted || rows.is_unsorted);
                if let Some((row, origin)) = observed.future_row.zip(rows.chunk.origin()) && !std::mem::replace(&mut self.warned_of_future, true) {
                    let position = origin.block.position(origin.records.value(row) as usize);
                    tracing::warn!("{position} is dated {}, beyond 'watermark.max-future'. Such rows are kept, but do not move the watermark", EventTime(times.value(row)));
                }
                rows.chunk = rows.chunk.with_stamps(observed.stamps);
            } else if let Some(index) = setup.level_by {
                let times = event_times(&rows.chunk.columns()[index])?;
                earliest = arrow::compute::min(&times).map(EventTime);
            }
            let is_heard = |watermark: &EventTime| setup.time.is_some() || (setup.signals_end && *watermark == EventTime::END);
            partition.clock.raise_to(rows.watermark.filter(is_heard).unwrap_or(EventTime::START));
            Ok::<_, Error>(rows)
        });
        active.admitted += 1;
        let before = active.level;
        active.level = before.max(earliest.unwrap_or(partition.clock.watermark));
        active.stride_ms =
            if before == EventTime::START { 0 } else { active.level.0.saturating_sub(before.0) };
        partition.unread = cursor.remaining() > 0 || cursor.expects_more();
        partition.cursor = cursor;
        if !partition.unread {
            self.holding.remove(&id);
        }
        if partition.cursor.remaining() == 0 {
            if !self.is_awaited {
                partition.clock.raise_to(partition.clock.earned);
            }
            self.source.finished = self.source.finished.max(partition.clock.watermark);
            self.active.remove(&id);
        }
        if is_one_partition {
            self.source.watermark = self.source.watermark.max(partition.clock.watermark);
        }
        self.dirty.insert(id);
        self.settle_watermark();
        rows.transpose().map(Some)
    }
}
