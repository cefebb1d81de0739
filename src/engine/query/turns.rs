//! Lets queries compute on only so many threads at once, in the order of their asking, so that flows keep their cores.
//!
//! A turn is short: one piece of a scan, or one poll of a query. One that runs long no longer counts, so that it freezes no other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LONG: Duration = Duration::from_millis(100);
/// How many long turns may be under way beside the others.
const MAX_LONG: usize = 3;

#[derive(Default)]
struct Queue {
    /// The oldest first.
    holders: Vec<(ThreadId, Instant)>,
    waiting: VecDeque<Thread>,
}

pub(crate) struct Turns {
    threads: usize,
    queue: Mutex<Queue>,
}

/// Ends when it is dropped.
pub(crate) struct Turn<'a>(&'a Turns, ThreadId);

impl Turns {
    pub(crate) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { threads, queue: Mutex::default() })
    }

    /// Blocks until it is this thread's turn.
    pub(crate) fn take(&self) -> Turn<'_> {
        let own = thread::current();
        self.queue.lock().waiting.push_back(own.clone());
        loop {
            let mut queue = self.queue.lock();
            let is_next = queue.waiting[0].id() == own.id();
            let short = queue.holders.iter().filter(|(_, since)| since.elapsed() < LONG).count();
            if is_next && short < self.threads && queue.holders.len() < self.threads + MAX_LONG {
                queue.waiting.pop_front();
                queue.holders.push((own.id(), Instant::now()));
                queue.waiting.front().into_iter().for_each(Thread::unpark);
                return Turn(self, own.id());
            }
            drop(queue);
            if is_next { thread::park_timeout(LONG / 4) } else { thread::park() }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.holders.retain(|(holder, _)| *holder != self.1);
        queue.waiting.front().into_iter().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_waits_for_a_short_one_and_not_for_a_long_one() {
        let (turns, start) = (Turns::new(1), Instant::now());
        let _held = turns.take();
        thread::scope(|scope| {
            (0..20).for_each(|_| {
                drop(scope.spawn(|| {
                    let _turn = turns.take();
                    assert!(start.elapsed() >= LONG && turns.queue.lock().holders.len() <= 1 + MAX_LONG);
                }))
            })
        });
    }
}
