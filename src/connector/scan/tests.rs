//! Steps the readers of a scan by hand, in every order that threads could run them.

use arrow::array::{AsArray, UInt64Array};
use arrow::datatypes::UInt64Type;
use proptest::prelude::*;
use serde::Deserialize;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::Epoch;
use tidegate_actors::metrics::Metrics;
use tidegate_actors::operator::{Expression, Output};
use tidegate_actors::runtime::{Source, SourceStep};
use tidegate_actors::state::{Environment, Store};

use super::*;

const ROWS: u64 = 60;
const BLOCK_ROWS: u64 = 3;

/// Two partitions that together hold the numbers below [`ROWS`].
struct Numbers {
    /// The first number of a block that cannot be decoded.
    bad: Option<u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Span(u64, u64);

impl Cursor for Span {
    fn name(&self) -> &str {
        "numbers"
    }

    fn remaining(&self) -> u64 {
        self.1 - self.0
    }
}

impl Input for Numbers {
    type Cursor = Span;
    type Block = u64;

    fn list(&self, known: &mut BTreeMap<u64, Span>) -> Result<Vec<Span>> {
        Ok(if known.is_empty() {
            vec![Span(0, 2 * BLOCK_ROWS), Span(2 * BLOCK_ROWS, ROWS)]
        } else {
            Vec::new()
        })
    }

    fn listing_interval(&self) -> Option<Duration> {
        None
    }

    fn read(&self, cursor: &mut Span) -> Result<Read<u64>> {
        cursor.0 += BLOCK_ROWS;
        Ok(Read::Block(cursor.0 - BLOCK_ROWS))
    }

    fn decode(&self, first: u64, _: &mut Rejects) -> Result<Decoded> {
        if self.bad == Some(first) {
            return Err(tidegate_actors::Error::Input(format!("{first} is bad")));
        }
        let numbers = UInt64Array::from_iter_values(first..first + BLOCK_ROWS);
        Ok(Decoded {
            chunk: Chunk::new(vec![Arc::new(numbers)], BLOCK_ROWS as usize)?,
            watermark: None,
            is_unsorted: false,
        })
    }
}

#[derive(Debug)]
struct FirstColumn;

impl Expression for FirstColumn {
    fn evaluate(&self, batch: &arrow::array::RecordBatch) -> Result<arrow::array::ArrayRef> {
        Ok(Arc::clone(batch.column(0)))
    }
}

fn environment(folder: &std::path::Path) -> Environment {
    Environment {
        store: Arc::new(Store::open(folder, 8 << 20, false).unwrap()),
        memory: MemoryBudget::new(1 << 20),
        metrics: Metrics::new(Arc::new(metrics::NoopRecorder)),
        batch_rows: 2,
        clock: Default::default(),
        resumed_from: Default::default(),
        audits: false,
        pace: Default::default(),
        share: None,
    }
}

fn readers(environment: &Environment, count: usize, bad: Option<u64>) -> Vec<Box<dyn Source>> {
    let setup = ScanSetup {
        freshness: Default::default(),
        in_order: false,
        is_changelog: false,
        signals_end: false,
        state: StateTableId { owner: 1, number: 2 },
        options: SourceOptions {
            policy: Arc::default(),
            unsorted: false,
            max_future: Duration::ZERO,
            idle_timeout: None,
        },
        reading: Reading { follows: false, closes_windows: false, is_final: false, is_lasting: true },
        shape: Calc::project(vec![Arc::new(FirstColumn)]),
        time: None,
        level_by: None,
        pace: Arc::default(),
        progress: Arc::default(),
    };
    let scan = Scan::recover(environment, count, 0, Numbers { bad }, setup).unwrap();
    (0..count).map(|worker| scan.reader(worker)).collect()
}

/// One poll, which adds its rows to `rows`. False if the reader is idle.
fn poll(reader: &mut dyn Source, rows: &mut Vec<u64>) -> Result<bool> {
    let step = reader.poll(&mut Rejects::default())?;
    if let SourceStep::Output(Output::Chunk(chunk)) = &step {
        rows.extend(chunk.columns()[0].as_primitive::<UInt64Type>().values());
    }
    Ok(!matches!(step, SourceStep::Idle(_)))
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    /// Each reader is offered the barrier after its own number of polls, and the crash follows the commit.
    #[test]
    fn the_stored_position_covers_exactly_the_rows_before_the_barrier(
        mut polls_left in prop::collection::vec(0..20u32, 3), order in prop::collection::vec(0..3usize, 0..80),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let environment = environment(folder.path());

        let (mut readers_before, mut checkpoint) = (readers(&environment, 3, None), Checkpoint::default());
        let (mut kept, mut lost, mut passed) = (Vec::new(), Vec::new(), [false; 3]);
        for turn in order.into_iter().chain((0..3).cycle().take(90)) {
            let reader = &mut *readers_before[turn];
            if !passed[turn] && polls_left[turn] == 0 && reader.is_at_boundary() {
                reader.commit(Barrier { versions: Default::default(), epoch: Epoch(1), flush: false }, &mut checkpoint).unwrap();
                passed[turn] = true;
            } else {
                poll(reader, if passed[turn] { &mut lost } else { &mut kept }).unwrap();
                polls_left[turn] = polls_left[turn].saturating_sub(1);
            }
        }
        prop_assert_eq!(passed, [true; 3]);
        environment.store.commit([&checkpoint]).unwrap();

        let mut after = readers(&environment, 1, None).remove(0);
        while poll(&mut *after, &mut kept).unwrap() {}
        kept.sort_unstable();
        prop_assert_eq!(kept, (0..ROWS).collect::<Vec<_>>());
    }

    /// The other readers run on for a while after one has failed.
    #[test]
    fn no_reader_passes_a_bad_block(block in 2..ROWS / BLOCK_ROWS, order in prop::collection::vec(0..3usize, 0..80)) {
        let (folder, bad) = (tempfile::tempdir().unwrap(), block * BLOCK_ROWS);
        let mut readers = readers(&environment(folder.path()), 3, Some(bad));
        let (mut rows, mut errors) = (Vec::new(), [const { None }; 3]);
        for turn in order.into_iter().chain((0..3).cycle().take(300)) {
            if errors[turn].is_none() {
                errors[turn] = poll(&mut *readers[turn], &mut rows).err().map(|error| error.to_string());
            }
        }
        prop_assert_eq!(errors, [(); 3].map(|()| Some(format!("{bad} is bad"))));
        rows.retain(|&row| row >= 2 * BLOCK_ROWS);
        rows.sort_unstable();
        prop_assert_eq!(rows, (2 * BLOCK_ROWS..bad).collect::<Vec<_>>());
    }
}
