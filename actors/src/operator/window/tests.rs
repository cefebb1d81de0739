use std::collections::BTreeMap;

use proptest::option::weighted;
use proptest::prelude::*;

use super::*;
use crate::barrier::Message;
use crate::message::EventTime;
use crate::operator::Operator;
use crate::operator::aggregate::PartialAggregate;
use crate::state::{Checkpoint, Cleaning, Environment, StateTable, VirtualNodes, scan_committed};
use crate::test_support::{Row, TABLE, barrier, chunk, drive, environment, rows, sample, seeded};

/// (k, v, f, time)
const TYPES: [DataType; 4] = [DataType::Int64, DataType::Int64, DataType::Boolean, BOUND_TYPE];

fn table(environment: &Environment) -> StateTable {
    StateTable::open(environment, TABLE, VirtualNodes::ALL, Some(Cleaning::default())).unwrap()
}

/// With `expand`, rows are copied to each of their windows rather than shared in panes.
fn operators(environment: &Environment, windows: Windows, expand: bool) -> Vec<Box<dyn Operator>> {
    let input = if expand { WindowInput::End(5) } else { WindowInput::Time(3) };
    let mut operators: Vec<Box<dyn Operator>> = vec![
        Box::new(Expand::new(environment, windows, 3)),
        Box::new(
            PartialAggregate::new(environment, &sample::aggregation(), Some(PaneAssigner { windows, input }))
                .unwrap(),
        ),
        Box::new(
            WindowAggregate::new(environment, &sample::aggregation(), windows, table(environment)).unwrap(),
        ),
    ];
    operators.split_off(usize::from(!expand))
}

#[derive(Debug, Clone)]
enum Step {
    /// Times are counted from the watermark.
    Rows(Vec<Row>),
    Advance(i64),
    Commit {
        restart: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let row =
        (weighted(0.9, 0..40i64), weighted(0.8, -9..9i64), weighted(0.8, 0..2i64), weighted(0.95, -8..20i64));
    prop_oneof![
        3 => prop::collection::vec(row.prop_map(|(k, v, f, time)| vec![k, v, f, time]), 1..20).prop_map(Step::Rows),
        2 => (1..9i64).prop_map(Step::Advance),
        2 => prop::bool::weighted(0.3).prop_map(|restart| Step::Commit { restart }),
    ]
}

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn windows_close_once_with_the_rows_that_were_in_time(
        (size_ms, slide_ms, offset_ms, cumulates) in (1..12i64, 1..8i64, -3..4i64, prop::bool::weighted(0.3)),
        (evict, expand, batch_rows) in (any::<bool>(), any::<bool>(), 1..9usize),
        steps in prop::collection::vec(step(), 0..30),
    ) {
        let size_ms = if cumulates { slide_ms * (1 + size_ms / 3) } else { size_ms };
        let windows = Windows { size_ms, slide_ms, offset_ms, cumulates };
        // Every window that holds a time, as its start and its end.
        let holding = |time: i64| {
            let (period, shortest) = if cumulates { (size_ms, slide_ms) } else { (slide_ms, size_ms) };
            let starts = (time - size_ms + 1..=time).filter(move |start| (start - offset_ms) % period == 0);
            starts.flat_map(move |start| (start + shortest..=start + size_ms).step_by(slide_ms as usize).map(move |end| (start, end))).filter(move |&(_, end)| end > time)
        };
        let (environment, _folder) = environment(if evict { 0 } else { 1 << 30 }, batch_rows);
        let mut running = operators(&environment, windows, expand);
        let mut checkpoint = Checkpoint::new(0);
        let (mut watermark, mut rejected) = (-20, 0);
        let mut open = BTreeMap::<(i64, Option<i64>), Vec<Row>>::new();
        drive(&mut running, Message::Watermark(EventTime(watermark)), &mut checkpoint);
        for step in steps.into_iter().chain([Step::Advance(100), Step::Commit { restart: false }]) {
            let message = match &step {
                Step::Rows(input) => {
                    let input: Vec<Row> = input.iter().map(|row| vec![row[0], row[1], row[2], row[3].map(|time| time + watermark)]).collect();
                    for row in &input {
                        let (missed, counted): (Vec<_>, Vec<_>) = row[3].into_iter().flat_map(holding).map(|(_, end)| end).partition(|&end| end <= watermark);
                        rejected += u64::from(row[3].is_none() || !missed.is_empty());
                        counted.into_iter().for_each(|end| open.entry((end, row[0])).or_default().push(row.clone()));
                    }
                    Message::Chunk(chunk(&input, &TYPES))
                }
                Step::Advance(by) => {
                    watermark += by;
                    Message::Watermark(EventTime(watermark))
                }
                Step::Commit { .. } => barrier(),
            };
            let chunks = drive(&mut running, message, &mut checkpoint);
            prop_assert!(chunks.iter().all(|chunk| chunk.len() <= batch_rows));
            let mut emitted: Vec<Row> = chunks.iter().flat_map(|chunk| rows(chunk, 10)).collect();
            emitted.sort_by_key(|row| (row[8], row[0]));
            let closed = open.extract_if(.., |&(end, _), _| end <= watermark);
            let expected = closed.map(|((end, _), group)| [sample::expected(&group), vec![holding(end - 1).find(|window| window.1 == end).map(|(start, _)| start), Some(end), Some(end - 1)]].concat());
            prop_assert_eq!(emitted, expected.collect::<Vec<_>>());
            prop_assert_eq!(checkpoint.rejects.counts().total(), rejected);

            if let Step::Commit { restart } = step {
                environment.store.commit([&std::mem::replace(&mut checkpoint, Checkpoint::new(0))]).unwrap();
                rejected = 0;
                let mut ends: Vec<_> = open.keys().map(|&(end, _)| end).collect();
                ends.dedup();
                prop_assert_eq!(count_open_windows(&table(&environment), windows).unwrap(), ends.len() as u64);
                if restart {
                    running = operators(&environment, windows, expand);
                    prop_assert!(drive(&mut running, Message::Watermark(EventTime(watermark)), &mut checkpoint).is_empty());
                }
            }
        }
        scan_committed(&environment.store, TABLE, |key, _| panic!("{key:?} outlived its window")).unwrap();
    }
}
