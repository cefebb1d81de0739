//! The directory of a bucket's file: where its pages are, and which keys they hold.
//!
//! All columns break their pages at the same rows. The directory is little-endian: `TGPAGES1`; the numbers of
//! pages, of leaf columns and of rows in a page, as `u32`; for each page and leaf its offset (`u64`), its size
//! and the low half of its XXH3 (`u32`); and for each page its **fence**, the start of its first key, after a `u16` length.

use std::ops::Range;

use tidegate_actors::state::KeyRange;
use xxhash_rust::xxh3::xxh3_64;

const FORMAT: &[u8] = b"TGPAGES1";
const HEAD_BYTES: usize = FORMAT.len() + 12;
const PLACE_BYTES: usize = 16;
const MAX_FENCE_BYTES: usize = 256;

pub(super) fn fence(key: &[u8]) -> &[u8] {
    &key[..key.len().min(MAX_FENCE_BYTES)]
}

/// Where one column's page is, its header included.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) offset: u64,
    pub(super) bytes: u32,
    pub(super) checksum: u32,
}

pub(super) fn checksum(page: &[u8]) -> u32 {
    xxh3_64(page) as u32
}

pub(super) struct Directory {
    bytes: Vec<u8>,
    leaves: usize,
    pub(super) page_rows: usize,
    /// Where each fence is in `bytes`.
    fences: Vec<Range<u32>>,
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| bytes[at + byte])
}

impl Directory {
    /// `places` are by leaf, and then by page.
    pub(super) fn encode(page_rows: usize, places: &[Vec<Place>], fences: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = FORMAT.to_vec();
        bytes.extend(
            [fences.len(), places.len(), page_rows].map(|count| (count as u32).to_le_bytes()).as_flattened(),
        );
        for place in (0..fences.len()).flat_map(|page| places.iter().map(move |leaf| leaf[page])) {
            bytes.extend(place.offset.to_le_bytes());
            bytes.extend([place.bytes.to_le_bytes(), place.checksum.to_le_bytes()].as_flattened());
        }
        for fence in fences {
            bytes.extend((fence.len() as u16).to_le_bytes());
            bytes.extend_from_slice(fence);
        }
        bytes
    }

    /// `None` unless the bytes are a directory of this format whose XXH3 is `checksum`.
    pub(super) fn decode(bytes: Vec<u8>, checksum: u64) -> Option<Self> {
        if xxh3_64(&bytes) != checksum || bytes.len() < HEAD_BYTES || !bytes.starts_with(FORMAT) {
            return None;
        }
        let [pages, leaves, page_rows] =
            [0, 4, 8].map(|at| u32::from_le_bytes(array(&bytes, FORMAT.len() + at)) as usize);
        let mut end = HEAD_BYTES + pages * leaves * PLACE_BYTES;
        let next_fence = |_| {
            let start = end + 2;
            end = start + usize::from(u16::from_le_bytes(*bytes.get(end..)?.first_chunk()?));
            Some(start as u32..end as u32)
        };
        let fences = (0..pages).map(next_fence).collect::<Option<_>>()?;
        (end == bytes.len()).then_some(Self { bytes, leaves, page_rows, fences })
    }

    pub(super) fn pages(&self) -> usize {
        self.fences.len()
    }

    pub(super) fn place(&self, page: usize, leaf: usize) -> Place {
        let at = HEAD_BYTES + (page * self.leaves + leaf) * PLACE_BYTES;
        Place {
            offset: u64::from_le_bytes(array(&self.bytes, at)),
            bytes: u32::from_le_bytes(array(&self.bytes, at + 8)),
            checksum: u32::from_le_bytes(array(&self.bytes, at + 12)),
        }
    }

    /// The pages that may hold `keys`.
    pub(super) fn find(&self, keys: &KeyRange) -> Range<usize> {
        let below = |fences: &[Range<u32>], key: &[u8]| {
            fences.partition_point(|at| &self.bytes[at.start as usize..at.end as usize] < key)
        };
        let start = below(&self.fences, fence(&keys.start));
        // Most ranges end in the page that they start in.
        let rest = &self.fences[start..];
        let more = if below(&rest[..rest.len().min(1)], &keys.end) == 0 { 0 } else { below(rest, &keys.end) };
        start.saturating_sub(1)..start + more
    }
}
