//! The time to live of state that no watermark bounds.
//!
//! Each key, or each part of one, has a deadline on the wall clock. It moves only when a change finds it
//! nearer than the time to live, and then an eighth further than that, so a busy key costs few writes.

use metrics::Counter;

use super::{
    Checkpoint, Item, KeyedRows, StateSpace, TimeQueue, VirtualNode, number_bytes, put_piece, take_number,
    take_piece,
};
use crate::Result;
use crate::clock::Clock;
use crate::message::EventTime;
use crate::metrics::STATE_EXPIRATIONS;

/// The operator's last two tables.
const DEADLINES: u8 = 6;
const QUEUE: u8 = 7;
/// How many more keys may expire at one barrier than were added since the last.
const EXTRA_PER_EPOCH: usize = 50_000;

struct Deadlines {
    ttl_ms: i64,
    clock: Clock,
    by_key: KeyedRows,
    queue: TimeQueue,
    added: usize,
    expirations: Counter,
}

/// It does nothing in a flow with no time to live.
pub(crate) struct Expiry(Option<Box<Deadlines>>);

impl Expiry {
    pub(crate) fn open(space: &StateSpace<'_>) -> Result<Self> {
        let Some(ttl_ms) = space.ttl_ms else { return Ok(Self(None)) };
        Ok(Self(Some(Box::new(Deadlines {
            ttl_ms,
            clock: space.environment.clock.clone(),
            by_key: KeyedRows::open(space, DEADLINES)?,
            queue: TimeQueue::open_uncleaned(space, QUEUE)?,
            added: 0,
            expirations: space.environment.metrics.counter(STATE_EXPIRATIONS),
        }))))
    }

    /// Notes a change to a `part` of a key's state.
    #[inline]
    pub(crate) fn touch(&mut self, key: &[u8], part: &[&[u8]]) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |deadlines| deadlines.touch(key, &part.concat()))
    }

    /// Clears the keys of `rows` whose time is up, and then ends the epoch of both.
    pub(crate) fn commit_with(&mut self, rows: &mut KeyedRows, checkpoint: &mut Checkpoint) -> Result<()> {
        self.commit(checkpoint, |key, _| rows.clear(key))?;
        rows.commit(checkpoint)
    }

    /// Hands each key and part whose time is up to `remove`, and ends the epoch.
    pub(crate) fn commit(
        &mut self,
        checkpoint: &mut Checkpoint,
        mut remove: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(deadlines) = &mut self.0 else { return Ok(()) };
        let now = deadlines.clock.now().0;
        for item in deadlines.queue.pop_many(now, std::mem::take(&mut deadlines.added) + EXTRA_PER_EPOCH)? {
            let mut part = item.name();
            let key = take_piece(&mut part)?;
            match deadlines.of(key, part)? {
                Some(deadline) if deadline >= now => deadlines.enqueue(deadline, key, part),
                _ => {
                    deadlines.by_key.remove(key, part)?;
                    deadlines.expirations.increment(1);
                    remove(key, part)?;
                }
            }
        }
        deadlines.by_key.commit(checkpoint)?;
        deadlines.queue.commit(EventTime::START, checkpoint)
    }
}

impl Deadlines {
    fn of(&mut self, key: &[u8], part: &[u8]) -> Result<Option<i64>> {
        self.by_key.get(key, part)?.map(|entry| take_number(&mut entry.value())).transpose()
    }

    fn enqueue(&mut self, deadline: i64, key: &[u8], part: &[u8]) {
        let mut name = Vec::new();
        put_piece(&mut name, key);
        self.queue.push(Item::new(VirtualNode::of(key), deadline, &[&name, part], &[]));
    }

    fn touch(&mut self, key: &[u8], part: &[u8]) -> Result<()> {
        let (earliest, known) = (self.clock.now().0 + self.ttl_ms, self.of(key, part)?);
        if known.is_some_and(|deadline| deadline >= earliest) {
            return Ok(());
        }
        let deadline = earliest + self.ttl_ms / 8;
        self.by_key.put(key, part, &number_bytes(deadline))?;
        if known.is_none() {
            self.enqueue(deadline, key, part);
            self.added += 1;
            self.queue.account();
        }
        self.by_key.account();
        Ok(())
    }
}
