//! A job that a test drives.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tidegate::testing::{CommitStep, TestJobBuilder};

use crate::calls::wait_on_thread;
use crate::engine::choose;
use crate::errors::{InvalidError, UnavailableError, raised};
use crate::functions::{Functions, with_functions};
use crate::process::{Threaded, claim_process};

type Job = tidegate::testing::TestJob;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    workers: usize,
    batch_rows: Option<usize>,
    memory_bytes: Option<usize>,
    timeout: Duration,
    seed: Option<u64>,
    functions: Functions,
}

/// It is empty once it is closed.
#[pyclass(frozen, module = "tidegate._native")]
pub struct TestJob(Threaded<Arc<Mutex<Option<Job>>>>);

impl TestJob {
    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Job) -> tidegate::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let job = Arc::clone(self.0.get()?);
        wait_on_thread(py, move || match &mut *job.lock() {
            Some(job) => work(job).map_err(raised),
            None => Err(UnavailableError::new_err("the job is closed")),
        })
    }
}

fn commit_step(name: &str) -> PyResult<CommitStep> {
    let names: Vec<_> = CommitStep::ALL.iter().map(|step| format!("{step:?}").to_lowercase()).collect();
    match names.iter().position(|known| known == name) {
        Some(place) => Ok(CommitStep::ALL[place]),
        None => Err(InvalidError::new_err(format!(
            "{name:?} is not a step of a commit; those are {}",
            names.join(", ")
        ))),
    }
}

/// Adds the methods whose arguments are strings, and that only call their namesakes.
macro_rules! with_namesakes {
    ($($name:ident($($argument:ident),*) -> $result:ty;)* { $($others:tt)* }) => {
        #[pymethods]
        impl TestJob {
            $(fn $name(&self, py: Python<'_>, $($argument: String),*) -> PyResult<$result> {
                self.run(py, move |job| job.$name($(&$argument),*))
            })*

            $($others)*
        }
    };
}

with_namesakes! {
    execute(script) -> ();
    push(table, rows) -> ();
    retract(table, rows) -> ();
    watermark(table, time) -> ();
    end_input(table) -> ();
    barrier() -> ();
    inject_barrier() -> ();
    wait_for_commit() -> ();
    hold_barriers(table) -> ();
    release_barriers(table) -> ();
    pause_output(flow) -> ();
    resume_output(flow) -> ();
    output(flow) -> Vec<String>;
    query(sql) -> Vec<String>;
    state(flow) -> Vec<String>;
    metric(name) -> f64;
    {
        #[new]
        fn new(py: Python<'_>, script: String, options: Options) -> PyResult<Self> {
            claim_process()?;
            let mut builder = Job::builder().workers(options.workers).timeout(options.timeout);
            builder = choose(builder, options.batch_rows, TestJobBuilder::batch_rows);
            builder = choose(builder, options.memory_bytes, TestJobBuilder::memory_bytes);
            builder = choose(builder, options.seed, TestJobBuilder::seed);
            builder = builder.extensions_of(with_functions(options.functions));
            let job = wait_on_thread(py, move || builder.start(&script).map_err(raised))?;
            Ok(Self(Threaded::new(Arc::new(Mutex::new(Some(job))))))
        }

        fn folder(&self, py: Python<'_>) -> PyResult<PathBuf> {
            self.run(py, |job| Ok(job.folder().to_owned()))
        }

        fn advance_clock(&self, py: Python<'_>, by: Duration) -> PyResult<()> {
            self.run(py, move |job| job.advance_clock(by))
        }

        fn crash(&self, py: Python<'_>, step: Option<&str>) -> PyResult<()> {
            let step = step.map(commit_step).transpose()?;
            self.run(py, move |job| match step {
                Some(step) => job.crash_at(step),
                None => {
                    job.crash();
                    Ok(())
                }
            })
        }

        fn fail_at(&self, py: Python<'_>, step: &str) -> PyResult<()> {
            let step = commit_step(step)?;
            self.run(py, move |job| job.fail_at(step))
        }

        fn restart(&self, py: Python<'_>, workers: Option<usize>) -> PyResult<()> {
            self.run(py, move |job| match workers {
                Some(workers) => job.restart_with_workers(workers),
                None => job.restart(),
            })
        }

        fn close(&self, py: Python<'_>) -> PyResult<()> {
            let Ok(job) = self.0.get().cloned() else { return Ok(()) };
            wait_on_thread(py, move || {
                drop(job.lock().take());
                Ok(())
            })
        }
    }
}
