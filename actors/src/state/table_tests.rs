use std::collections::BTreeMap;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::state::{StateCache, Write};
use crate::test_support::{TABLE, environment, seeded};

/// (virtual node, time, a byte that tells rows of one time apart)
type Key = (u16, Option<i64>, u8);

fn encode((_, time, rest): Key) -> Vec<u8> {
    [time.map_or(vec![0], |time| encode_time(EventTime(time)).to_vec()), vec![rest]].concat()
}

struct Fixture {
    table: StateTable,
    cleaning: Cleaning,
    /// Sealed epochs that are not written yet, oldest first.
    unwritten: VecDeque<Checkpoint>,
    environment: Environment,
    _folder: TempDir,
}

impl Fixture {
    fn new(cache_capacity: usize, point_deletes: bool) -> Self {
        let (environment, _folder) = environment(1 << 30, 16);
        let cleaning = Cleaning { cache_capacity, point_deletes, uses_cache: true };
        let table = StateTable::open(&environment, TABLE, VirtualNodes::ALL, Some(cleaning)).unwrap();
        Self { table, cleaning, unwritten: VecDeque::new(), environment, _folder }
    }

    fn insert(&mut self, keys: &[Key]) {
        keys.iter().for_each(|&key| self.table.insert(VirtualNode(key.0), &encode(key), &[]).unwrap());
    }

    fn delete(&mut self, keys: &[Key]) {
        keys.iter().for_each(|&key| self.table.delete(VirtualNode(key.0), &encode(key)).unwrap());
    }

    /// Seals an epoch, and returns the deletes that cleaning asked for.
    fn seal(&mut self, watermark: i64) -> Vec<Write> {
        let mut checkpoint = Checkpoint::new(0);
        self.table.commit(EventTime(watermark), &mut checkpoint).unwrap();
        let deletes =
            checkpoint.writes.iter().filter(|write| !matches!(write, Write::Put(..))).cloned().collect();
        self.unwritten.push_back(checkpoint);
        deletes
    }

    fn write_oldest(&mut self) -> bool {
        self.unwritten
            .pop_front()
            .inspect(|checkpoint| self.environment.store.commit([checkpoint]).unwrap())
            .is_some()
    }

    fn commit(&mut self, watermark: i64) -> Vec<Write> {
        let deletes = self.seal(watermark);
        while self.write_oldest() {}
        deletes
    }

    fn reopen(&mut self) {
        self.unwritten.clear();
        self.table =
            StateTable::open(&self.environment, TABLE, VirtualNodes::ALL, Some(self.cleaning)).unwrap();
    }

    fn cached(&self) -> Vec<i64> {
        self.table.watermark_cache().unwrap().keys().map(|key| key.time().unwrap().0).collect()
    }

    /// The times on disk, whatever the watermark hides.
    fn stored(&self) -> Vec<Option<i64>> {
        let mut times = Vec::new();
        scan_committed(&self.environment.store, TABLE, |key, _| {
            times.push(decode_time(key).map(|time| time.0));
            Ok(true)
        })
        .unwrap();
        times
    }
}

fn at(times: &[i64]) -> Vec<Key> {
    times.iter().map(|&time| (0, Some(time), 0)).collect()
}

fn range(vnode: u16, from: i64, to: i64) -> Write {
    let key = |time| TABLE.key(VirtualNode(vnode), &encode_time(EventTime(time)));
    Write::DeleteRange(key(from)..key(to))
}

#[test]
fn a_table_that_is_known_to_be_empty_is_not_cleaned() {
    let mut fixture = Fixture::new(3, false);
    fixture.insert(&at(&[7]));
    fixture.delete(&at(&[7]));
    assert_eq!(fixture.commit(100), []);
    assert_eq!(fixture.table.watermark_cache().unwrap().lowest_key(), Some(None));
}

#[test]
fn cleaning_is_strict_skips_what_the_cache_proves_empty_and_leaves_nulls() {
    let mut fixture = Fixture::new(3, false);
    fixture.insert(&[(0, Some(10), 0), (0, Some(40), 0), (0, None, 0), (0, None, 1)]);
    fixture.commit(0);
    assert_eq!(fixture.commit(25), [range(0, 10, 25)]);
    assert_eq!((fixture.stored(), fixture.cached()), (vec![None, None, Some(40)], vec![40]));
    assert_eq!(fixture.commit(39), []);
    assert_eq!(fixture.commit(40), []);
    assert_eq!(fixture.commit(41), [range(0, 40, 41)]);
    assert_eq!(fixture.stored(), [None, None]);
}

#[test]
fn a_refresh_merges_virtual_nodes_on_the_primary_key() {
    let mut fixture = Fixture::new(2, false);
    fixture.insert(&[(0, Some(50), 0), (0, Some(60), 0), (1, Some(10), 0)]);
    fixture.commit(0);
    fixture.reopen();
    assert!(!fixture.table.watermark_cache().unwrap().is_synced());
    fixture.commit(0);
    assert_eq!(fixture.cached(), [10, 50]);
}

