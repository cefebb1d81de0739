//! What an engine gives back.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::de::DeserializeOwned;
use tidegate_actors::catch_panic;
use tidegate_actors::message::{self, Chunk};

use super::convert::deserialize;
use crate::catalog::{Column, SqlType};
use crate::connector::Delivery;
use crate::error::{Error, ErrorKind, Result};
use crate::format::reshape;

/// Names a commit. Within one state folder, later commits have greater epochs, with gaps.
///
/// ```
/// let stored: u64 = tidegate::Epoch::from(17).into();
/// assert!(tidegate::Epoch::from(stored) > tidegate::Epoch::default());
/// ```
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(transparent)]
pub struct Epoch(pub(super) u64);

impl From<u64> for Epoch {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<Epoch> for u64 {
    fn from(epoch: Epoch) -> Self {
        epoch.0
    }
}

impl std::fmt::Display for Epoch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Rows, in Arrow's columns.
///
/// ```
/// # let engine = tidegate::Engine::builder().open_blocking()?;
/// let rows = engine.query("VALUES (1, 'one'), (2, NULL)").run()?;
/// assert_eq!(rows.deserialize::<(i64, Option<String>)>()?, [(1, Some("one".into())), (2, None)]);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Rows {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl Rows {
    /// No rows yet. Each column gets the Arrow type of its SQL type.
    pub(super) fn new<'a>(columns: impl Iterator<Item = (&'a String, DataType)>) -> Self {
        let field = |(name, data_type)| {
            Field::new(
                name,
                SqlType::holding(&data_type).map_or(data_type, |sql_type| sql_type.arrow()),
                true,
            )
        };
        Self { schema: Arc::new(Schema::new(columns.map(field).collect::<Vec<_>>())), batches: Vec::new() }
    }

    pub(super) fn push(&mut self, chunk: &Chunk) -> Result<()> {
        let columns = chunk
            .columns()
            .iter()
            .zip(self.schema.fields())
            .map(|(column, field)| reshape(column, field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(chunk.len()));
        let batch = columns.collect::<Result<_, _>>().and_then(|columns| {
            RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)
        });
        self.batches.push(batch.map_err(Error::internal)?);
        Ok(())
    }

    /// The columns' names and types.
    ///
    /// ```
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// assert_eq!(engine.query("SELECT 1 AS One").run()?.schema().field(0).name(), "One");
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The rows, in order.
    ///
    /// ```
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// assert_eq!(engine.query("SELECT 1, 2").run()?.batches()[0].num_columns(), 2);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    /// The number of rows.
    ///
    /// ```
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// assert_eq!(engine.query("VALUES (1), (2)").run()?.len(), 2);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// Whether there are none.
    ///
    /// ```
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// assert!(engine.query("SHOW TABLES").run()?.is_empty());
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each row as a struct, by its columns' names in any case, or as a tuple.
    ///
    /// A `DECIMAL` is a string. A timestamp is an ISO 8601 string or an `i64` in its column's unit, as the field asks. The fields of a `ROW` go by
    /// their exact spelling.
    ///
    /// ```
    /// #[derive(serde::Deserialize)]
    /// struct Sale { price: String, at: i64 }
    ///
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// let sales: Vec<Sale> = engine.query("SELECT 1.50 AS price, TO_TIMESTAMP_LTZ(9, 0) AS `at`").run()?.deserialize()?;
    /// assert_eq!((&*sales[0].price, sales[0].at), ("1.50", 9000));
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut rows = Vec::with_capacity(self.len());
        for batch in &self.batches {
            let names = self.schema.fields().iter().map(|field| &field.name()[..]);
            // serde_arrow panics on a date that is outside the calendar.
            let read = catch_panic(|| Ok(deserialize::<T>(names, batch.columns(), 0..batch.num_rows())))
                .map_err(|_| "a value is out of range".to_owned());
            let read = read.and_then(|read| read.map_err(|cause| cause.to_string()));
            rows.extend(read.map_err(|why| {
                Error::new(
                    ErrorKind::Data,
                    format!("{why}; CAST the column in the query, or read it as another type"),
                )
            })?);
        }
        Ok(rows)
    }
}

