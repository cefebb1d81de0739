//! The choices for an engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::ArrayRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::IoContext;

use super::extend::{self, Aggregate, BoxError, KeyedOperator, Source};
use super::host::Host;
use super::{Changes, Engine, blocking};
use crate::engine::Config;
use crate::error::{Error, Result};
use crate::plan::Until;

/// Makes an [`Engine`]. A choice that is wrong is reported when it opens.
///
/// An engine resumes its stored flows as it opens, so give it the same functions, operators, sources and sinks each time.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap(); let state = folder.path();
/// let engine = tidegate::Engine::builder().state_dir(state).memory_bytes(256 << 20).open_blocking()?;
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct EngineBuilder {
    config: Config,
    error: Option<Error>,
}

impl Default for EngineBuilder {
    fn default() -> Self {
        Self { config: Config { is_long_lived: true, ..Config::new(".".into()) }, error: None }
    }
}

impl std::fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EngineBuilder").field("state_dir", &self.config.state_dir).finish_non_exhaustive()
    }
}

impl EngineBuilder {
    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    fn adding<T>(mut self, signature: &str, made: Result<T>, add: impl FnOnce(&mut Config, T)) -> Self {
        match made {
            Ok(made) => add(&mut self.config, made),
            Err(error) => {
                _ = self
                    .error
                    .get_or_insert(error.unplaced().about(format_args!("the signature {signature:?}")))
            }
        }
        self
    }

