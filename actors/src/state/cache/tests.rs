use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::message::EventTime;
use crate::state::{VirtualNode, encode_time};
use crate::test_support::seeded;

fn key(time: i64) -> CachedKey {
    CachedKey::new(VirtualNode(0), &encode_time(EventTime(time)))
}

fn times(cache: &StateTableWatermarkCache) -> Vec<i64> {
    cache.keys().map(|key| key.time().unwrap().0).collect()
}

#[test]
fn it_holds_the_lowest_keys_until_deletes_empty_it() {
    let mut cache = StateTableWatermarkCache::new_with_row_count(3, 0);
    for (time, expected) in
        [(50, &[50][..]), (40, &[40, 50]), (90, &[40, 50, 90]), (95, &[40, 50, 90]), (30, &[30, 40, 50])]
    {
        cache.insert(key(time), ());
        assert_eq!(times(&cache), expected);
    }
    assert_eq!((cache.table_row_count(), cache.len(), cache.capacity()), (Some(5), 3, 3));

    cache.delete(&key(40));
    assert_eq!(times(&cache), [30, 50]);
    cache.insert(key(51), ());
    assert_eq!(times(&cache), [30, 50]);
    cache.insert(key(35), ());
    assert_eq!(times(&cache), [30, 35, 50]);
    assert_eq!(cache.lowest_key(), Some(Some(&key(30))));
    assert_eq!(cache.first_key_value(), Some((&key(30), &())));

    let copy = cache.clone();
    cache.apply_batch([30, 35, 50].map(|time| (key(time), None)));
    assert!(cache.is_empty() && !cache.is_synced());
    cache.insert(key(1), ());
    assert!(cache.is_empty() && !cache.is_synced());
    assert_eq!((cache.lowest_key(), cache.table_row_count(), cache.heap_size()), (None, None, 0));
    assert_eq!(copy.values().count(), 3);
    assert!(copy.heap_size() > 3 * 9);
}

#[test]
fn a_null_time_is_neither_cached_nor_counted() {
    let null = CachedKey::new(VirtualNode(0), &[0, 1]);
    let mut cache = StateTableWatermarkCache::new_with_row_count(3, 0);
    cache.insert(null.clone(), ());
    assert_eq!((cache.lowest_key(), cache.table_row_count()), (Some(None), Some(0)));
    cache.insert(key(1), ());
    cache.delete(&null);
    assert_eq!(cache.table_row_count(), Some(1));
}

#[test]
fn a_table_with_rows_or_a_refill_that_is_dropped_leaves_it_unsynced() {
    assert!(!StateTableWatermarkCache::new_with_row_count(3, 2).is_synced());
    let mut cache = StateTableWatermarkCache::new_with_row_count(3, 0);
    assert!(cache.begin_syncing().offer(key(1), ()));
    assert!(cache.is_empty() && !cache.is_synced());
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_synced_cache_is_a_prefix_of_the_table(capacity in 1..5usize, steps in prop::collection::vec(prop::option::weighted(0.9, 0..12i32), 0..80)) {
        let mut cache = TopNStateCache::new(capacity);
        let mut table = BTreeSet::new();
        for step in steps {
            match step {
                Some(key) if table.insert(key) => cache.insert(key, -key),
                Some(key) => {
                    table.remove(&key);
                    cache.delete(&key);
                }
                None => {
                    let mut filler = cache.begin_syncing();
                    table.iter().all(|&key| filler.offer(key, -key));
                    filler.finish();
                    prop_assert_eq!(cache.len(), capacity.min(table.len()));
                }
            }
            if cache.is_synced() {
                prop_assert!(cache.values().copied().eq(table.iter().take(cache.len()).map(|key| -key)));
                prop_assert_eq!(cache.is_empty(), table.is_empty());
                prop_assert!(cache.table_row_count().is_none_or(|count| count == table.len()));
            }
            prop_assert!(cache.len() <= capacity);
        }
    }
}
