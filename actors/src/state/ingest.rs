//! Writes a large epoch as one table file, which RocksDB takes in atomically.
//!
//! Its rows are sorted already, so this spares them the write-ahead log, the memtable and the flush.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use rocksdb::{DB, IngestExternalFileOptions, Options, SstFileWriter};

use super::run::{Change, Run};
use super::{Checkpoint, KeyRange, Write};
use crate::{IoContext, Result};

/// Below this, an ingestion's several syncs cost more than they save.
const MIN_BYTES: usize = 1 << 20;

/// The changes of one epoch, in key order.
pub(super) struct SortedEpoch<'a> {
    /// Apart, and in order.
    runs: Vec<&'a Run>,
    /// The other writes, which come after the runs, less those that a later range deletes.
    writes: BTreeMap<&'a [u8], Option<&'a [u8]>>,
    /// By their starts.
    ranges: Vec<&'a KeyRange>,
}

impl<'a> SortedEpoch<'a> {
    /// `None` if the epoch is better written as a batch.
    pub(super) fn of(checkpoint: &'a Checkpoint) -> Option<Self> {
        let mut runs = Vec::from_iter(checkpoint.sealed.iter().map(|sealed| &sealed.rows));
        runs.sort_by_key(|run| run.at(0).0);
        let are_apart = runs.windows(2).all(|pair| pair[0].at(pair[0].len() - 1).0 < pair[1].at(0).0);
        if !are_apart || runs.iter().map(|run| run.size_bytes()).sum::<usize>() < MIN_BYTES {
            return None;
        }
        let (mut writes, mut ranges) = (BTreeMap::new(), Vec::new());
        for write in &checkpoint.writes {
            match write {
                Write::Put(key, value) => drop(writes.insert(&key[..], Some(&value[..]))),
                Write::Delete(key) => drop(writes.insert(&key[..], None)),
                Write::DeleteRange(range) if range.is_empty() => {}
                Write::DeleteRange(range) => {
                    writes.extract_if(&range.start[..]..&range.end[..], |_, _| true).for_each(drop);
                    ranges.push(range);
                }
            }
        }
        ranges.sort_by_key(|range| &range.start);
        Some(Self { runs, writes, ranges })
    }

    /// A file's ranges do not delete its own keys, so those are left out.
    fn for_each(&self, mut visit: impl FnMut(Change<'a>) -> Result<()>) -> Result<()> {
        let mut writes = self.writes.iter().map(|(&key, &value)| (key, value)).peekable();
        let mut ranges = self.ranges.iter().peekable();
        for (key, value) in self.runs.iter().flat_map(|run| run.iter_scattered()) {
            let mut is_replaced = false;
            while let Some(write) = writes.next_if(|&(other, _)| other <= key) {
                is_replaced = write.0 == key;
                visit(write)?;
            }
            while ranges.next_if(|range| &range.end[..] <= key).is_some() {}
            if !is_replaced && ranges.peek().is_none_or(|range| key < &range.start[..]) {
                visit((key, value))?;
            }
        }
        writes.try_for_each(visit)
    }

    /// Makes the file at `path`, and moves it into the default family of `db`.
    pub(super) fn ingest(&self, db: &DB, options: &Options, path: &Path) -> Result<()> {
        // After a crash, the name may still be a second link to a live file.
        match std::fs::remove_file(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            removed => removed.during("remove", path)?,
        }
        let mut file = SstFileWriter::create(options);
        file.open(path)?;
        self.for_each(|change| match change {
            (key, Some(value)) => Ok(file.put(key, value)?),
            (key, None) => Ok(file.delete(key)?),
        })?;
        self.ranges.iter().try_for_each(|range| file.delete_range(&range.start, &range.end))?;
        file.finish()?;
        let mut how = IngestExternalFileOptions::default();
        how.set_move_files(true);
        Ok(db.ingest_external_file_opts(&how, vec![path])?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::EventTime;
    use crate::state::{Family, VirtualNode, record};
    use crate::test_support::{TABLE, environment, space};

    #[test]
    fn large_and_small_epochs_apply_as_their_writes_in_order() {
        for seed in 0..4 {
            let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
            let (environment, folder) = environment(1 << 30, 8);
            let (mut table, mut checkpoints) = (space(&environment).table(0).unwrap(), Vec::new());
            let stored = |key: u16| TABLE.key(VirtualNode(0), &key.to_be_bytes());
            for epoch in 0..6 {
                for _ in 0..[4000, 3000, 20][epoch % 3] {
                    let (key, value) = (rng.u16(..9000), vec![rng.u8(..); 700]);
                    if rng.u8(..5) == 0 {
                        table.delete(VirtualNode(0), &key.to_be_bytes()).unwrap();
                        model.remove(&stored(key));
                    } else {
                        table.update(VirtualNode(0), &key.to_be_bytes(), &value).unwrap();
                        model.insert(stored(key), record::wrap(&value));
                    }
                }
                let mut checkpoint = Checkpoint::default();
                table.commit(EventTime::START, &mut checkpoint).unwrap();
                for key in Vec::from_iter((0..200).map(|_| rng.u16(..9500))) {
                    let range = stored(key)..stored(key + rng.u16(..300));
                    checkpoint.writes.push(match rng.u8(..10) {
                        0 => (model.retain(|key, _| !range.contains(key)), Write::DeleteRange(range)).1,
                        1..4 => (model.remove(&stored(key)), Write::Delete(stored(key))).1,
                        _ => (model.insert(stored(key), vec![1]), Write::Put(stored(key), vec![1])).1,
                    });
                }
                assert_eq!(SortedEpoch::of(&checkpoint).is_some(), epoch % 3 < 2);
                checkpoints.push(checkpoint);
            }
            environment.store.commit(&checkpoints[..1]).unwrap();
            // As after a crash between linking the file and removing its first name.
            let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
            let live =
                files.filter(|path| path.extension().is_some_and(|ending| ending == "sst")).max().unwrap();
            std::fs::hard_link(live, folder.path().join("epoch.new")).unwrap();
            environment.store.commit(&checkpoints[1..]).unwrap();
            environment.store.reopen().unwrap();
            let mut found = BTreeMap::new();
            let add = |key: &[u8], value: &[u8]| Ok(found.insert(key.to_vec(), value.to_vec()).is_none());
            environment.store.scan(Family::State, TABLE.all_keys(), add).unwrap();
            assert!(found == model, "{seed}");
        }
    }
}
