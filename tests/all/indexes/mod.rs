//! Indexes, and the lookups and queries that read them.

mod actions;
mod model;
mod queries;

use std::path::PathBuf;
use std::sync::Arc;

use metrics::{Counter, CounterFn, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tidegate::EngineBuilder;
use tidegate::blocking::Engine;

use crate::embedding::metric;
use crate::process::Folder;

fn builder(folder: &Folder) -> EngineBuilder {
    tidegate::Engine::builder().state_dir(folder.path("state")).base_dir(folder.path("")).workers(2)
}

fn number(engine: &Engine, select: &str) -> i64 {
    engine.query(select).run().unwrap().deserialize::<(i64,)>().unwrap()[0].0
}

fn texts(engine: &Engine, select: &str) -> Vec<String> {
    let rows = engine.query(select).run().unwrap_or_else(|error| panic!("{select}: {error}"));
    rows.deserialize::<(String,)>().unwrap().into_iter().map(|(text,)| text).collect()
}

/// The sum of a metric's series.
/// All the files below a folder.
fn files_in(path: PathBuf) -> Vec<PathBuf> {
    match std::fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_in(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.is_file().then_some(path)),
    }
}

/// Calls a function, on the thread that does the work, when a counter whose name or a label is `.0` goes up.
#[derive(Clone)]
struct Trap(String, Arc<dyn Fn() + Send + Sync>);

impl CounterFn for Trap {
    fn increment(&self, by: u64) {
        (by > 0).then(|| self.1());
    }

    fn absolute(&self, _: u64) {}
}

impl Recorder for Trap {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let fits = key.name().contains(&self.0) || key.labels().any(|label| label.value() == self.0);
        if fits { Counter::from_arc(Arc::new(self.clone())) } else { Counter::noop() }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
