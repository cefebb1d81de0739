//! An engine, and the writers of its tables.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use tidegate::{Epoch, IntoRows};

use crate::calls::{detached, wait, wait_on_thread};
use crate::errors::{guarded, raised};
use crate::functions::{Functions, with_functions};
use crate::given::{Interrupt, Value, parameters};
use crate::process::{Threaded, claim_process};
use crate::rows::Rows;
use crate::stream;
use crate::subscription::Subscription;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    state_dir: Option<PathBuf>,
    base_dir: Option<PathBuf>,
    workers: Option<usize>,
    memory_bytes: Option<usize>,
    checkpoint_interval: Option<Duration>,
    until_end: bool,
    replace: bool,
    functions: Functions,
}

/// Makes a builder's choice, if there is a value for it.
pub fn choose<B, T>(builder: B, value: Option<T>, choice: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => choice(builder, value),
        None => builder,
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Engine(Threaded<tidegate::Engine>);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, options: Options) -> PyResult<Self> {
        use tidegate::EngineBuilder as Builder;
        claim_process()?;
        let mut builder = with_functions(options.functions);
        builder = choose(builder, options.state_dir, Builder::state_dir);
        builder = choose(builder, options.base_dir, Builder::base_dir);
        builder = choose(builder, options.workers, Builder::workers);
        builder = choose(builder, options.memory_bytes, Builder::memory_bytes);
        builder = choose(builder, options.checkpoint_interval, Builder::checkpoint_interval);
        builder = if options.until_end { builder.until_end() } else { builder };
        builder = if options.replace { builder.replace() } else { builder };
        Ok(Self(Threaded::new(wait(py, builder.open())?)))
    }

    fn execute(&self, py: Python<'_>, sql: &str, values: Vec<Bound<'_, PyAny>>) -> PyResult<u64> {
        let statement =
            parameters(&values)?.into_iter().fold(self.0.get()?.execute(sql), tidegate::Execute::bind);
        Ok(wait(py, async { statement.await })?.into())
    }

    fn query(
        &self,
        py: Python<'_>,
        sql: &str,
        values: Vec<Bound<'_, PyAny>>,
        after: Option<u64>,
    ) -> PyResult<Rows> {
        let query = parameters(&values)?.into_iter().fold(self.0.get()?.query(sql), tidegate::Query::bind);
        let query = choose(query, after.map(Epoch::from), tidegate::Query::after);
        Ok(Rows::from(&wait(py, async { query.await })?))
    }

    fn table(&self, py: Python<'_>, name: &str) -> PyResult<Table> {
        Ok(Table(Threaded::new(detached(py, || self.0.get()?.table(name).map_err(raised))?)))
    }

    fn subscribe(
        &self,
        py: Python<'_>,
        name: &str,
        backfill: bool,
        after: Option<u64>,
        uncommitted: bool,
    ) -> PyResult<Subscription> {
        let mut start =
            choose(self.0.get()?.subscribe(name), after.map(Epoch::from), tidegate::Subscribe::after);
        start = if backfill { start.backfill() } else { start };
        start = if uncommitted { start.uncommitted() } else { start };
        Ok(Subscription::new(wait(py, async { start.await })?))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.0.get()?.flush())
    }

    fn backup(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        wait(py, self.0.get()?.backup(folder))
    }

    fn render_metrics(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.0.get()?.render_metrics()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get().map_or(Ok(()), |engine| wait(py, engine.clone().close()))
    }
}

#[pyfunction]
pub fn restore(py: Python<'_>, backup: PathBuf, state_dir: PathBuf) -> PyResult<()> {
    claim_process()?;
    wait_on_thread(py, || tidegate::restore(backup, state_dir).map_err(raised))
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Table(Threaded<tidegate::Table>);

type Write<'a> = std::pin::Pin<Box<dyn Future<Output = tidegate::Result<Epoch>> + Send + 'a>>;

/// The rows become the table's columns at this call, and are written when the result is awaited.
fn write<'a>(
    table: &tidegate::Table,
    rows: impl IntoRows + 'a,
    once: Option<(String, u64)>,
    is_durable: bool,
) -> Write<'a> {
    match once {
        Some((producer, sequence)) => Box::pin(table.append_once(&producer, sequence, rows)),
        None if is_durable => Box::pin(table.append(rows)),
        None => {
            let sent = table.send(rows);
            Box::pin(async { sent.await.map(|()| Epoch::default()) })
        }
    }
}

#[pymethods]
impl Table {
    fn write_stream(
        &self,
        data: &Bound<'_, PyAny>,
        once: Option<(String, u64)>,
        is_durable: bool,
    ) -> PyResult<u64> {
        let (table, batch) = (self.0.get()?, stream::import(data)?);
        Ok(wait(data.py(), async { write(table, batch, once, is_durable).await })?.into())
    }

    fn write_objects(
        &self,
        py: Python<'_>,
        rows: Vec<Bound<'_, PyAny>>,
        once: Option<(String, u64)>,
        is_durable: bool,
    ) -> PyResult<u64> {
        let interrupt = &Interrupt::new();
        let rows: Vec<_> = rows.into_iter().map(|row| Value::row(row, interrupt)).collect();
        let written = guarded(|| Ok(write(self.0.get()?, rows, once, is_durable)))?;
        interrupt.get().map_or(Ok(()), |interrupt| Err(interrupt.clone_ref(py)))?;
        Ok(wait(py, written)?.into())
    }
}
