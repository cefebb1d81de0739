//! The sources and sinks that a program adds, as `'connector' = 'custom:name'`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_actors::message::{Chunk, Epoch, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, Result};

use super::rows::decoded_rows;
use super::scan::{Cursor, Decoded, Input, Read};
use crate::catalog::Column;

pub(super) const PREFIX: &str = "custom:";
pub(super) const OPTIONS: [&str; 1] = ["source.monitor-interval"];

#[derive(Debug, Clone)]
pub(crate) struct CustomOptions {
    pub(crate) name: String,
    pub(super) monitor_interval: Option<Duration>,
}

pub(crate) trait CustomSource: Send + Sync {
    /// Each partition's name, and the offset after its last row.
    fn partitions(&self) -> Result<Vec<(String, u64)>>;
    fn read(&self, partition: &str, offsets: Range<u64>, columns: &[Column]) -> Result<Chunk>;
}

/// Where some changes stand among a table's.
#[derive(Default)]
pub(crate) struct Delivery {
    pub(crate) flow: Option<Arc<str>>,
    pub(crate) epoch: Option<Epoch>,
    /// Of their epoch.
    pub(crate) is_first: bool,
    pub(crate) is_last: bool,
}

pub(crate) trait CustomSink: Send + Sync {
    fn write(&self, changes: Chunk, columns: &[Column], delivery: Delivery) -> Result<()>;
}

#[derive(Clone, Default)]
pub(crate) struct CustomConnectors {
    pub(crate) sources: HashMap<String, Arc<dyn CustomSource>>,
    pub(crate) sinks: HashMap<String, Arc<dyn CustomSink>>,
}

impl CustomOptions {
    /// The one of `known` that it names, which is a "source" or a "sink".
    pub(crate) fn find<T: Clone>(&self, known: &HashMap<String, T>, what: &str) -> Result<T> {
        let name = &self.name;
        known.get(name).cloned().ok_or_else(|| {
            Error::Input(format!(
                "this program has no {what} called '{name}'; add it with the engine builder's {what}()"
            ))
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct OffsetCursor {
    partition: String,
    offset: u64,
    #[serde(skip)]
    end: u64,
}

impl Cursor for OffsetCursor {
    fn name(&self) -> &str {
        &self.partition
    }

    fn remaining(&self) -> u64 {
        self.end.saturating_sub(self.offset)
    }
}

pub(super) struct CustomInput {
    pub(super) source: Arc<dyn CustomSource>,
    pub(super) monitor_interval: Option<Duration>,
    pub(super) columns: Vec<Column>,
    pub(super) wanted: Vec<usize>,
    pub(super) policy: Arc<SourcePolicy>,
    pub(super) batch_rows: usize,
}

impl Input for CustomInput {
    type Cursor = OffsetCursor;
    type Block = (String, Range<u64>);

    fn list(&self, known: &mut BTreeMap<u64, OffsetCursor>) -> Result<Vec<OffsetCursor>> {
        let mut listed: BTreeMap<_, _> = self.source.partitions()?.into_iter().collect();
        for cursor in known.values_mut() {
            cursor.end = listed.remove(&cursor.partition).unwrap_or(cursor.offset);
            if cursor.end < cursor.offset {
                return Err(Error::Input(format!(
                    "partition {:?} of table `{}` ends at offset {}, and was read up to {}; restore its rows, or DROP the flow to start afresh",
                    cursor.partition, self.policy.name, cursor.end, cursor.offset
                )));
            }
        }
        Ok(listed.into_iter().map(|(partition, end)| OffsetCursor { partition, offset: 0, end }).collect())
    }

    fn listing_interval(&self) -> Option<Duration> {
        self.monitor_interval
    }

    fn read(&self, cursor: &mut OffsetCursor) -> Result<Read<Self::Block>> {
        let offsets = cursor.offset..cursor.end.min(cursor.offset.saturating_add(self.batch_rows as u64));
        cursor.offset = offsets.end;
        Ok(Read::Block((cursor.partition.clone(), offsets)))
    }

    fn decode(&self, (partition, offsets): Self::Block, _: &mut Rejects) -> Result<Decoded> {
        let chunk = self.source.read(&partition, offsets.clone(), &self.columns)?;
        let position =
            move |row| format!("partition {partition:?}, row {} from offset {}", row + 1, offsets.start);
        Ok(Decoded::of(decoded_rows(chunk, &self.wanted, &self.policy, position)?))
    }
}
