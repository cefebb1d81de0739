//! RocksDB's settings.

use rocksdb::{BlockBasedOptions, Cache, DBCompressionType, LogLevel, Options, WriteBufferManager};

use crate::Result;

/// Overlapping range tombstones slow reads and flushes, so a memtable with this many is flushed.
const MAX_RANGE_TOMBSTONES_PER_MEMTABLE: usize = 2048;
/// Only small epochs pass through one.
const MAX_MEMTABLE_BYTES: usize = 8 << 20;
/// A large epoch waits while this many files have yet to be compacted. RocksDB itself holds back only the small ones.
pub(super) const MAX_FRESH_FILES: u64 = 24;

/// State is written far more often than it is read, so compaction is by tiers, which rewrite a row least.
/// Only the oldest tier, which holds most rows, is compressed. Room is not reserved for logs, which would take 13 MiB at every start.
fn named_options() -> String {
    format!(
        "memtable_max_range_deletions={MAX_RANGE_TOMBSTONES_PER_MEMTABLE};\
         compaction_style=kCompactionStyleUniversal;\
         compaction_options_universal={{min_merge_width=4;size_ratio=20;max_read_amp=20;max_size_amplification_percent=300}};\
         level0_file_num_compaction_trigger=8;level0_slowdown_writes_trigger=40;level0_stop_writes_trigger=60;\
         compression=kNoCompression;bottommost_compression=kLZ4Compression;allow_fallocate=false"
    )
}

/// The options of a store that is only read.
pub(super) fn reader_options() -> Options {
    let mut options = Options::default();
    options.set_max_open_files(512);
    // With that limit, opening reads only a few tables, and would start 16 threads for each family to do it.
    options.set_max_file_opening_threads(1);
    // The witness covers the newest log, and this the older ones.
    options.set_track_and_verify_wals_in_manifest(true);
    options
}

/// The options of a store whose caches and memtables hold `memory_bytes`.
pub(super) fn store_options(memory_bytes: usize) -> Result<Options> {
    // This comes first, because its result drops the handles of caches that were set before.
    let mut options = reader_options().get_options_from_string(named_options())?;
    let cache = Cache::new_lru_cache(memory_bytes);
    let mut tables = BlockBasedOptions::default();
    tables.set_block_cache(&cache);
    tables.set_block_size(8 << 10);
    tables.set_bloom_filter(10.0, false);
    // Partitioned indexes and filters go through the cache, so they stay inside the budget.
    tables.set_cache_index_and_filter_blocks(true);
    tables.set_index_type(rocksdb::BlockBasedIndexType::TwoLevelIndexSearch);
    tables.set_partition_filters(true);
    options.set_block_based_table_factory(&tables);
    let memtable_bytes = (memory_bytes / 4).clamp(1 << 20, MAX_MEMTABLE_BYTES);
    options.set_write_buffer_manager(&WriteBufferManager::new_write_buffer_manager_with_cache(
        2 * memtable_bytes,
        false,
        cache,
    ));
    options.set_write_buffer_size(memtable_bytes);
    // Writers stop once this many are full, and one flush can be slow.
    options.set_max_write_buffer_number(3);
    options.set_max_total_wal_size(2 * memtable_bytes as u64);
    // With one for flushes, two can compact: fresh files are merged, and commits go on, while the oldest tier is rewritten.
    options.set_max_background_jobs(3);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    Ok(options)
}

/// The options of a large epoch's file. A commit waits for it, so compression is left to compaction.
pub(super) fn epoch_options(store: &Options) -> Options {
    let mut options = store.clone();
    options.set_bottommost_compression_type(DBCompressionType::None);
    options
}
