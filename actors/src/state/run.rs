//! Changed rows that lie end to end in a few large blocks. They are sorted once, when their epoch ends.

use std::ops::Range;

use super::KeyRange;

const MIN_BLOCK_BYTES: usize = 1 << 10;
const MAX_BLOCK_BYTES: usize = 256 << 10;
/// The length of a deleted row's value.
const DELETED: u32 = u32::MAX;
/// How many bytes of their keys one pass of the sort compares.
const HEAD_BYTES: usize = 15;
const FETCHED_ROWS: usize = 32;

/// A stored key, and its stored value or `None` for a delete.
pub(super) type Change<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Debug, Clone, Copy)]
struct Row {
    /// Some bytes of the key, and then how many, so that the sort reads no block.
    head: u128,
    block: u32,
    start: u32,
    key_bytes: u32,
    value_bytes: u32,
}

/// What a row of a [`Run`] costs beyond its bytes.
pub(super) const ROW_BYTES: usize = size_of::<Row>();

impl Row {
    fn read<'a>(&self, blocks: &'a [Vec<u8>]) -> Change<'a> {
        let (key, rest) =
            blocks[self.block as usize][self.start as usize..].split_at(self.key_bytes as usize);
        (key, (self.value_bytes != DELETED).then(|| &rest[..self.value_bytes as usize]))
    }
}

fn head_of(rest: &[u8]) -> u128 {
    let (length, mut head) = (rest.len().min(HEAD_BYTES), [0; HEAD_BYTES + 1]);
    match rest.first_chunk() {
        Some(whole) => head = *whole,
        None => head[..length].copy_from_slice(&rest[..length]),
    }
    head[HEAD_BYTES] = length as u8;
    u128::from_be_bytes(head)
}

#[derive(Debug, Default)]
pub(super) struct Run {
    blocks: Vec<Vec<u8>>,
    rows: Vec<Row>,
    bytes: usize,
}

impl Run {
    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.bytes + self.rows.len() * ROW_BYTES
    }

    /// Adds the change whose key and value are made of these parts.
    #[inline]
    pub(super) fn push(&mut self, key: &[&[u8]], value: Option<&[&[u8]]>) {
        let length = |parts: &[&[u8]]| parts.iter().map(|part| part.len()).sum::<usize>();
        let (key_bytes, value_bytes) = (length(key), value.map(length));
        let bytes = key_bytes + value_bytes.unwrap_or(0);
        if self.blocks.last().is_none_or(|block| block.capacity() - block.len() < bytes) {
            self.blocks
                .push(Vec::with_capacity(self.bytes.clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES).max(bytes)));
        }
        let last = self.blocks.len() - 1;
        let block = &mut self.blocks[last];
        self.rows.push(Row {
            head: 0,
            block: last as u32,
            start: block.len() as u32,
            key_bytes: key_bytes as u32,
            value_bytes: value_bytes.map_or(DELETED, |bytes| bytes as u32),
        });
        key.iter().for_each(|part| block.extend_from_slice(part));
        value.unwrap_or_default().iter().for_each(|part| block.extend_from_slice(part));
        self.bytes += bytes;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Change<'_>> {
        self.rows.iter().map(|row| row.read(&self.blocks))
    }

    /// As [`Self::iter`], for a sorted run, whose rows are scattered. The processor waits for many at once.
    pub(super) fn iter_scattered(&self) -> impl Iterator<Item = Change<'_>> {
        self.rows.chunks(FETCHED_ROWS).flat_map(|rows| {
            let changes = rows.iter().map(|row| row.read(&self.blocks));
            let ends = |(key, value): Change<'_>| {
                key.first().unwrap_or(&0) ^ value.and_then(<[u8]>::last).unwrap_or(&0)
            };
            std::hint::black_box(changes.clone().fold(0, |all, change| all ^ ends(change)));
            changes
        })
    }

    pub(super) fn retain(&mut self, mut keeps: impl FnMut(Change<'_>) -> bool) {
        self.rows.retain(|row| keeps(row.read(&self.blocks)));
    }

    /// Sorts the rows, whose keys share their first `shared_bytes`, and keeps each key's last change.
    /// The rows from the place `older_from` on count as earlier than the others.
    pub(super) fn sort(&mut self, shared_bytes: usize, older_from: usize) {
        const OUTDATED: u128 = u128::MAX;
        let place = |row: &Row| (row.block, row.start);
        let older = self.rows.get(older_from).map(place);
        let mut ties = vec![(0..self.rows.len(), shared_bytes)];
        while let Some((range, depth)) = ties.pop() {
            let (mut start, rows) = (range.start, &mut self.rows[range]);
            rows.iter_mut().for_each(|row| row.head = head_of(&row.read(&self.blocks).0[depth..]));
            rows.sort_unstable_by_key(|row| row.head);
            for tied in rows.chunk_by_mut(|a, b| a.head == b.head) {
                if tied.len() > 1 && usize::from(tied[0].head as u8) == HEAD_BYTES {
                    ties.push((start..start + tied.len(), depth + HEAD_BYTES));
                } else if tied.len() > 1 {
                    tied.sort_unstable_by_key(|row| {
                        (older.is_none_or(|older| place(row) < older), place(row))
                    });
                    tied.iter_mut().rev().skip(1).for_each(|row| row.head = OUTDATED);
                }
                start += tied.len();
            }
        }
        self.rows.retain(|row| row.head != OUTDATED);
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn at(&self, place: usize) -> Change<'_> {
        self.rows[place].read(&self.blocks)
    }

    /// In a sorted run, the place of the first row that is not below `key`.
    fn seek(&self, key: &[u8]) -> usize {
        self.rows.partition_point(|row| row.read(&self.blocks).0 < key)
    }

    /// In a sorted run, the places of `keys`.
    pub(super) fn places_of(&self, keys: &KeyRange) -> Range<usize> {
        self.seek(&keys.start)..self.seek(&keys.end)
    }

    /// In a sorted run, the change to `key`, if there is one.
    pub(super) fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        let (found, value) = self.rows.get(self.seek(key))?.read(&self.blocks);
        (found == key).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_sorted_run_has_each_keys_last_change_in_order() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Long shared starts, zeros at the end, and keys that start others.
            let stem: Vec<u8> = (0..50).map(|_| rng.u8(0..2) * 0xff).collect();
            let mut changes = |count: usize| {
                Vec::from_iter((0..rng.usize(..count)).map(|_| {
                    let key = [&stem[..rng.usize(1..50)], &[0, 0xff][..rng.usize(..3)]].concat();
                    (key, rng.bool().then(|| vec![rng.u8(..); rng.usize(..40)]))
                }))
            };
            let (newer, older) = (changes(300), BTreeMap::from_iter(changes(30)));
            let mut run = Run::default();
            for (key, value) in newer.iter().cloned().chain(older.clone()) {
                run.push(&[&key], value.as_deref().map(|value| [value]).as_ref().map(|parts| &parts[..]));
            }
            run.sort(1, newer.len());
            let mut model = older;
            model.extend(newer);
            assert!(run.iter().eq(model.iter().map(|(key, value)| (&key[..], value.as_deref()))), "{seed}");
            assert!(model.iter().all(|(key, value)| run.get(key) == Some(value.as_deref())));
        }
    }
}
