//! What RocksDB says of itself.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::store::{Family, Store, owner_range, property};
use crate::Result;

/// The store's condition at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Health {
    /// Its table files and memtables.
    pub size_bytes: u64,
    /// Its block cache, which also accounts for its memtables.
    pub memory_bytes: u64,
    /// How long writes have waited for flushes and compactions.
    pub stalled: Duration,
    /// How much compaction has yet to rewrite.
    pub pending_compaction_bytes: u64,
}

/// The time in the line `Cumulative stall: 00:00:0.000 H:M:S`, which no numeric property gives.
fn stall_in(statistics: &str) -> Option<Duration> {
    let time = statistics.split_once("Cumulative stall: ")?.1.split(' ').next()?;
    let seconds = time.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))?;
    Duration::try_from_secs_f64(seconds).ok()
}

impl Store {
    /// Reads no file.
    pub fn health(&self) -> Result<Health> {
        self.with(Family::State, |db, family| {
            let (read, statistics) =
                (|name| property(db, family, name), db.property_value("rocksdb.dbstats")?);
            Ok(Health {
                size_bytes: read("rocksdb.total-sst-files-size")? + read("rocksdb.cur-size-all-mem-tables")?,
                memory_bytes: read("rocksdb.block-cache-usage")?,
                stalled: statistics.as_deref().and_then(stall_in).unwrap_or_default()
                    + Duration::from_micros(self.waited_us.load(Relaxed)),
                pending_compaction_bytes: read("rocksdb.estimate-pending-compaction-bytes")?,
            })
        })
    }

    /// About how much of the table files is a flow's or a table's.
    pub fn disk_bytes_of(&self, owner: u32) -> Result<u64> {
        let range = owner_range(owner);
        self.with(Family::State, |db, family| {
            Ok(db
                .get_approximate_sizes_cf(family, &[rocksdb::Range::new(&range.start, &range.end)])
                .iter()
                .sum())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stall_time_is_found_in_what_rocksdb_prints() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 1 << 20, false).unwrap();
        let printed =
            store.with(Family::State, |db, _| Ok(db.property_value("rocksdb.dbstats")?)).unwrap().unwrap();
        assert_eq!(stall_in(&printed), Some(Duration::ZERO));
        assert_eq!(
            stall_in("Cumulative stall: 01:02:3.500 H:M:S, 1 percent"),
            Some(Duration::from_millis(3_723_500))
        );
    }
}