#[test]
fn a_row_that_the_cache_never_admitted_is_still_cleaned() {
    for point_deletes in [false, true] {
        let mut fixture = Fixture::new(2, point_deletes);
        fixture.insert(&at(&[1, 2, 3, 4]));
        fixture.delete(&at(&[1, 2]));
        fixture.insert(&at(&[5]));
        fixture.commit(0);
        assert_eq!(fixture.stored(), [Some(3), Some(4), Some(5)]);
        fixture.delete(&at(&[3, 4]));
        fixture.commit(10);
        assert_eq!(fixture.stored(), []);
    }
}

#[test]
fn a_few_expired_rows_go_by_key_and_many_by_range() {
    let mut fixture = Fixture::new(3, true);
    fixture.insert(&at(&[1, 2, 3, 4, 5, 6]));
    fixture.commit(0);
    assert_eq!(fixture.commit(2), [Write::Delete(TABLE.key(VirtualNode(0), &encode((0, Some(1), 0))))]);
    assert_eq!(fixture.commit(6), [range(0, 2, 6)]);
}

#[test]
fn rows_that_expire_within_their_epoch_reach_no_disk() {
    let mut fixture = Fixture::new(2, false);
    fixture.insert(&at(&[1, 2, 3]));
    assert_eq!(fixture.seal(10), []);
    assert!(fixture.unwritten[0].sealed.is_empty());
}

#[test]
fn the_watermark_never_goes_back_and_nothing_is_written_below_it() {
    let mut fixture = Fixture::new(2, false);
    fixture.commit(10);
    fixture.commit(5);
    fixture.reopen();
    assert_eq!(fixture.table.cleaned_watermark(), EventTime(10));
    let error = fixture.table.insert(VirtualNode(0), &encode((0, Some(9), 0)), &[]).unwrap_err();
    assert!(error.to_string().contains("below the cleaned watermark"), "{error}");
}

#[derive(Debug, Clone)]
enum Step {
    /// The time is counted from the watermark.
    Put(Key, u8),
    Delete(Key),
    Seal(i64),
    Write,
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    let key = || (0..3u16, prop::option::weighted(0.9, 0..6i64), 0..2u8);
    prop_oneof![
        8 => (key(), any::<u8>()).prop_map(|(key, value)| Step::Put(key, value)),
        5 => key().prop_map(Step::Delete),
        3 => (0..4i64).prop_map(Step::Seal),
        3 => Just(Step::Write),
        1 => Just(Step::Crash),
    ]
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn a_table_reads_and_cleans_like_a_map(capacity in 1..6usize, point_deletes: bool, steps in prop::collection::vec(step(), 0..120)) {
        let mut fixture = Fixture::new(capacity, point_deletes);
        let (mut model, mut watermark) = (BTreeMap::<Key, u8>::new(), 0);
        // The committed model, and then one for each sealed epoch.
        let mut history = VecDeque::from([(model.clone(), watermark)]);
        for step in steps {
            let shifted = |key: Key| (key.0, key.1.map(|time| time + watermark), key.2);
            match step {
                Step::Put(key, value) => {
                    let key = shifted(key);
                    let write = if model.insert(key, value).is_some() { StateTable::update } else { StateTable::insert };
                    write(&mut fixture.table, VirtualNode(key.0), &encode(key), &[value]).unwrap();
                }
                Step::Delete(key) if model.remove(&shifted(key)).is_some() => fixture.delete(&[shifted(key)]),
                Step::Seal(advance) => {
                    watermark += advance;
                    fixture.seal(watermark);
                    model.retain(|key, _| key.1.is_none_or(|time| time >= watermark));
                    history.push_back((model.clone(), watermark));
                    prop_assert!(fixture.table.watermark_cache().unwrap().is_synced());
                }
                Step::Write if fixture.write_oldest() => drop(history.pop_front()),
                Step::Crash => {
                    fixture.reopen();
                    history.truncate(1);
                    (model, watermark) = history[0].clone();
                }
                Step::Delete(_) | Step::Write => {}
            }
            prop_assert_eq!(fixture.stored(), history[0].0.keys().map(|key| key.1).collect::<Vec<_>>());

            let mut scanned = Vec::new();
            for vnode in 0..3 {
                fixture.table.scan(VirtualNode(vnode), &[], None, |key, value| {
                    scanned.push((key.to_vec(), value[0]));
                    true
                }).unwrap();
            }
            prop_assert_eq!(scanned, model.iter().map(|(&key, &value)| (encode(key), value)).collect::<Vec<_>>());

            let probes: Vec<_> = (watermark - 2..watermark + 6).map(|time| (1, Some(time), 0)).map(|key| (key, encode(key))).collect();
            let mut found = vec![None; probes.len()];
            fixture.table.get_many(probes.iter().map(|(_, key)| (VirtualNode(1), &key[..])), |place, value| found[place] = Some(value[0])).unwrap();
            prop_assert_eq!(found, probes.iter().map(|(key, _)| model.get(key).copied()).collect::<Vec<_>>());

            let mut times: Vec<_> = model.keys().filter_map(|key| key.1).collect();
            times.sort_unstable();
            if fixture.table.watermark_cache().unwrap().is_synced() {
                prop_assert!(times.starts_with(&fixture.cached()));
                prop_assert_eq!(fixture.cached().is_empty(), times.is_empty());
            }
        }
    }
}
