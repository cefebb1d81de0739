//! Times a job over Nexmark's events in memory: `events TABLES JOB`, both in SQL.
//!
//! `TABLES` declares the files, which are read before the clock starts. `JOB` finds each table as
//! `'connector' = 'custom:name'`. The time runs from opening the engine to closing it, with durable state,
//! and a budget that lets all of it stay in memory too.

use std::ops::Range;
use std::time::Instant;

use tidegate::arrow::array::{ArrayRef, AsArray, RecordBatch};
use tidegate::arrow::compute::concat_batches;
use tidegate::extend::{BoxError, Source};
use tidegate::{Engine, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WORKERS: usize = 2;
const BATCH_ROWS: usize = 4096;

/// For each file, its rows in full batches.
struct Events(&'static [Vec<RecordBatch>]);

impl Source for Events {
    type Rows = RecordBatch;

    fn partitions(&self) -> Result<Vec<(String, u64)>, BoxError> {
        let rows = |batches: &[RecordBatch]| batches.iter().map(|batch| batch.num_rows() as u64).sum();
        Ok(self.0.iter().enumerate().map(|(number, batches)| (number.to_string(), rows(batches))).collect())
    }

    fn read(&self, partition: &str, offsets: Range<u64>) -> Result<RecordBatch, BoxError> {
        let batch = &self.0[partition.parse::<usize>()?][offsets.start as usize / BATCH_ROWS];
        assert_eq!(batch.num_rows() as u64, offsets.end - offsets.start, "a read is one batch");
        Ok(batch.clone())
    }
}

/// A batch that keeps no other rows' strings alive.
fn compact(batch: &RecordBatch) -> RecordBatch {
    let own = |column: &ArrayRef| {
        column.as_string_view_opt().map_or(column.clone(), |texts| std::sync::Arc::new(texts.gc()))
    };
    RecordBatch::try_new(batch.schema(), batch.columns().iter().map(own).collect()).expect("the same columns")
}

fn load(tables: &str, table: &str, part: usize) -> Result<Vec<RecordBatch>> {
    // One worker keeps the file's order.
    let engine = Engine::builder().workers(1).open_blocking()?;
    engine.execute(&tables.replace(&format!("/{table}'"), &format!("/{table}/{part}.csv'"))).run()?;
    let rows = engine.query(&format!("SELECT * FROM {table}")).run()?;
    let all = concat_batches(rows.schema(), rows.batches()).expect("one schema");
    let slices = (0..all.num_rows())
        .step_by(BATCH_ROWS)
        .map(|start| all.slice(start, BATCH_ROWS.min(all.num_rows() - start)));
    engine.close().map(|()| slices.map(|slice| compact(&slice)).collect())
}

fn main() -> Result<()> {
    let [_, tables, job, ..] = &Vec::from_iter(std::env::args())[..] else {
        panic!("usage: events TABLES JOB")
    };
    let state = tempfile::tempdir().expect("a temporary folder");
    let mut builder =
        Engine::builder().workers(WORKERS).memory_bytes(16 << 30).state_dir(state.path()).until_end();
    for table in ["person", "auction", "bid"] {
        let files = (0..WORKERS).map(|part| load(tables, table, part)).collect::<Result<Vec<_>>>()?;
        builder = builder.source(table, Events(files.leak()));
    }
    let start = Instant::now();
    let engine = builder.open_blocking()?;
    engine.execute(job).run()?;
    engine.flush()?;
    let metrics = engine.render_metrics();
    engine.close()?;
    let seconds = start.elapsed().as_secs_f64();
    let total = |name: &str| {
        let series = metrics.lines().filter(|line| line.starts_with(name));
        series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum::<u64>()
    };
    println!("{seconds} {} {}", total("tidegate_rows_in_total"), total("tidegate_rejected_rows_total"));
    Ok(())
}
