//! Sources and sinks.

use std::ops::Range;
use std::sync::Arc;

use tidegate_actors::message::Chunk;
use tidegate_actors::{Error, blame_panic};

use super::{BoxError, call};
use crate::api::convert::chunk_of;
use crate::api::{Changes, IntoRows};
use crate::catalog::Column;
use crate::connector::{CustomSink, CustomSource, Delivery};

/// Rows that can be read again: partitions, in each of which offsets count from 0.
///
/// The engine keeps each flow's offsets in its checkpoints, so every row counts exactly once, and each partition has its own watermark.
/// With `'source.monitor-interval'` the table has no end, and is asked that often for more. After an error, the flow restarts from its last commit.
///
/// Its calls run on the workers, which all flows share. So fetch from a network elsewhere, or append to a stored table.
///
/// ```
/// use std::ops::Range;
/// use tidegate::extend::{BoxError, Source};
///
/// struct Squares;
///
/// impl Source for Squares {
///     type Rows = Vec<(u64,)>;
///
///     fn partitions(&self) -> Result<Vec<(String, u64)>, BoxError> {
///         Ok(vec![("all".into(), 4)])
///     }
///
///     fn read(&self, _partition: &str, offsets: Range<u64>) -> Result<Self::Rows, BoxError> {
///         Ok(offsets.map(|n| (n * n,)).collect())
///     }
/// }
///
/// let engine = tidegate::Engine::builder().source("squares", Squares).open_blocking()?;
/// engine.execute("CREATE TABLE t (v BIGINT) WITH ('connector' = 'custom:squares')").run()?;
/// assert_eq!(engine.query("SELECT SUM(v) FROM t").run()?.deserialize::<(i64,)>()?, [(14,)]);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
pub trait Source: Send + Sync + 'static {
    /// What a read gives.
    type Rows: IntoRows;

    /// Each partition's name, and the offset after its last row. That never goes down.
    fn partitions(&self) -> Result<Vec<(String, u64)>, BoxError>;

    /// The rows at `offsets`, in order, and the same each time. An offset may have no row. Several reads run at once.
    fn read(&self, partition: &str, offsets: Range<u64>) -> Result<Self::Rows, BoxError>;
}

/// With its name in messages.
struct Named<T>(T, String);

impl<T> Named<T> {
    /// An error may not come again, so the flow tries.
    fn attempt<R>(&self, work: impl FnOnce(&T) -> Result<R, BoxError>) -> tidegate_actors::Result<R> {
        blame_panic(&self.1, || work(&self.0))
            .map_err(|cause| Error::Unavailable(format!("{}: {cause}", self.1)))
    }
}

impl<S: Source> CustomSource for Named<S> {
    fn partitions(&self) -> tidegate_actors::Result<Vec<(String, u64)>> {
        self.attempt(S::partitions)
    }

    fn read(
        &self,
        partition: &str,
        offsets: Range<u64>,
        columns: &[Column],
    ) -> tidegate_actors::Result<Chunk> {
        let rows = self.attempt(|source| source.read(partition, offsets))?;
        call(&self.1, || Ok(chunk_of(&rows, columns)?))
    }
}

impl<F: Fn(Changes) -> Result<(), BoxError> + Send + Sync> CustomSink for Named<F> {
    fn write(&self, changes: Chunk, columns: &[Column], delivery: Delivery) -> tidegate_actors::Result<()> {
        self.attempt(|write| write(Changes::new(&changes, columns, delivery)?))
    }
}

pub(in crate::api) fn source(name: &str, source: impl Source) -> Arc<dyn CustomSource> {
    Arc::new(Named(source, format!("the source '{name}'")))
}

pub(in crate::api) fn sink(
    name: &str,
    write: impl Fn(Changes) -> Result<(), BoxError> + Send + Sync + 'static,
) -> Arc<dyn CustomSink> {
    Arc::new(Named(write, format!("the sink '{name}'")))
}
