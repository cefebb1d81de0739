//! Changes of state as bytes, for the log and for snapshots.
//!
//! A change is a byte (0 for a put, 1 for a delete, 2 for the delete of a range), the lengths of its two parts as little-endian
//! `u32`s, and those parts: a key and a value, a key and nothing, or a start and an end.

use tidegate_actors::state::{Change, Store};
use tidegate_actors::{Error, Result};

const HEAD_BYTES: usize = 9;

pub(super) fn put(out: &mut Vec<u8>, change: Change<'_>) {
    let (kind, first, second) = match change {
        Change::Put(key, value) => (0, key, value),
        Change::Delete(key) => (1, key, &[][..]),
        Change::DeleteRange(start, end) => (2, start, end),
    };
    out.push(kind);
    out.extend_from_slice([first, second].map(|part| (part.len() as u32).to_le_bytes()).as_flattened());
    out.extend_from_slice(first);
    out.extend_from_slice(second);
}

/// Consumes a change, if `bytes` start with a whole one.
fn take<'a>(bytes: &mut &'a [u8]) -> Result<Option<Change<'a>>> {
    let Some((&[kind, a, b, c, d, e, f, g, h], rest)) = bytes.split_first_chunk::<HEAD_BYTES>() else {
        return Ok(None);
    };
    let [first, second] = [[a, b, c, d], [e, f, g, h]].map(|length| u32::from_le_bytes(length) as usize);
    let Some((parts, rest)) = rest.split_at_checked(first + second) else { return Ok(None) };
    let (first, second) = parts.split_at(first);
    *bytes = rest;
    Ok(Some(match kind {
        0 => Change::Put(first, second),
        1 => Change::Delete(first),
        2 => Change::DeleteRange(first, second),
        _ => return Err(Error::Corrupt(format!("a change of state has the unknown kind {kind}"))),
    }))
}

/// Applies changes that come in stretches of any length. To apply some again, and then all that follow, does no harm.
#[derive(Default)]
pub(super) struct Replay {
    /// The start of a change.
    rest: Vec<u8>,
}

impl Replay {
    pub(super) fn feed(&mut self, store: &Store, stretch: &[u8]) -> Result<()> {
        self.rest.extend_from_slice(stretch);
        let (mut unread, mut whole) = (&self.rest[..], Vec::new());
        while let Some(change) = take(&mut unread)? {
            whole.push(change);
        }
        store.replay(whole)?;
        self.rest.drain(..self.rest.len() - unread.len());
        Ok(())
    }

    /// Fails unless the last stretch ended with a change.
    pub(super) fn check_is_whole(&self) -> Result<()> {
        if self.rest.is_empty() {
            Ok(())
        } else {
            Err(Error::Corrupt("a change of state is cut short".to_owned()))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use tidegate_actors::state::Family;

    use super::*;

    #[test]
    fn changes_that_are_cut_anywhere_and_partly_applied_twice_leave_what_they_would_have() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 8 << 20, false).unwrap();
        for seed in 0..100 {
            let (mut rng, mut bytes, mut model) =
                (fastrand::Rng::with_seed(seed), Vec::new(), BTreeMap::new());
            let key = |number: u8| [seed as u8, number];
            for _ in 0..50 {
                let (own, value) = (key(rng.u8(..20)), vec![rng.u8(..); rng.usize(..40)]);
                let end = key(own[1] + rng.u8(1..5));
                match rng.u8(..6) {
                    0 => (put(&mut bytes, Change::Delete(&own)), model.remove(&own[..])).0,
                    1 => {
                        (
                            put(&mut bytes, Change::DeleteRange(&own, &end)),
                            model.retain(|key: &Vec<u8>, _| !(&own[..]..&end[..]).contains(&&key[..])),
                        )
                            .0
                    }
                    _ => (put(&mut bytes, Change::Put(&own, &value)), model.insert(own.to_vec(), value)).0,
                }
            }
            let (mut cut_off, mut replay) = (Replay::default(), Replay::default());
            cut_off.feed(&store, &bytes[..rng.usize(..bytes.len())]).unwrap();
            let (most, last) = bytes.split_at(bytes.len() - 1);
            most.chunks(rng.usize(1..200)).try_for_each(|stretch| replay.feed(&store, stretch)).unwrap();
            assert!(replay.check_is_whole().is_err());
            replay.feed(&store, last).and_then(|()| replay.check_is_whole()).unwrap();
            let mut found = BTreeMap::new();
            let add = |key: &[u8], value: &[u8]| Ok(found.insert(key.to_vec(), value.to_vec()).is_none());
            store.scan(Family::State, key(0).to_vec()..key(255).to_vec(), add).unwrap();
            assert_eq!(found, model, "{seed}");
        }
    }
}
