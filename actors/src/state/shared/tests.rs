use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use proptest::prelude::*;

use super::*;
use crate::checkpoint::Checkpoint;
use crate::state::{RowCodec, VirtualNodes, encode_time};
use crate::test_support::{TABLE, environment, rows, seeded};

#[derive(Debug, Clone)]
enum Step {
    Write(Vec<(i64, Option<i64>)>),
    Read(usize, usize),
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => prop::collection::vec((0..20i64, prop::option::weighted(0.7, 0..5i64)), 1..6).prop_map(Step::Write),
        4 => (1..4usize, 1..4usize).prop_map(|(rows, epochs)| Step::Read(rows, epochs)),
        1 => Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn a_backfill_among_writes_adds_up_to_the_table_at_each_whole_epoch(steps in prop::collection::vec(step(), 0..60)) {
        let (environment, _folder) = environment(1 << 30, 8);
        let table = SharedTable { store: environment.store, id: TABLE, keeping: Keeping::Direct };
        let codec = RowCodec::for_values(&[DataType::Int64, DataType::Int64]).unwrap();
        let (mut versions, mut seen) = (vec![BTreeMap::new()], BTreeMap::new());
        let (mut position, mut trimmer) = (Position::START, Trimmer::default());
        let number = |number| encode_time(EventTime(number));
        for step in steps.into_iter().chain([Step::Read(1000, 1000)]) {
            match step {
                Step::Write(changes) => {
                    let encoded: Vec<_> = changes.iter().map(|&(key, value)| (number(key), value.map(|value| [number(key), number(value)].concat()))).collect();
                    let mut transaction = table.begin(Epoch(versions.len() as u64));
                    transaction.put(encoded.iter().map(|(key, row)| (&key[..], row.as_deref()))).unwrap();
                    transaction.commit(EventTime(0), false).unwrap();
                    let mut version = versions[versions.len() - 1].clone();
                    version.extend(changes);
                    version.retain(|_, value| value.is_some());
                    versions.push(version);
                }
                Step::Read(most, epochs) => {
                    let chunk = table.read(&mut position, most, epochs).unwrap().decode(&codec).unwrap();
                    for (place, row) in rows(&chunk, 2).into_iter().enumerate() {
                        match chunk.kind(place).retracts() {
                            true => prop_assert_eq!(seen.remove(&row[0].unwrap()), Some(row[1])),
                            false => prop_assert_eq!(seen.insert(row[0].unwrap(), row[1]), None),
                        }
                    }
                    if let Some(epoch) = position.whole_epoch() {
                        prop_assert_eq!(&seen, &versions[epoch.0 as usize]);
                    }
                }
                Step::Trim => trimmer.trim(&table, Keep { after: position.epoch.unwrap_or(Epoch(u64::MAX)), since: EventTime::END, bytes: 0 }).unwrap(),
            }
        }
        prop_assert_eq!(Some(&seen), versions.last());
        trimmer.trim(&table, Keep { after: Epoch(u64::MAX), since: EventTime::START, bytes: 0 }).unwrap();
        prop_assert_eq!(table.read(&mut Position::after(Epoch(0)), 1, 1).is_err(), table.head().unwrap() > Epoch(0));
    }
}

#[test]
fn a_backfill_among_pages_that_are_written_ahead_gives_each_committed_row_once() {
    for seed in 0..8 {
        let (mut rng, (environment, _folder)) = (fastrand::Rng::with_seed(seed), environment(1 << 20, 8));
        let table = SharedTable { store: environment.store.clone(), id: TABLE, keeping: Keeping::Appended };
        let mut writers = [0, 1].map(|worker| {
            TableWriter::open(&environment, table.clone(), VirtualNodes::of_worker(worker, 2)).unwrap()
        });
        let codec = RowCodec::for_values(&[DataType::Int64]).unwrap();
        let (mut position, mut seen, mut written, mut committed) = (Position::START, Vec::new(), 0, 0);
        for epoch in 1..=12 {
            for writer in [0, 1, 0, 1] {
                let first = written;
                written += rng.i64(0..2000);
                for row in (first..written).map(|number| encode_time(EventTime(number))) {
                    writers[writer].change(ChangeKind::Insert, i64::MIN, &[], &row).unwrap();
                }
                writers[writer].account().unwrap();
                for _ in 0..if epoch > 3 { rng.u8(..3) } else { 0 } {
                    seen.extend(rows(&table.read(&mut position, 1, 1).unwrap().decode(&codec).unwrap(), 1));
                }
                assert!(seen.iter().all(|row| row[0] < Some(committed)), "{seed}");
            }
            let mut checkpoint = Checkpoint::default();
            for writer in &mut writers {
                writer.commit(Epoch(epoch), EventTime::START, &mut checkpoint).unwrap();
            }
            environment.store.commit([&checkpoint]).unwrap();
            committed = written;
        }
        while position.whole_epoch() < Some(Epoch(12)) {
            seen.extend(rows(&table.read(&mut position, 1, 1).unwrap().decode(&codec).unwrap(), 1));
        }
        seen.sort_unstable();
        assert!(seen.iter().map(|row| row[0]).eq((0..written).map(Some)), "{seed}");
    }
}
