//! Criterion benchmarks of the state table, the shuffle and a barrier.

use std::sync::Arc;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use futures::executor::block_on;
use tempfile::TempDir;
use tidegate::arrow::array::{ArrayRef, BinaryArray, Int64Array};
use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::{Chunk, EventTime};
use tidegate_actors::metrics::Metrics;
use tidegate_actors::operator::Output;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{
    Exchange, FlowHandle, FlowSpec, Graph, Runtime, RuntimeConfig, Source, SourceStep,
};
use tidegate_actors::state::{
    Checkpoint, Environment, StateTable, StateTableId, Store, VirtualNode, VirtualNodes,
};

const BATCH_ROWS: usize = 4096;
const WORKERS: usize = 2;
const KEYS: u64 = 100_000;

fn environment() -> (Environment, TempDir) {
    let (folder, memory) = (TempDir::new().expect("a temporary folder"), MemoryBudget::new(1 << 30));
    let environment = Environment {
        store: Arc::new(Store::open(folder.path(), memory.store_bytes(), true).expect("a store")),
        memory,
        metrics: Metrics::new(Arc::new(metrics::NoopRecorder)),
        batch_rows: BATCH_ROWS,
        clock: Default::default(),
        resumed_from: Default::default(),
        audits: false,
        pace: Default::default(),
        share: None,
    };
    (environment, folder)
}

fn key(number: u64) -> [u8; 8] {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()
}

fn state_table(criterion: &mut Criterion) {
    let ((environment, _folder), id) = (environment(), StateTableId { owner: 1, number: 2 });
    let mut table = StateTable::open(&environment, id, VirtualNodes::ALL, None).expect("a table");
    let mut seal = |keys: u64| {
        let mut checkpoint = Checkpoint::default();
        (0..keys).map(key).try_for_each(|key| table.update(VirtualNode::of(&key), &key, &[7; 100]))?;
        table.commit(EventTime::START, &mut checkpoint).map(|()| checkpoint)
    };
    let mut group = criterion.benchmark_group("state table");
    for keys in [100, KEYS] {
        group.throughput(Throughput::Elements(keys));
        group.bench_function(format!("write and commit {keys}"), |timer| {
            timer.iter(|| environment.store.commit([&seal(keys).expect("an epoch")]).expect("a commit"));
        });
    }
    environment.store.commit([&seal(KEYS).expect("an epoch")]).expect("a commit");
    let keys = Vec::from_iter((0..KEYS).step_by(25).map(key));
    group.throughput(Throughput::Elements(keys.len() as u64)).bench_function("read a batch", |timer| {
        timer.iter(|| {
            let mut found = 0;
            table
                .get_many(keys.iter().map(|key| (VirtualNode::of(key), &key[..])), |_, _| found += 1)
                .expect("a read");
            assert_eq!(found, keys.len());
        });
    });
}

/// Emits its chunk some times for each request to catch up.
struct Repeater {
    chunk: Chunk,
    times: usize,
    left: usize,
    ticket: u64,
}

impl Source for Repeater {
    fn poll(&mut self, _: &mut Rejects) -> Result<SourceStep> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(SourceStep::Idle(None)) };
        self.left = left;
        Ok(SourceStep::Output(Output::Chunk(self.chunk.clone())))
    }

    fn is_at_boundary(&self) -> bool {
        true
    }

    fn commit(&mut self, _: Barrier, _: &mut Checkpoint) -> Result<()> {
        Ok(())
    }

    fn request_catch_up(&mut self, ticket: u64) {
        (self.ticket, self.left) = (ticket, self.times);
    }

    fn caught_up(&self) -> u64 {
        if self.left == 0 { self.ticket } else { 0 }
    }
}

/// Runs `measure` on a flow whose workers each send `chunks` chunks through `shuffles` shuffles.
fn with_flow(chunks: usize, shuffles: usize, measure: impl FnOnce(&FlowHandle)) {
    let (Environment { store, memory, metrics, batch_rows, clock, .. }, _folder) = environment();
    let config = RuntimeConfig {
        store,
        memory,
        metrics,
        workers: WORKERS,
        batch_rows,
        checkpoint_interval: None,
        clock,
        epochs: Default::default(),
        commit_hook: None,
        seed: None,
    };
    let keys: ArrayRef = Arc::new(BinaryArray::from_iter_values((0..BATCH_ROWS as u64).map(key)));
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..BATCH_ROWS as i64));
    let chunk = Chunk::new([vec![keys], vec![numbers; 4]].concat(), BATCH_ROWS).expect("a chunk");
    let build = move |graph: &mut Graph| {
        let repeater = || Repeater { chunk: chunk.clone(), times: chunks, left: 0, ticket: 0 };
        let source = graph.source("rows", None, |_| Ok(Box::new(repeater())))?;
        (0..shuffles).fold(source, |last, _| graph.exchange(&[last], Exchange::Hash { unhashed_bytes: 0 }));
        Ok(())
    };
    let runtime = Runtime::start(config).expect("a runtime");
    measure(&runtime.start_flow(FlowSpec {
        id: 1,
        name: "bench".to_owned(),
        max_restarts: Some(0),
        persists: false,
        is_query: false,
        max_rejected_rows: 0,
        side_inputs: Vec::new(),
        journal: None,
        build: Box::new(build),
    }));
}

fn shuffle(criterion: &mut Criterion) {
    const CHUNKS: usize = 250;
    with_flow(CHUNKS, 1, |flow| {
        let mut group = criterion.benchmark_group("shuffle");
        group.throughput(Throughput::Elements((WORKERS * CHUNKS * BATCH_ROWS) as u64));
        group.bench_function("a key and four numbers", |timer| {
            timer.iter(|| block_on(flow.catch_up(false)).expect("a commit"))
        });
    });
}

fn barrier(criterion: &mut Criterion) {
    with_flow(0, 3, |flow| {
        criterion.bench_function("barrier/through three shuffles", |timer| {
            timer.iter(|| block_on(flow.commit(false)).expect("a commit"))
        });
    });
}

criterion_group!(benches, state_table, shuffle, barrier);
criterion_main!(benches);
