//! The stored rows of one side of a regular join.
//!
//! A side that can retract is a bag: an entry's sort key is the row, and its value the number of copies.
//! On another side the sort key is the row's arrival, and the row is in the value. Where the result
//! depends on whether a row has a match, the value also counts its matches. A side that needs none of this,
//! and has no time to live, is [`AppendedRows`].

use crate::Result;
use crate::state::{
    AppendedRows, Checkpoint, Entry, KeyedRows, Resume, StateSpace, number_bytes, successor, take_number,
};

/// A stored row.
pub(super) struct Stored<'a> {
    pub(super) row: &'a [u8],
    pub(super) copies: i64,
    pub(super) matches: i64,
}

/// Rows that can change or go.
pub(super) struct Entries {
    pub(super) rows: KeyedRows,
    pub(super) is_bag: bool,
    pub(super) counts_matches: bool,
}

impl Entries {
    pub(super) fn read<'a>(&self, entry: &'a Entry) -> Result<Stored<'a>> {
        let mut value = entry.value();
        let matches = if self.counts_matches { take_number(&mut value)? } else { 0 };
        Ok(match self.is_bag {
            true => Stored { row: entry.sort(), copies: take_number(&mut value)?, matches },
            false => Stored { row: value, copies: 1, matches },
        })
    }

    pub(super) fn write(
        &mut self,
        key: &[u8],
        sort: &[u8],
        Stored { row, copies, matches }: Stored<'_>,
    ) -> Result<()> {
        let (count, matches) = (number_bytes(copies), number_bytes(matches));
        let rest = if self.is_bag { &count } else { row };
        match (copies, self.counts_matches) {
            (0, _) => self.rows.remove(key, sort),
            (_, true) => self.rows.put_parts(key, &[sort, &matches, rest], sort.len()),
            (_, false) => self.rows.put(key, sort, rest),
        }
    }
}

pub(super) enum Side {
    Entries(Entries),
    Appended(AppendedRows),
}

/// Where the search of a key goes on.
pub(super) enum Cursor {
    Sort(Vec<u8>),
    Appended(Resume),
}

/// The rows that a slice of a probe met: entries, or else the bytes of appended rows.
#[derive(Default)]
pub(super) struct Met {
    pub(super) entries: Vec<Entry>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Met {
    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.ends.len()
    }

    /// They came from `side`.
    pub(super) fn rows(&self, side: &Side) -> Result<Vec<Stored<'_>>> {
        let mut start = 0;
        let appended = |&end| Stored {
            row: &self.bytes[std::mem::replace(&mut start, end)..end],
            copies: 1,
            matches: 0,
        };
        match side {
            Side::Entries(side) => self.entries.iter().map(|entry| side.read(entry)).collect(),
            Side::Appended(_) => Ok(self.ends.iter().map(appended).collect()),
        }
    }
}

impl Side {
    pub(super) fn open(space: &StateSpace<'_>, part: u8, is_bag: bool, counts_matches: bool) -> Result<Self> {
        Ok(match is_bag || counts_matches || space.ttl_ms.is_some() {
            true => Self::Entries(Entries { rows: KeyedRows::open(space, part)?, is_bag, counts_matches }),
            false => Self::Appended(AppendedRows::open(space, part)?),
        })
    }

    /// Its entries, if they count their matches.
    pub(super) fn counting(&mut self) -> Option<&mut Entries> {
        match self {
            Self::Entries(side) if side.counts_matches => Some(side),
            _ => None,
        }
    }

    /// Adds the rows of `key` to `met` until that has `limit`. Then it says where to go on.
    #[inline]
    pub(super) fn search(
        &mut self,
        key: &[u8],
        from: Option<Cursor>,
        met: &mut Met,
        limit: usize,
    ) -> Result<Option<Cursor>> {
        match self {
            Self::Entries(side) => {
                let (from, mut next) =
                    (if let Some(Cursor::Sort(from)) = from { from } else { Vec::new() }, None);
                side.rows.scan(key, &from, |entry| {
                    met.entries.push(entry.clone());
                    next = (met.len() >= limit).then(|| Cursor::Sort(successor(entry.sort())));
                    next.is_none()
                })?;
                Ok(next)
            }
            Self::Appended(rows) => {
                let from = if let Some(Cursor::Appended(from)) = from { Some(from) } else { None };
                let next = rows.scan(key, from, |row| {
                    met.bytes.extend_from_slice(row);
                    met.ends.push(met.bytes.len());
                    met.len() < limit
                });
                Ok(next?.map(Cursor::Appended))
            }
        }
    }

    pub(super) fn account(&mut self) {
        match self {
            Self::Entries(side) => side.rows.account(),
            Self::Appended(rows) => rows.account(),
        }
    }

    pub(super) fn commit(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        match self {
            Self::Entries(side) => side.rows.commit(checkpoint),
            Self::Appended(rows) => rows.commit(checkpoint),
        }
    }
}
