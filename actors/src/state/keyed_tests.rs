//! Keyed and appended rows against a map, through evictions, commits that lag, and restarts.

use std::collections::{BTreeMap, VecDeque};

use arrow::array::BinaryArray;
use fastrand::Rng;

use super::{AppendedRows, Evicted, KeyedRows};
use crate::state::{Checkpoint, Environment};
use crate::test_support::{environment, space};

/// Runs `step` on a key many times, under a budget that holds a few keys. The key 0 is hot.
fn run<T>(
    seed: u64,
    open: impl Fn(&Environment) -> T,
    commit: impl Fn(&mut T, &mut Checkpoint),
    mut step: impl FnMut(&mut T, &mut Rng, [u8; 2]),
) {
    let mut rng = Rng::with_seed(seed);
    let (mut environment, _folder) = environment([8 << 10, 64 << 10, 512 << 10][seed as usize % 3], 8);
    let (mut rows, mut uncommitted) = (open(&environment), VecDeque::new());
    for _ in 0..60 {
        for _ in 0..rng.usize(..80) {
            let keys = [1, 8, 2000][rng.usize(..3)];
            let key = rng.u16(..keys).to_be_bytes();
            step(&mut rows, &mut rng, key);
        }
        let mut checkpoint = Checkpoint::default();
        commit(&mut rows, &mut checkpoint);
        uncommitted.push_back(checkpoint);
        let restarts = rng.u8(..25) == 0;
        let lag = if restarts { 0 } else { rng.usize(..3) };
        let due = Vec::from_iter(uncommitted.drain(..uncommitted.len().saturating_sub(lag)));
        environment.store.commit(&due).unwrap();
        if restarts {
            environment.resumed_from.0 += 1;
            rows = open(&environment);
        }
    }
}

fn value(rng: &mut Rng) -> Vec<u8> {
    vec![rng.u8(..); [0, 5, 300][rng.usize(..3)]]
}

#[test]
fn keyed_rows_are_a_sorted_map_for_each_key() {
    for seed in 0..30 {
        let mut model = BTreeMap::<[u8; 2], BTreeMap<Vec<u8>, Vec<u8>>>::new();
        let open = |environment: &Environment| KeyedRows::open(&space(environment), 0).unwrap();
        run(
            seed,
            open,
            |rows, checkpoint| rows.commit(checkpoint).unwrap(),
            |rows, rng, key| {
                let (entries, sort) = (model.entry(key).or_default(), vec![rng.u8(..30); rng.usize(..3)]);
                match rng.u8(..100) {
                    0 => (rows.clear(&key).unwrap(), entries.clear()).0,
                    1..5 => {
                        let slots = rows.slots(&BinaryArray::from_iter_values([[0, 3], key])).unwrap();
                        rows.will_change(slots[1]);
                    }
                    5..10 => rows.prefetch(&BinaryArray::from_iter_values([key, [0, 3], key])).unwrap(),
                    10..25 => rows.account(),
                    25..45 => (rows.remove(&key, &sort).unwrap(), entries.remove(&sort)).0,
                    45..85 => {
                        let value = value(rng);
                        rows.put(&key, &sort, &value).unwrap();
                        entries.insert(sort, value);
                    }
                    _ => {
                        let page = rows.page(&key, &sort, usize::MAX).unwrap();
                        let expected =
                            entries.range(sort.clone()..).map(|(sort, value)| (&sort[..], &value[..]));
                        assert!(
                            page.iter().map(|entry| (entry.sort(), entry.value())).eq(expected),
                            "{seed}"
                        );
                        let found = rows.get(&key, &sort).unwrap().map(|entry| entry.value().to_vec());
                        assert_eq!(found.as_ref(), entries.get(&sort), "{seed}");
                        let second = rows.nth(&key, 1).unwrap().map(|entry| entry.sort().to_vec());
                        assert_eq!(second.as_ref(), entries.keys().nth(1), "{seed}");
                    }
                }
            },
        );
    }
}

#[test]
fn appended_rows_come_back_in_order_wherever_a_scan_stops() {
    for seed in 0..15 {
        let mut model = BTreeMap::<[u8; 2], Vec<Vec<u8>>>::new();
        let open = |environment: &Environment| AppendedRows::open(&space(environment), 0).unwrap();
        run(
            seed,
            open,
            |rows, checkpoint| rows.commit(checkpoint).unwrap(),
            |rows, rng, key| {
                let expected = model.entry(key).or_default();
                if rng.u8(..8) > 0 {
                    let value = if rng.u8(..200) == 0 { vec![7; 70_000] } else { value(rng) };
                    rows.push(&key, &value);
                    return expected.push(value);
                }
                let (mut found, mut resume) = (Vec::new(), None);
                loop {
                    let visit = |row: &[u8]| (found.push(row.to_vec()), rng.u8(..20) > 0).1;
                    resume = rows.scan(&key, resume, visit).unwrap();
                    rows.account();
                    if resume.is_none() {
                        break assert!(found == *expected, "{seed}");
                    }
                }
            },
        );
    }
}

#[test]
fn the_filter_has_every_evicted_key_and_few_others_within_its_share() {
    for (budget, most_passing) in [(8 << 20, 1500), (256 << 10, 100_000)] {
        let (environment, _folder) = environment(budget, 8);
        let mut evicted = Evicted::over(&space(&environment).table(0).unwrap(), &environment);
        let keys = Vec::from_iter((0..200_000u32).map(u32::to_be_bytes));
        let (old, new) = keys.split_at(100_000);
        old.chunks(3000).for_each(|keys| evicted.add(keys.iter().map(|key| &key[..])));
        assert!(old.iter().all(|key| evicted.may_hold(key)));
        assert!(new.iter().filter(|key| evicted.may_hold(*key)).count() < most_passing);
        assert!(environment.memory.filter_room_bytes() > 0);
    }
}
