use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::DataType;
use proptest::prelude::*;

use super::*;
use crate::state::{Checkpoint, RowCodec, VirtualNodes, encode_time};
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

/// The rows are wide, so that a write has several pages.
#[test]
fn pages_of_a_table_with_no_key_keep_each_rows_changes_and_age() {
    let codec = RowCodec::for_values(&[DataType::Int64, DataType::Utf8View]).unwrap();
    let row = |number| [&encode_time(EventTime(number))[..], &[1], &[b'x'; 3000], &[0]].concat();
    let apply = |piece: Piece, rows_so_far: &mut BTreeSet<i64>| {
        let chunk = piece.decode(&codec).unwrap();
        for (place, row) in rows(&chunk, 1).into_iter().enumerate() {
            let (number, retracts) = (row[0].unwrap(), chunk.kind(place).retracts());
            assert!(if retracts { rows_so_far.remove(&number) } else { rows_so_far.insert(number) });
        }
    };
    for seed in 0..20 {
        let (mut rng, (environment, _folder)) = (fastrand::Rng::with_seed(seed), environment(1 << 30, 8));
        let table = SharedTable { store: environment.store, id: TABLE, keeping: Keeping::Direct };
        // Each row, and the epoch that last wrote it.
        let (mut model, mut numbers) = (BTreeMap::new(), 0..);
        let (mut position, mut seen) = (Position::START, BTreeSet::new());
        for epoch in 1..30 {
            let mut transaction = table.begin(Epoch(epoch as u64));
            if epoch < 5 || rng.bool() {
                for number in numbers.by_ref().take(rng.usize(1..20)) {
                    transaction.append(&row(number));
                    model.insert(number, epoch);
                }
            } else {
                let mut changes = Vec::new();
                for old in rng.choose_multiple(model.keys().copied(), 4) {
                    let new = numbers.next().filter(|_| rng.bool());
                    model.remove(&old);
                    model.extend(new.map(|new| (new, epoch)));
                    changes.push((row(old), new.map(row)));
                }
                transaction
                    .replace_rows(changes.iter().map(|(old, new)| (&old[..], new.as_deref())))
                    .unwrap();
            }
            transaction.commit(EventTime(epoch), true).unwrap();
            for _ in 0..if epoch > 3 { rng.u8(..3) } else { 0 } {
                apply(table.read(&mut position, 1, 9).unwrap(), &mut seen);
            }
        }
        while position.whole_epoch() < Some(table.head().unwrap()) {
            apply(table.read(&mut position, 1, 9).unwrap(), &mut seen);
        }
        assert!(seen.iter().eq(model.keys()), "{seed}");

        table.forget(EventTime(15), Epoch(u64::MAX)).unwrap();
        model.retain(|_, &mut epoch| epoch >= 15);
        let mut kept = BTreeSet::new();
        table.scan(7, |piece| Ok((apply(piece, &mut kept), true).1)).unwrap();
        assert!(kept.iter().eq(model.keys()), "{seed}");
    }
}

#[test]
fn a_scan_whose_reader_stalls_lets_the_store_open_anew() {
    let (environment, _folder) = environment(1 << 30, 8);
    let table = SharedTable { store: environment.store, id: TABLE, keeping: Keeping::Direct };
    let mut transaction = table.begin(Epoch(1));
    transaction.put([b"a", b"b"].into_iter().map(|key| (&key[..], Some(&key[..])))).unwrap();
    transaction.commit(EventTime(0), false).unwrap();
    let scanned = table.scan(1, |_| table.store.reopen().map(|()| true));
    assert!(matches!(scanned, Err(crate::Error::StoreClosed)), "{scanned:?}");
}
