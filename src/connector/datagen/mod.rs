//! The `datagen` source. Row n is a function of n and the options, so a restart makes the same rows.
//! The exception is a random timestamp, which counts back from the wall clock as in Flink.

mod field;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tidegate_actors::message::{Chunk, Origin, Provenance, SourcePolicy};
use tidegate_actors::rejects::Rejects;

use self::field::Field;
use super::options::Reader;
use super::scan::{Cursor, Decoded, Input, Read};
use crate::catalog::TableInfo;
use crate::error::{Result, refuse};
use crate::format::{RowWriter, Style};

/// Flink's default.
const DEFAULT_ROWS_PER_SECOND: u64 = 10_000;
const TICK: Duration = Duration::from_millis(10);

#[derive(Debug, Clone)]
pub(crate) struct Datagen {
    fields: Arc<[Field]>,
    rows: Option<u64>,
    /// Absent for as fast as possible.
    rows_per_second: Option<u64>,
}

impl Datagen {
    pub(super) fn option_names(table: &TableInfo) -> Vec<String> {
        let fields = table
            .physical_columns()
            .into_iter()
            .flat_map(|column| field::OPTIONS.map(|option| format!("fields.{}.{option}", column.name)));
        fields.chain(["number-of-rows", "rows-per-second"].map(str::to_owned)).collect()
    }

    pub(super) fn read(options: &Reader<'_>, table: &TableInfo) -> Result<Self> {
        let fields = table
            .physical_columns()
            .iter()
            .map(|column| Field::read(options, column))
            .collect::<Result<Arc<[_]>>>()?;
        let rows = fields.iter().filter_map(Field::rows).chain(options.number("number-of-rows")?).min();
        let rows_per_second =
            options.number("rows-per-second")?.or(rows.is_none().then_some(DEFAULT_ROWS_PER_SECOND));
        if rows_per_second == Some(0) {
            refuse!("'rows-per-second' must be at least 1");
        }
        Ok(Self { fields, rows, rows_per_second })
    }

    pub(super) fn is_unbounded(&self) -> bool {
        self.rows.is_none()
    }

    pub(super) fn input(
        &self,
        wanted: &[usize],
        source: Arc<SourcePolicy>,
        batch_rows: usize,
    ) -> impl Input + use<> {
        Generator {
            datagen: self.clone(),
            wanted: wanted.to_vec(),
            source,
            batch_rows: batch_rows as u64,
            started: OnceLock::new(),
        }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct RowCursor {
    row: u64,
    /// How many rows were due at the last listing.
    #[serde(skip)]
    due: u64,
    #[serde(skip)]
    not_yet_due: u64,
}

impl Cursor for RowCursor {
    fn name(&self) -> &str {
        "generated rows"
    }

    fn remaining(&self) -> u64 {
        self.due.saturating_sub(self.row)
    }

    fn unlisted(&self) -> u64 {
        self.not_yet_due
    }
}

struct Generator {
    datagen: Datagen,
    wanted: Vec<usize>,
    source: Arc<SourcePolicy>,
    batch_rows: u64,
    /// When this run started, and at which row.
    started: OnceLock<(Instant, u64)>,
}

impl Input for Generator {
    type Cursor = RowCursor;
    type Block = Range<u64>;

    fn list(&self, known: &mut BTreeMap<u64, RowCursor>) -> tidegate_actors::Result<Vec<RowCursor>> {
        let row = known.values().next().map_or(0, |cursor| cursor.row);
        let (started, first_row) = *self.started.get_or_init(|| (Instant::now(), row));
        let allowed = self.datagen.rows_per_second.map_or(u64::MAX, |rate| {
            first_row.saturating_add((started.elapsed().as_secs_f64() * rate as f64) as u64)
        });
        // Bounded, so that the sums of progress cannot overflow.
        let total = self.datagen.rows.map(|rows| rows.min(1 << 56));
        let due = allowed.min(total.unwrap_or(1 << 56));
        let listed = RowCursor { row, due, not_yet_due: total.map_or(0, |total| total - due) };
        known.values_mut().for_each(|cursor| *cursor = listed.clone());
        Ok(known.is_empty().then_some(listed).into_iter().collect())
    }

    fn listing_interval(&self) -> Option<Duration> {
        Some(TICK)
    }

    fn read(&self, cursor: &mut RowCursor) -> tidegate_actors::Result<Read<Range<u64>>> {
        let rows = cursor.row..cursor.due.min(cursor.row + self.batch_rows);
        cursor.row = rows.end;
        Ok(Read::Block(rows))
    }

    fn decode(&self, rows: Range<u64>, _: &mut Rejects) -> tidegate_actors::Result<Decoded> {
        let block = Generated {
            fields: Arc::clone(&self.datagen.fields),
            source: Arc::clone(&self.source),
            first_row: rows.start,
            now_ms: chrono::Utc::now().timestamp_millis(),
        };
        let count = (rows.end - rows.start) as usize;
        let columns = self
            .wanted
            .iter()
            .map(|&index| block.fields[index].generate(rows.clone(), block.now_ms))
            .collect::<tidegate_actors::Result<_>>()?;
        let origin = Origin { block: Arc::new(block), records: (0..count as u32).collect::<Vec<_>>().into() };
        Ok(Decoded::of(Chunk::new(columns, count)?.with_origin(origin)))
    }
}

#[derive(Debug)]
struct Generated {
    fields: Arc<[Field]>,
    source: Arc<SourcePolicy>,
    first_row: u64,
    now_ms: i64,
}

impl Provenance for Generated {
    fn source(&self) -> &SourcePolicy {
        &self.source
    }

    fn position(&self, record: usize) -> String {
        format!("generated row {}", self.first_row + record as u64 + 1)
    }

    fn raw(&self, record: usize) -> String {
        let row = self.first_row + record as u64;
        let columns = self
            .fields
            .iter()
            .map(|field| field.generate(row..row + 1, self.now_ms))
            .collect::<tidegate_actors::Result<_>>();
        let writer = RowWriter::new(Style::Csv(b','), vec![String::new(); self.fields.len()]);
        columns
            .and_then(|columns| writer.lines(&Chunk::new(columns, 1)?))
            .map_or_else(|cause| cause.to_string(), |lines| lines.concat())
    }

    fn size_bytes(&self) -> usize {
        0
    }
}
