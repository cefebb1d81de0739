//! Keeps the scans of one flow level in event time, so that a backfill's state stays small.

use parking_lot::Mutex;
use tidegate_actors::message::EventTime;
use tidegate_actors::runtime::Waker;

#[derive(Default)]
struct Member {
    /// Its watermark while it has data, if an operator uses that.
    position: Option<EventTime>,
    readers: Vec<Waker>,
}

/// The scans of one run of a flow.
#[derive(Default)]
pub(crate) struct Pace(Mutex<Vec<Member>>);

impl Pace {
    /// Adds a scan, and returns its number.
    pub(super) fn join(&self, has_time: bool) -> usize {
        let mut members = self.0.lock();
        members.push(Member { position: has_time.then_some(EventTime::START), readers: Vec::new() });
        members.len() - 1
    }

    pub(super) fn add_reader(&self, scan: usize, waker: &Waker) {
        self.0.lock()[scan].readers.push(waker.clone());
    }

    /// Notes where a scan is, and wakes all who may have waited for it.
    pub(super) fn report(&self, scan: usize, position: Option<EventTime>) {
        let mut members = self.0.lock();
        let moved = std::mem::replace(&mut members[scan].position, position) != position;
        let concerned = members.iter().enumerate().filter(|&(other, _)| moved || other == scan);
        concerned.flat_map(|(_, member)| &member.readers).for_each(Waker::wake);
    }

    /// Whether another scan has data and is further behind.
    pub(super) fn is_ahead(&self, scan: usize) -> bool {
        let members = self.0.lock();
        members[scan]
            .position
            .is_some_and(|own| members.iter().filter_map(|member| member.position).any(|other| other < own))
    }
}
