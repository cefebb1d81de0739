use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type};
use metrics::{Counter, Gauge};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;

use super::*;
use crate::Error;
use crate::barrier::{Barrier, Message};
use crate::memory::{MemoryBudget, Pool};
use crate::message::{ChangeKind, Epoch};
use crate::operator::join::{Join, JoinKind, LookupJoin};
use crate::operator::{Expression, Operator, Setup};
use crate::state::{Checkpoint, RowCodec};
use crate::test_support::{Row, chunk, drive, environment, rows, seeded, space};
use crate::waker::Waker;

struct Counted {
    cache: Arc<SideInputCache>,
    counts: [Arc<AtomicU64>; 5],
}

impl Counted {
    fn with(capacity: usize, adjust: impl FnOnce(SideInputCache) -> SideInputCache) -> Self {
        let counts: [Arc<AtomicU64>; 5] = Default::default();
        let [hits, misses, evictions, in_use_evictions, restream_errors] =
            counts.clone().map(|count| Counter::from_arc(count));
        let metrics = CacheMetrics { hits, misses, evictions, in_use_evictions, restream_errors };
        Self { cache: Arc::new(adjust(SideInputCache::new(capacity, metrics).unwrap())), counts }
    }

    fn new(capacity: usize) -> Self {
        Self::with(capacity, |cache| cache)
    }

    /// Tokens are written `side input:version`.
    fn begin(&self, tokens: &[&str]) -> Bundle {
        self.cache.set_valid_tokens(tokens.iter().map(|token| {
            let (side_input, version) = token.split_once(':').unwrap();
            Token { transform: "t".into(), side_input: side_input.into(), version: version.as_bytes().into() }
        }))
    }

    /// Hits, misses, evictions, evictions in use, and errors.
    fn counts(&self) -> [u64; 5] {
        self.counts.each_ref().map(|count| count.load(SeqCst))
    }
}

fn one(text: &str) -> Rows {
    [text].into_iter().collect()
}

fn get(bundle: &Bundle, side_input: &str, key: &str) -> Option<Rows> {
    bundle.query("t", side_input, None, &[key.as_bytes()]).remove(0)
}

fn put(bundle: &Bundle, side_input: &str, key: &str, rows: Rows) {
    assert_eq!(
        bundle.set("t", side_input, None, &[key.as_bytes()], || Ok(vec![rows.clone()])).unwrap(),
        [rows]
    );
}

#[test]
fn a_capacity_of_zero_is_refused() {
    let (environment, _folder) = environment(1 << 20, 1);
    assert!(SideInputCache::new(0, CacheMetrics::new(&environment.metrics)).is_err());
}

#[test]
fn entries_outlive_their_bundle_and_not_their_version() {
    let cache = Counted::new(4);
    let bundle = cache.begin(&["A:x"]);
    assert_eq!(get(&bundle, "A", "k"), None);
    put(&bundle, "A", "k", one("10"));
    assert_eq!(get(&bundle, "A", "k"), Some(one("10")));
    assert_eq!(cache.counts(), [1, 1, 0, 0, 0]);
    bundle.complete_bundle();
    assert_eq!(get(&cache.begin(&["A:x"]), "A", "k"), Some(one("10")));
    assert_eq!(get(&cache.begin(&["A:y"]), "A", "k"), None);
}

#[test]
fn a_miss_is_cached_and_windows_are_apart() {
    let cache = Counted::new(4);
    let bundle = cache.begin(&["A:x"]);
    bundle.set("t", "A", Some((0, 10)), &[b"k"], || Ok(vec![Rows::default()])).unwrap();
    let found =
        [Some((0, 10)), Some((0, 11)), None].map(|window| bundle.query("t", "A", window, &[b"k"]).remove(0));
    assert_eq!(found, [Some(Rows::default()), None, None]);
}

#[test]
fn without_its_token_nothing_is_found_or_kept() {
    let cache = Counted::new(4);
    let other = cache.begin(&["A:x"]);
    put(&other, "A", "old", one("1"));
    for tokens in [&[][..], &["B:x"]] {
        let bundle = cache.begin(tokens);
        put(&bundle, "A", "k", one("10"));
        assert_eq!([get(&bundle, "A", "k"), get(&bundle, "A", "old")], [None, None]);
    }
    assert_eq!(cache.counts(), [0; 5]);
    assert_eq!(get(&other, "A", "k"), None);
}

#[test]
fn an_entry_of_an_invalid_token_goes_first() {
    let cache = Counted::new(2);
    let running = cache.begin(&["B:x"]);
    put(&running, "B", "k", one("b"));
    for round in 0..50 {
        put(&cache.begin(&[&format!("A:{round}")]), "A", "k", one("a"));
        let third = cache.begin(&[&format!("C:{round}")]);
        put(&third, "C", "k", one("c"));
        assert_eq!(get(&cache.begin(&[&format!("A:{round}")]), "A", "k"), None);
        assert_eq!([get(&running, "B", "k"), get(&third, "C", "k")], [Some(one("b")), Some(one("c"))]);
    }
    assert_eq!(cache.counts()[2..], [99, 0, 0]);
}