/// What a row does to a result. It prints as `+I`, `-U`, `+U` or `-D`.
///
/// ```
/// assert_eq!(tidegate::ChangeKind::UpdateAfter.to_string(), "+U");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChangeKind {
    /// It is added.
    Insert,
    /// It is taken back, and the next row takes its place.
    UpdateBefore,
    /// It takes the place of the row before.
    UpdateAfter,
    /// It is taken back.
    Delete,
}

impl ChangeKind {
    /// Whether the row is taken back.
    ///
    /// ```
    /// assert!(tidegate::ChangeKind::UpdateBefore.retracts());
    /// ```
    pub fn retracts(self) -> bool {
        matches!(self, Self::UpdateBefore | Self::Delete)
    }
}

impl std::fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["+I", "-U", "+U", "-D"][*self as usize])
    }
}

/// Some changes to a table or a view. One key's are in order. A large epoch comes as several of these.
///
/// ```
/// use tidegate::ChangeKind::{UpdateAfter, UpdateBefore};
///
/// # let engine = tidegate::Engine::builder().open_blocking()?;
/// engine.execute("CREATE TABLE t (v BIGINT); INSERT INTO t VALUES (1)").run()?;
/// let mut subscription = engine.subscribe("t").run()?;
/// let epoch = engine.execute("UPDATE t SET v = 2").run()?;
///
/// let changes = subscription.next().unwrap()?;
/// assert_eq!(changes.kinds(), [UpdateBefore, UpdateAfter]);
/// assert_eq!(changes.rows().deserialize::<(i64,)>()?, [(1,), (2,)]);
/// assert_eq!((changes.epoch(), changes.completed_epoch()), (Some(epoch), Some(epoch)));
/// assert_eq!((changes.starts_epoch(), changes.flow()), (true, None));
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Changes {
    rows: Rows,
    kinds: Vec<ChangeKind>,
    epoch: Option<Epoch>,
    starts: bool,
    completes: bool,
    flow: Option<Arc<str>>,
}

impl Changes {
    pub(super) fn new(
        chunk: &Chunk,
        columns: &[Column],
        Delivery { flow, epoch, is_first, is_last }: Delivery,
    ) -> Result<Self> {
        let mut rows = Rows::new(columns.iter().map(|column| (&column.name, column.sql_type.arrow())));
        rows.push(chunk)?;
        let kind = |row| match chunk.kind(row) {
            message::ChangeKind::Insert => ChangeKind::Insert,
            message::ChangeKind::UpdateBefore => ChangeKind::UpdateBefore,
            message::ChangeKind::UpdateAfter => ChangeKind::UpdateAfter,
            message::ChangeKind::Delete => ChangeKind::Delete,
        };
        Ok(Self {
            rows,
            kinds: (0..chunk.len()).map(kind).collect(),
            epoch: epoch.map(|epoch| Epoch(epoch.0)),
            starts: is_first,
            completes: is_last,
            flow,
        })
    }

    /// The rows. [`Changes`] has an example.
    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    /// Each row's kind. [`Changes`] has an example.
    pub fn kinds(&self) -> &[ChangeKind] {
        &self.kinds
    }

    /// The epoch that committed them, unless they are uncommitted or a backfill goes on. [`Changes`] has an example.
    pub fn epoch(&self) -> Option<Epoch> {
        self.epoch
    }

    /// Whether these are the first changes of an epoch, or of a backfill. After a failure an epoch starts again, so drop what was kept of it.
    pub fn starts_epoch(&self) -> bool {
        self.starts
    }

    /// For a [sink](super::EngineBuilder::sink), the name of the flow that they are from. Only one flow's epochs are in order.
    pub fn flow(&self) -> Option<&str> {
        self.flow.as_deref()
    }

    /// That epoch, if these are its last changes. It is what to store, and to [resume after](super::Subscribe::after).
    pub fn completed_epoch(&self) -> Option<Epoch> {
        self.epoch.filter(|_| self.completes)
    }
}
