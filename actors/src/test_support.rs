//! A real store in a temporary folder, and a driver that steps operators by hand.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use tempfile::TempDir;

use crate::barrier::{Barrier, Message};
use crate::memory::MemoryBudget;
use crate::message::{Chunk, Epoch, Origin, Provenance, SourcePolicy};
use crate::metrics::Metrics;
use crate::operator::{Operator, Output};
use crate::state::{Checkpoint, Environment, StateSpace, StateTableId, Store, VirtualNodes};

pub(crate) const TABLE: StateTableId = StateTableId { owner: 7, number: 1 };

/// A row of nullable integers. Timestamps show as their milliseconds.
pub(crate) type Row = Vec<Option<i64>>;

pub(crate) fn environment(memory_bytes: usize, batch_rows: usize) -> (Environment, TempDir) {
    let folder = TempDir::new().unwrap();
    let environment = Environment {
        store: Arc::new(Store::open(folder.path(), 8 << 20, false).unwrap()),
        memory: MemoryBudget::new(memory_bytes),
        metrics: Metrics::new(Arc::new(metrics::NoopRecorder)),
        batch_rows,
        clock: Default::default(),
        resumed_from: Epoch::default(),
        audits: false,
        pace: Default::default(),
        share: None,
    };
    (environment, folder)
}

pub(crate) fn space(environment: &Environment) -> StateSpace<'_> {
    StateSpace { environment, id: TABLE, vnodes: VirtualNodes::ALL, ttl_ms: None }
}

#[derive(Debug)]
struct Numbered(SourcePolicy);

impl Provenance for Numbered {
    fn source(&self) -> &SourcePolicy {
        &self.0
    }

    fn position(&self, record: usize) -> String {
        format!("row {record}")
    }

    fn raw(&self, _: usize) -> String {
        String::new()
    }

    fn size_bytes(&self) -> usize {
        0
    }
}

/// A chunk, as from a source, of `rows` cast to `types`.
pub(crate) fn chunk(rows: &[Row], types: &[DataType]) -> Chunk {
    let column = |(index, data_type)| -> ArrayRef {
        cast(&rows.iter().map(|row: &Row| -> Option<i64> { row[index] }).collect::<Int64Array>(), data_type)
            .unwrap()
    };
    let origin = Origin {
        block: Arc::new(Numbered(SourcePolicy::default())),
        records: (0..rows.len() as u32).collect(),
    };
    Chunk::new(types.iter().enumerate().map(column).collect(), rows.len()).unwrap().with_origin(origin)
}

/// The first `width` columns of a chunk.
pub(crate) fn rows(chunk: &Chunk, width: usize) -> Vec<Row> {
    let columns: Vec<_> =
        chunk.columns()[..width].iter().map(|column| cast(column, &DataType::Int64).unwrap()).collect();
    (0..chunk.len())
        .map(|row| {
            columns.iter().map(|column| column.as_primitive::<Int64Type>().iter().nth(row).unwrap()).collect()
        })
        .collect()
}

pub(crate) fn barrier() -> Message {
    Message::Barrier(Barrier { epoch: Epoch(1), ..Barrier::default() })
}

/// Sends one message through `operators`, and returns the chunks that leave the last.
pub(crate) fn drive(
    operators: &mut [Box<dyn Operator>],
    message: Message,
    checkpoint: &mut Checkpoint,
) -> Vec<Chunk> {
    let Some((operator, rest)) = operators.split_first_mut() else {
        return if let Message::Chunk(chunk) = message { vec![chunk] } else { Vec::new() };
    };
    match message.clone() {
        Message::Chunk(chunk) => operator.on_chunk(chunk, &mut checkpoint.rejects).unwrap(),
        Message::Watermark(watermark) => operator.on_watermark(watermark).unwrap(),
        Message::Barrier(_) => operator.on_barrier().unwrap(),
    }
    let mut chunks = Vec::new();
    while let Some(output) = operator.next_output().unwrap() {
        let output = match output {
            Output::Chunk(chunk) => Message::Chunk(chunk),
            Output::Watermark(watermark) => Message::Watermark(watermark),
        };
        chunks.extend(drive(rest, output, checkpoint));
    }
    if let Message::Barrier(barrier) = &message {
        operator.commit(barrier.clone(), checkpoint).unwrap();
        chunks.extend(drive(rest, message, checkpoint));
    }
    chunks
}

/// COUNT(*), COUNT(v), SUM(v), MIN(v), MAX(v) and SUM(v) FILTER (WHERE f), by k, over (k, v, f, ...).
pub(crate) mod sample {
    use super::*;
    use crate::operator::aggregate::{Aggregation, Call, Function};

    pub(crate) fn aggregation() -> Aggregation {
        let call = |function, has_argument: bool, filter| Call {
            filter,
            ..Call::new(
                function,
                Vec::from_iter(has_argument.then_some((1, DataType::Int64))),
                DataType::Int64,
            )
        };
        let mut calls = vec![call(Function::Count, false, None)];
        calls.extend(
            [Function::Count, Function::Sum, Function::Min, Function::Max]
                .map(|function| call(function, true, None)),
        );
        calls.push(call(Function::Sum, true, Some(2)));
        Aggregation { key_types: vec![DataType::Int64], calls, lasting: Vec::new() }
    }

    /// The key and results of one group, worked out naively.
    pub(crate) fn expected(group: &[Row]) -> Row {
        let values = || group.iter().filter_map(|row| row[1]);
        let filtered = group.iter().filter(|row| row[2] == Some(1)).filter_map(|row| row[1]);
        let counts = [group.len(), values().count()].map(|count| Some(count as i64));
        vec![
            group[0][0],
            counts[0],
            counts[1],
            values().reduce(|a, b| a + b),
            values().min(),
            values().max(),
            filtered.reduce(|a, b| a + b),
        ]
    }
}

/// Runs `cases` cases of a property from a fixed seed, which `PROPTEST_RNG_SEED` overrides.
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let default = Config::default();
    let rng_seed = if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..default }
}
