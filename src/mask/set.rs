//! A set of row ids, by fragment.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::{BitAnd, BitOr, Bound, RangeBounds, Sub};

use roaring::RoaringBitmap;

/// What a fragment, and each 65,536 offsets of a bitmap, cost in memory beyond their values.
const FRAGMENT_OVERHEAD_BYTES: usize = 48;
const CONTAINER_OVERHEAD_BYTES: usize = 40;

/// Some offsets of a fragment, never none; or `None` for all of them.
type Offsets = Option<RoaringBitmap>;

/// A set of row ids: for each fragment, all of it or a Roaring bitmap.
///
/// `|`, `&` and `-` are union, intersection and difference.
#[derive(Debug, Clone, Default)]
pub struct RowIdTreeMap(BTreeMap<u32, Offsets>);

fn split(row_id: u64) -> (u32, u32) {
    ((row_id >> 32) as u32, row_id as u32)
}

/// The one way in which `bitmap` is kept, unless it is empty.
fn settled(bitmap: RoaringBitmap) -> Option<Offsets> {
    (!bitmap.is_empty()).then(|| (!bitmap.is_full()).then_some(bitmap))
}

impl RowIdTreeMap {
    /// The empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether it has no row.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many rows it has. A whole fragment counts as 2³².
    pub fn len(&self) -> u64 {
        self.0
            .values()
            .map(|offsets| offsets.as_ref().map_or(1 << 32, RoaringBitmap::len))
            .fold(0, u64::saturating_add)
    }

    /// Whether it has a row.
    pub fn contains(&self, row_id: u64) -> bool {
        let (fragment, offset) = split(row_id);
        self.0.get(&fragment).is_some_and(|offsets| offsets.as_ref().is_none_or(|some| some.contains(offset)))
    }