#[test]
fn an_entry_in_use_goes_if_it_must_and_its_reader_keeps_it() {
    let cache = Counted::new(1);
    let bundle = cache.begin(&["A:x", "B:x"]);
    put(&bundle, "A", "k", one("a"));
    put(&bundle, "A", "k", one("a"));
    let held = get(&bundle, "A", "k");
    put(&bundle, "B", "k", one("b"));
    assert_eq!(
        [held, get(&bundle, "A", "k"), get(&bundle, "B", "k")],
        [Some(one("a")), None, Some(one("b"))]
    );
    assert_eq!(cache.counts()[2..], [0, 1, 0]);
}

#[test]
fn ids_are_not_joined() {
    let cache = Counted::new(4);
    let ids = [("ab", "c"), ("a", "bc")];
    let bundle = cache.cache.set_valid_tokens(ids.map(|(transform, side_input)| Token {
        transform: transform.into(),
        side_input: side_input.into(),
        version: [1].into(),
    }));
    bundle.set("ab", "c", None, &[b"k"], || Ok(vec![one("1")])).unwrap();
    assert_eq!(ids.map(|(a, b)| bundle.query(a, b, None, &[b"k"]).remove(0)), [Some(one("1")), None]);
}

#[test]
fn a_slow_bundle_cannot_store_under_a_newer_version() {
    let cache = Counted::new(4);
    let (slow, fast) = (cache.begin(&["A:x"]), cache.begin(&["A:y"]));
    put(&slow, "A", "k", one("old"));
    assert_eq!(get(&fast, "A", "k"), None);
}

#[test]
fn a_read_holds_no_lock_and_one_that_fails_evicts_nothing() {
    let cache = Counted::new(1);
    let bundle = cache.begin(&["A:x"]);
    let read = || {
        put(&bundle, "A", "k", one("10"));
        Err(Error::Stopped)
    };
    assert!(bundle.set("t", "A", None, &[b"other"], read).is_err());
    assert_eq!(get(&bundle, "A", "k"), Some(one("10")));
    assert_eq!(cache.counts(), [1, 0, 0, 0, 1]);
}

#[test]
fn its_bytes_count_toward_the_budget() {
    let bytes = Arc::new(AtomicU64::new(0));
    let memory = MemoryBudget::new(1 << 20).reserve(Pool::Cache, Gauge::from_arc(Arc::clone(&bytes) as _));
    let cache = Counted::with(1000, |cache| cache.within(10_000, memory));
    let bundle = cache.begin(&["A:x"]);
    (0..100).for_each(|key| put(&bundle, "A", &key.to_string(), one(&"x".repeat(900))));
    put(&bundle, "A", "large", one(&"x".repeat(5000)));
    assert_eq!(get(&bundle, "A", "large"), None);
    assert!((9000.0..=10_000.0).contains(&f64::from_bits(bytes.load(SeqCst))));
    assert_eq!(cache.counts()[3], 90);
}

/// Rows of (key, value), of which a read gives at most `per_read` keys.
struct Listed {
    version: [u8; 1],
    rows: Vec<Row>,
    per_read: usize,
}

fn encode(value: Option<i64>) -> Vec<u8> {
    let column = chunk(&[vec![value]], &[DataType::Int64]);
    RowCodec::for_keys(&[DataType::Int64]).unwrap().encode(column.columns(), 1).unwrap().value(0).to_vec()
}

impl Snapshot for Listed {
    fn version(&self) -> &[u8] {
        &self.version
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn read(&self, keys: &[&[u8]]) -> Result<Vec<Rows>> {
        let of = |key: &&[u8]| {
            self.rows.iter().filter(|row| encode(row[0]) == *key).map(|row| encode(row[1])).collect()
        };
        Ok(keys.iter().take(self.per_read).map(of).collect())
    }
}

/// The left value is below the right one, over (key, value, value).
#[derive(Debug)]
struct Below;

impl Expression for Below {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let [left, right] = [1, 2].map(|column| batch.column(column).as_primitive::<Int64Type>());
        Ok(Arc::new(left.iter().zip(right).map(|(a, b)| Some(a? < b?)).collect::<BooleanArray>()))
    }
}