    /// The folder that keeps the catalog and all state. One engine owns it at a time.
    ///
    /// ```
    /// # let folder = tempfile::tempdir().unwrap(); let state = folder.path();
    /// let builder = tidegate::Engine::builder().state_dir(state);
    /// let first = builder.clone().open_blocking()?;
    /// assert!(builder.open_blocking().is_err());
    /// # first.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn state_dir(self, path: impl Into<PathBuf>) -> Self {
        self.with(|config| config.state_dir = Some(path.into()))
    }

    /// Where the relative paths of tables start. The default is the working folder.
    ///
    /// ```
    /// let builder = tidegate::Engine::builder().base_dir("/srv/exports");
    /// ```
    pub fn base_dir(self, path: impl Into<PathBuf>) -> Self {
        self.with(|config| config.base_dir = path.into().into())
    }

    /// The number of worker threads, from 1 to 256. It may change from run to run. The default is the number of cores.
    ///
    /// ```
    /// assert!(tidegate::Engine::builder().workers(0).open_blocking().is_err());
    /// ```
    pub fn workers(self, workers: usize) -> Self {
        self.with(|config| config.workers = workers)
    }

    /// One memory budget for all state, of at least 16 MiB. The default is 1 GiB, or what a container's limit allows.
    ///
    /// ```
    /// assert!(tidegate::Engine::builder().memory_bytes(1024).open_blocking().is_err());
    /// ```
    pub fn memory_bytes(self, bytes: usize) -> Self {
        self.with(|config| config.memory_bytes = bytes)
    }

    /// The longest time between two checkpoints. The default is a second.
    ///
    /// ```
    /// let builder = tidegate::Engine::builder().checkpoint_interval(std::time::Duration::from_millis(100));
    /// ```
    pub fn checkpoint_interval(self, interval: Duration) -> Self {
        self.with(|config| config.checkpoint_interval = Some(interval))
    }

    /// Makes the end of bounded input close every window, for good, as `--until end` does. By default windows stay open for later input.
    ///
    /// ```
    /// let batch_job = tidegate::Engine::builder().until_end();
    /// ```
    pub fn until_end(self) -> Self {
        self.with(|config| config.until = Until::End)
    }

    /// Makes every `CREATE` a `CREATE OR REPLACE`, as `--replace` does.
    ///
    /// ```
    /// let engine = tidegate::Engine::builder().replace().open_blocking()?;
    /// engine.execute("CREATE VIEW v AS SELECT 1 AS n; CREATE VIEW v AS SELECT 2 AS n").run()?;
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn replace(self) -> Self {
        self.with(|config| config.replaces_all = true)
    }

    /// Sends metrics to the program's recorder, in place of [`Engine::render_metrics`].
    ///
    /// ```
    /// let engine = tidegate::Engine::builder().recorder(tidegate::metrics::NoopRecorder).open_blocking()?;
    /// assert_eq!(engine.render_metrics(), "");
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn recorder(self, recorder: impl metrics::Recorder + Send + Sync + 'static) -> Self {
        self.with(|config| config.recorder = Some(Arc::new(recorder)))
    }

    /// Adds a scalar function, which takes its arguments as a tuple. If one is NULL, so is the result, with no call.
    ///
    /// It must always give the same result for the same arguments, since a retraction calls it again.
    /// An error is a failing expression: it stops the flow, or sets the row aside under `'on-error' = 'reject'`.
    ///
    /// ```
    /// let engine = tidegate::Engine::builder()
    ///     .function("count_char(STRING, STRING) RETURNS BIGINT", |(text, part): (String, String)| Ok(text.matches(&part).count()))
    ///     .open_blocking()?;
    /// assert_eq!(engine.query("SELECT count_char('banana', 'a')").run()?.deserialize::<(i64,)>()?, [(3,)]);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn function<A: DeserializeOwned, R: Serialize>(
        self,
        signature: &str,
        function: impl Fn(A) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.adding(signature, extend::row_function(signature, function), |config, function| {
            config.extensions.functions.push(function)
        })
    }

    /// As [`function`](Self::function), for one that takes whole columns, NULLs included, and gives a column as long. A `STRING` is a `StringViewArray`.
    /// The fields of a struct that it gives go by their names.
    ///
    /// ```
    /// use tidegate::arrow::compute::kernels::numeric::neg;
    ///
    /// let engine = tidegate::Engine::builder().arrow_function("minus(BIGINT) RETURNS BIGINT", |columns| Ok(neg(&columns[0])?)).open_blocking()?;
    /// assert_eq!(engine.query("SELECT minus(4)").run()?.deserialize::<(i64,)>()?, [(-4,)]);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn arrow_function(
        self,
        signature: &str,
        function: impl Fn(&[ArrayRef]) -> Result<ArrayRef, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.adding(signature, extend::column_function(signature, function), |config, function| {
            config.extensions.functions.push(function)
        })
    }

    /// Adds an aggregate function, with a signature such as `product(DOUBLE) RETURNS DOUBLE`. [`Aggregate`] has an example.
    pub fn aggregate(self, signature: &str, aggregate: impl Aggregate) -> Self {
        self.adding(signature, extend::aggregate(signature, aggregate), |config, aggregate| {
            config.extensions.aggregates.push(aggregate)
        })
    }

    /// Adds a keyed operator, with a signature such as `silences RETURNS ROW<last_seen BIGINT>`. [`KeyedOperator`] has an example.
    pub fn operator(self, signature: &str, operator: impl KeyedOperator) -> Self {
        self.adding(signature, extend::operator(signature, operator), |config, operator| {
            _ = config.extensions.operators.insert(operator.name.clone(), Arc::new(operator))
        })
    }

    /// Adds the source that tables with `'connector' = 'custom:NAME'` read. [`Source`] has an example.
    pub fn source(self, name: &str, source: impl Source) -> Self {
        self.with(|config| {
            _ = config.connectors.sources.insert(name.to_owned(), extend::source(name, source))
        })
    }

    /// Adds the sink that tables with `'connector' = 'custom:NAME'` write to.
    ///
    /// It gets each flow's committed changes in order, on a thread of that flow's own, where it may block. Each epoch comes **at least once**:
    /// after a crash, or an error that it returns, the epoch under way comes again from its start. To have each once, begin a transaction where
    /// [`Changes::starts_epoch`], commit it with the [`Changes::flow`] and its [`Changes::completed_epoch`], and pass over that flow's epochs that are not later.
    ///
    /// It may append and query. `close`, and a statement that changes its flow, wait for a call that is under way.
    ///
    /// ```
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let engine = tidegate::Engine::builder().sink("queue", move |changes| Ok(sender.send(changes.rows().deserialize::<(i64,)>()?)?)).open_blocking()?;
    /// engine.execute("CREATE TABLE out WITH ('connector' = 'custom:queue') AS SELECT 7 AS n").run()?;
    /// assert_eq!(receiver.recv().unwrap(), [(7,)]);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn sink(
        self,
        name: &str,
        write: impl Fn(Changes) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| _ = config.connectors.sinks.insert(name.to_owned(), extend::sink(name, write)))
    }

    pub(crate) fn config(self) -> Result<Config> {
        let base_dir =
            std::path::absolute(&*self.config.base_dir).during("find", &self.config.base_dir)?.into();
        self.error.map_or(Ok(Config { base_dir, ..self.config }), Err)
    }

    /// Opens or creates the state, and resumes its flows.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// let engine = tidegate::Engine::builder().open().await?;
    /// # engine.close().await }
    /// ```
    pub async fn open(self) -> Result<Engine> {
        Ok(Engine(Arc::new(Host::open(self.config()?).await?)))
    }

    /// [`open`](Self::open), for a program that has no executor.
    ///
    /// ```
    /// let engine = tidegate::Engine::builder().open_blocking()?;
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn open_blocking(self) -> Result<blocking::Engine> {
        blocking::wait(self.open()).map(blocking::Engine)
    }
}