    /// The fragments of which it has any row, ascending.
    pub fn fragments(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    /// Adds a row, and tells whether it is new.
    pub fn insert(&mut self, row_id: u64) -> bool {
        let (fragment, offset) = split(row_id);
        let offsets = self.0.entry(fragment).or_insert_with(|| Some(RoaringBitmap::new()));
        let is_new = offsets.as_mut().is_some_and(|some| some.insert(offset));
        offsets.take_if(|some| is_new && some.is_full());
        is_new
    }

    /// Removes a row, and tells whether it was there.
    pub fn remove(&mut self, row_id: u64) -> bool {
        let (fragment, offset) = split(row_id);
        let Entry::Occupied(mut entry) = self.0.entry(fragment) else { return false };
        // A full bitmap is kept as runs, in a few MiB.
        let bitmap = entry.get_mut().get_or_insert_with(RoaringBitmap::full);
        let was_there = bitmap.remove(offset);
        if bitmap.is_empty() {
            entry.remove();
        }
        was_there
    }

    /// Adds a range of rows. It takes time and memory for each fragment that the range touches.
    pub fn insert_range(&mut self, row_ids: impl RangeBounds<u64>) {
        let first = match row_ids.start_bound() {
            Bound::Included(&id) => Some(id),
            Bound::Excluded(id) => id.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let last = match row_ids.end_bound() {
            Bound::Included(&id) => Some(id),
            Bound::Excluded(id) => id.checked_sub(1),
            Bound::Unbounded => Some(u64::MAX),
        };
        let Some((first, last)) = first.zip(last).filter(|(first, last)| first <= last) else { return };
        for fragment in split(first).0..=split(last).0 {
            let start = u64::from(fragment) << 32;
            let range = split(first.max(start)).1..=split(last.min(start | u64::from(u32::MAX))).1;
            if range == (0..=u32::MAX) {
                self.insert_fragment(fragment);
                continue;
            }
            let offsets = self.0.entry(fragment).or_insert_with(|| Some(RoaringBitmap::new()));
            offsets.take_if(|some| some.insert_range(range) > 0 && some.is_full());
        }
    }

    /// Adds every row of a fragment.
    pub fn insert_fragment(&mut self, fragment: u32) {
        self.0.insert(fragment, None);
    }

    /// Removes every row of a fragment.
    pub fn remove_fragment(&mut self, fragment: u32) {
        self.0.remove(&fragment);
    }

    pub(super) fn heap_size(&self) -> usize {
        let of_bitmap = |some: &RoaringBitmap| {
            some.serialized_size() + some.statistics().n_containers as usize * CONTAINER_OVERHEAD_BYTES
        };
        self.0.values().map(|offsets| FRAGMENT_OVERHEAD_BYTES + offsets.as_ref().map_or(0, of_bitmap)).sum()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = (self.0.len() as u32).to_le_bytes().to_vec();
        for (fragment, offsets) in &self.0 {
            let length = offsets.as_ref().map_or(0, RoaringBitmap::serialized_size) as u32;
            bytes.extend([fragment.to_le_bytes(), length.to_le_bytes()].as_flattened());
            // A vector takes all that is written to it.
            offsets.iter().for_each(|some| drop(some.serialize_into(&mut bytes)));
        }
        bytes
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self, String> {
        fn number(bytes: &mut &[u8]) -> Result<u32, &'static str> {
            let (number, rest) = bytes.split_first_chunk().ok_or("a list is cut short")?;
            *bytes = rest;
            Ok(u32::from_le_bytes(*number))
        }
        let (mut set, mut last) = (Self::new(), None);
        for _ in 0..number(&mut bytes)? {
            let (fragment, length) = (number(&mut bytes)?, number(&mut bytes)? as usize);
            if last.replace(fragment) >= Some(fragment) {
                return Err(format!("fragment {fragment} is out of order"));
            } else if length == 0 {
                set.insert_fragment(fragment);
                continue;
            }
            let mut own = bytes.split_off(..length).ok_or(format!("fragment {fragment} is cut short"))?;
            let bitmap = RoaringBitmap::deserialize_from(&mut own)
                .map_err(|cause| format!("the bitmap of fragment {fragment} is not valid ({cause})"))?;
            if !own.is_empty() {
                return Err(format!("fragment {fragment} is longer than its bitmap"));
            }
            set.0.extend(settled(bitmap).map(|offsets| (fragment, offsets)));
        }
        if bytes.is_empty() { Ok(set) } else { Err("bytes follow the last fragment".to_owned()) }
    }
}

impl PartialEq for RowIdTreeMap {
    fn eq(&self, other: &Self) -> bool {
        // One set of offsets may be kept as runs, as an array or as bits.
        let is_same = |a: &Offsets, b: &Offsets| match (a, b) {
            (Some(a), Some(b)) => a.len() == b.len() && a.is_subset(b),
            _ => a.is_none() && b.is_none(),
        };
        self.fragments().eq(other.fragments())
            && self.0.values().zip(other.0.values()).all(|(a, b)| is_same(a, b))
    }
}

impl Eq for RowIdTreeMap {}

impl Extend<u64> for RowIdTreeMap {
    fn extend<I: IntoIterator<Item = u64>>(&mut self, row_ids: I) {
        row_ids.into_iter().for_each(|row_id| _ = self.insert(row_id));
    }
}

impl FromIterator<u64> for RowIdTreeMap {
    fn from_iter<I: IntoIterator<Item = u64>>(row_ids: I) -> Self {
        let mut set = Self::new();
        set.extend(row_ids);
        set
    }
}

impl BitOr<&Self> for RowIdTreeMap {
    type Output = Self;

    fn bitor(mut self, other: &Self) -> Self {
        for (&fragment, theirs) in &other.0 {
            let both = match (self.0.remove(&fragment), theirs) {
                (None, theirs) => theirs.clone(),
                (Some(Some(own)), Some(theirs)) => settled(own | theirs).flatten(),
                _ => None,
            };
            self.0.insert(fragment, both);
        }
        self
    }
}

impl BitAnd<&Self> for RowIdTreeMap {
    type Output = Self;

    fn bitand(self, other: &Self) -> Self {
        let common = |(fragment, own): (u32, Offsets)| {
            let offsets = match (own, other.0.get(&fragment)?) {
                (Some(own), Some(theirs)) => settled(own & theirs)?,
                (own, theirs) => own.or_else(|| theirs.clone()),
            };
            Some((fragment, offsets))
        };
        Self(self.0.into_iter().filter_map(common).collect())
    }
}

impl Sub<&Self> for RowIdTreeMap {
    type Output = Self;

    fn sub(self, other: &Self) -> Self {
        let rest = |(fragment, own): (u32, Offsets)| match other.0.get(&fragment) {
            None => Some((fragment, own)),
            Some(theirs) => {
                let theirs = theirs.as_ref()?;
                Some((fragment, settled(own.unwrap_or_else(RoaringBitmap::full) - theirs)?))
            }
        };
        Self(self.0.into_iter().filter_map(rest).collect())
    }
}
