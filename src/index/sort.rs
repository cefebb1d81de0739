//! Sorts any number of rows by bucket, key and lineage, in bounded memory.
//!
//! Sorted runs go to a file with no name, so a crash leaves none behind. A record is the lengths of its
//! sort key and of its row, and then those two. A sort key is the row's key and its lineage.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::ArrayRef;
use tidegate_actors::{IoContext, Result};

use super::layout::Layout;

const HEAD_BYTES: usize = 8;
const LINEAGE_BYTES: usize = 8;
/// Longer runs sort more slowly than they merge.
const MAX_RUN_BYTES: usize = 64 << 20;
const BUFFER_BYTES: Range<usize> = 1 << 10..256 << 10;

fn lengths(record: &[u8]) -> (usize, usize) {
    let at = |start: usize| u32::from_le_bytes(std::array::from_fn(|byte| record[start + byte])) as usize;
    (at(0), at(4))
}

fn sort_key(record: &[u8]) -> &[u8] {
    &record[HEAD_BYTES..][..lengths(record).0]
}

/// The start of a sort key as a number, which decides most comparisons.
fn prefix(sort_key: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    let length = sort_key.len().min(bytes.len());
    bytes[..length].copy_from_slice(&sort_key[..length]);
    u128::from_be_bytes(bytes)
}

/// One bucket's part of a run.
#[derive(Clone)]
pub(super) struct Segment {
    file: Arc<File>,
    bytes: Range<u64>,
    pub(super) bucket: u16,
    pub(super) rows: u64,
}

impl Segment {
    pub(super) fn size_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

impl Read for Segment {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(self.size_bytes() as usize);
        let read = self.file.read_at(&mut buffer[..length], self.bytes.start)?;
        self.bytes.start += read as u64;
        Ok(read)
    }
}

/// One thread's rows.
pub(crate) struct Sorter<'a> {
    layout: &'a Layout,
    folder: &'a Path,
    max_bytes: usize,
    records: Vec<u8>,
    /// For each record, its bucket and the start of its sort key, and where it is.
    order: Vec<([u64; 2], usize)>,
    file: Option<Arc<File>>,
    segments: Vec<Segment>,
}

impl<'a> Sorter<'a> {
    /// It spills to `folder`.
    pub(crate) fn new(layout: &'a Layout, folder: &'a Path, max_bytes: usize) -> Self {
        let max_bytes = max_bytes.min(MAX_RUN_BYTES);
        Self {
            layout,
            folder,
            max_bytes,
            records: Vec::new(),
            order: Vec::new(),
            file: None,
            segments: Vec::new(),
        }
    }

    /// Adds rows, each with its lineage.
    pub(crate) fn add(&mut self, columns: &[ArrayRef], lineage: impl Iterator<Item = u64>) -> Result<()> {
        let leading = self.layout.keys(&columns[..1])?;
        let keys = match self.layout.indexed() {
            1 => leading.clone(),
            width => self.layout.keys(&columns[..width])?,
        };
        let values = self.layout.values.encode(columns, columns[0].len())?;
        for (row, lineage) in (0..columns[0].len()).zip(lineage) {
            let (key, value, start) = (keys.value(row), values.value(row), self.records.len());
            let head = [key.len() + LINEAGE_BYTES, value.len()].map(|length| (length as u32).to_le_bytes());
            for part in [head.as_flattened(), key, &lineage.to_be_bytes(), value] {
                self.records.extend_from_slice(part);
            }
            let bucket = u128::from(self.layout.bucket(leading.value(row)));
            let first = bucket << 112 | prefix(sort_key(&self.records[start..])) >> 16;
            self.order.push(([(first >> 64) as u64, first as u64], start));
            if self.records.len() + size_of_val(&self.order[..]) >= self.max_bytes {
                self.spill().during("write a temporary file in", self.folder)?;
            }
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let records = &self.records;
        self.order.sort_unstable_by(|a, b| {
            a.0.cmp(&b.0).then_with(|| sort_key(&records[a.1..]).cmp(sort_key(&records[b.1..])))
        });
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(tempfile::tempfile_in(self.folder)?)),
        };
        let mut out = BufWriter::with_capacity(BUFFER_BYTES.end, &**file);
        let mut end = self.segments.last().map_or(0, |last| last.bytes.end);
        let bucket_of = |entry: &([u64; 2], usize)| (entry.0[0] >> 48) as u16;
        for entries in self.order.chunk_by(|a, b| bucket_of(a) == bucket_of(b)) {
            let start = end;
            for &(_, at) in entries {
                let (key, row) = lengths(&records[at..]);
                out.write_all(&records[at..][..HEAD_BYTES + key + row])?;
                end += (HEAD_BYTES + key + row) as u64;
            }
            let (bucket, rows) = (bucket_of(&entries[0]), entries.len() as u64);
            self.segments.push(Segment { file: Arc::clone(file), bytes: start..end, bucket, rows });
        }
        self.records.clear();
        self.order.clear();
        out.flush()
    }

    pub(super) fn finish(mut self) -> Result<Vec<Segment>> {
        if !self.order.is_empty() {
            self.spill().during("write a temporary file in", self.folder)?;
        }
        Ok(self.segments)
    }
}

/// A segment's next record. The greatest is the one that comes first.
struct Head {
    prefix: u128,
    record: Vec<u8>,
    left: u64,
    rest: BufReader<Segment>,
}

impl Head {
    fn advance(&mut self) -> io::Result<()> {
        self.record.resize(HEAD_BYTES, 0);
        self.rest.read_exact(&mut self.record)?;
        let (key, row) = lengths(&self.record);
        self.record.resize(HEAD_BYTES + key + row, 0);
        self.rest.read_exact(&mut self.record[HEAD_BYTES..])?;
        (self.prefix, self.left) = (prefix(sort_key(&self.record)), self.left - 1);
        Ok(())
    }
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> Ordering {
        other.prefix.cmp(&self.prefix).then_with(|| sort_key(&other.record).cmp(sort_key(&self.record)))
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Head {}

/// Hands the key, the lineage and the encoded row of each record of one bucket's `segments` to `take`, in order.
pub(super) fn merge(
    segments: &[Segment],
    (folder, max_bytes): (&Path, usize),
    mut take: impl FnMut(&[u8], u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let buffer_bytes = (max_bytes / segments.len().max(1)).clamp(BUFFER_BYTES.start, BUFFER_BYTES.end);
    let mut heads = BinaryHeap::new();
    for segment in segments {
        let rest = BufReader::with_capacity(buffer_bytes.min(segment.size_bytes() as usize), segment.clone());
        let mut head = Box::new(Head { prefix: 0, record: Vec::new(), left: segment.rows, rest });
        head.advance().during("read a temporary file in", folder)?;
        heads.push(head);
    }
    while let Some(mut head) = heads.peek_mut() {
        let (sort_key, row) = head.record[HEAD_BYTES..].split_at(lengths(&head.record).0);
        let (key, lineage) = sort_key.split_at(sort_key.len() - LINEAGE_BYTES);
        take(key, u64::from_be_bytes(std::array::from_fn(|byte| lineage[byte])), row)?;
        if head.left == 0 {
            PeekMut::pop(head);
        } else {
            head.advance().during("read a temporary file in", folder)?;
        }
    }
    Ok(())
}