fn table() -> impl Strategy<Value = Vec<Row>> {
    vec(vec(weighted(0.9, 0..4i64), 2), 0..14)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_cache_never_gives_other_rows_nor_holds_too_many(
        capacity in 1..12usize,
        steps in vec((0..3usize, 0..14u8, 0..6u8, any::<bool>()), 0..200),
    ) {
        let cache = Counted::new(capacity);
        let mut bundles: Vec<_> = (0..3).map(|_| (0, cache.begin(&["A:0"]))).collect();
        let mut stored = 0;
        for (actor, version, key, switches) in steps {
            if switches {
                bundles[actor] = (version, cache.begin(&[&format!("A:{version}")]));
            }
            let ((version, bundle), key) = (&bundles[actor], key.to_string());
            let right = one(&format!("{version} {key}"));
            if get(bundle, "A", &key).is_none() {
                put(bundle, "A", &key, right.clone());
                stored += 1;
            }
            prop_assert_eq!(get(bundle, "A", &key), Some(right));
        }
        let [.., evictions, in_use, _] = cache.counts();
        let held = (0..14).flat_map(|version| (0..6).map(move |key| (version, key)))
            .filter(|(version, key)| get(&cache.begin(&[&format!("A:{version}")]), "A", &key.to_string()).is_some());
        prop_assert_eq!((held.count(), (evictions + in_use) as usize), (stored.min(capacity), stored.saturating_sub(capacity)));
    }

    #[test]
    fn a_lookup_join_matches_a_model(
        epochs in vec((table(), table(), vec(any::<prop::sample::Index>(), 0..6)), 1..5),
        (is_left, has_condition, updates) in any::<(bool, bool, bool)>(),
        (batch_rows, per_read, capacity) in (1..9usize, 1..4usize, 1..6usize),
    ) {
        let (environment, _folder) = environment(1 << 20, batch_rows);
        let cache = Counted::new(capacity).cache;
        let versions = |epoch: usize| {
            let rows = epochs.get(epoch).map(|epoch| epoch.0.clone()).unwrap_or_default();
            let token = Token { transform: "t".into(), side_input: "A".into(), version: [epoch as u8].into() };
            let snapshot = Arc::new(Listed { version: [epoch as u8], rows, per_read });
            let version = Version { token, snapshot, cache: Arc::clone(&cache), is_cached: true, reads: Counter::noop() };
            Versions { stamp: 0, items: [version].into() }
        };
        let types = [DataType::Int64, DataType::Int64];
        let join = Join {
            kind: if is_left { JoinKind::Left } else { JoinKind::Inner },
            types: [types.to_vec(), vec![DataType::Int64]],
            condition: has_condition.then(|| Arc::new(Below) as _),
        };
        let start = |epoch: usize| -> Box<dyn Operator> {
            let side_inputs = &[Reader::new(&versions(epoch), 0, &Waker::default()).unwrap()];
            let environment = &crate::state::Environment { resumed_from: Epoch(epoch as u64), ..environment.clone() };
            Box::new(LookupJoin::new(&Setup { side_inputs, space: space(environment) }, join.clone(), updates).unwrap())
        };
        let (mut operators, mut live, mut result) = ([start(0)], Vec::<(Row, Vec<Row>)>::new(), BTreeMap::new());
        for (epoch, (side, added, retracted)) in epochs.iter().enumerate() {
            let (mut changes, mut kinds) = (added.clone(), vec![ChangeKind::Insert; added.len()]);
            for left in added {
                let meets = |right: &&Row| left[0].is_some() && left[0] == right[0]
                    && (!has_condition || left[1].zip(right[1]).is_some_and(|(a, b)| a < b));
                let mut results: Vec<Row> = side.iter().filter(meets).map(|right| vec![left[0], left[1], right[1]]).collect();
                results.extend((is_left && results.is_empty()).then(|| vec![left[0], left[1], None]));
                live.push((left.clone(), results));
            }
            for pick in retracted.iter().take(if updates { live.len() } else { 0 }) {
                let row = pick.get(&live).0.clone();
                live.remove(live.iter().position(|(left, _)| *left == row).unwrap());
                changes.push(row);
                kinds.push(ChangeKind::Delete);
            }
            let input = chunk(&changes, &types);
            let key = |width| Arc::new(RowCodec::for_keys(&types[..width]).unwrap().encode(&input.columns()[..width], input.len()).unwrap()) as ArrayRef;
            let mut columns = Vec::from_iter(updates.then(|| key(2)));
            columns.extend([key(1), Arc::new(arrow::compute::is_not_null(&input.columns()[0]).unwrap())]);
            columns.extend_from_slice(input.columns());
            let mut checkpoint = Checkpoint::new(0);
            let input = Message::Chunk(input.with_columns(columns).unwrap().with_kinds(kinds));
            for output in drive(&mut operators, input, &mut checkpoint).iter().filter(|output| !output.is_empty()) {
                prop_assert!(output.len() <= 2 * batch_rows && output.origin().is_some());
                for (index, row) in rows(output, 3).into_iter().enumerate() {
                    *result.entry(row).or_insert(0) += output.kind(index).sign();
                }
            }
            let barrier = Barrier { epoch: Epoch(1), flush: false, versions: versions(epoch + 1) };
            drive(&mut operators, Message::Barrier(barrier), &mut checkpoint);
            environment.store.commit([&checkpoint].into_iter()).unwrap();
            if epoch % 2 == 1 {
                operators = [start(epoch + 1)];
            }
            let mut expected = BTreeMap::new();
            live.iter().flat_map(|(_, results)| results).for_each(|row| *expected.entry(row.clone()).or_insert(0) += 1);
            result.retain(|_, count| *count != 0);
            prop_assert_eq!(&result, &expected);
        }
    }
}
