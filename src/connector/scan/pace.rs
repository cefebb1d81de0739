//! Keeps the scans of one flow level in event time, so that a backfill's state stays small, and lets an idle one follow the others.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::message::EventTime;
use tidegate_actors::waker::Waker;

/// Where a scan is whose watermark an operator uses.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    pub(super) watermark: EventTime,
    pub(super) has_data: bool,
    pub(super) is_idle: bool,
    /// Whether a partition of its input holds that watermark back.
    pub(super) holds: bool,
}

/// What one partition of a flow tells the others of such a scan. They store it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stand {
    watermark: EventTime,
    is_idle: bool,
    holds: bool,
}

/// As far as is known of one that has told nothing.
const UNHEARD: Stand = Stand { watermark: EventTime::START, is_idle: false, holds: true };

struct Member {
    standing: Option<Standing>,
    /// Its last watermark before the end of its input.
    reached: EventTime,
    /// How far a scan with no watermark has read its bounded input, while more is left. An endless one
    /// holds no other back, since it might do so for good.
    level: Option<EventTime>,
    readers: Vec<Waker>,
}

impl Member {
    fn stand(&self) -> Option<Stand> {
        self.standing.map(|Standing { watermark, is_idle, holds, .. }| Stand { watermark, is_idle, holds })
    }
}

/// The scans of one run of a flow.
#[derive(Default)]
pub(crate) struct Pace {
    members: Mutex<Vec<Member>>,
    /// In a cluster, what each other partition of the flow has told of its scans.
    peers: Mutex<Vec<Vec<Option<Stand>>>>,
}

impl Pace {
    /// Adds a scan, and returns its number.
    pub(super) fn join(&self, has_time: bool) -> usize {
        let mut members = self.members.lock();
        let standing = has_time.then_some(Standing {
            watermark: EventTime::START,
            has_data: true,
            is_idle: false,
            holds: true,
        });
        members.push(Member { standing, reached: EventTime::START, level: None, readers: Vec::new() });
        members.len() - 1
    }

    pub(super) fn add_reader(&self, scan: usize, waker: &Waker) {
        self.members.lock()[scan].readers.push(waker.clone());
    }

    /// Notes where a scan is, and wakes all who may have waited for it.
    pub(super) fn report(&self, scan: usize, standing: Option<Standing>, level: Option<EventTime>) {
        let mut members = self.members.lock();
        let own = &mut members[scan];
        let moved = (own.standing, own.level) != (standing, level);
        (own.standing, own.level) = (standing, level);
        own.reached = standing
            .map(|standing| standing.watermark)
            .filter(|&time| time != EventTime::END)
            .unwrap_or(own.reached);
        let concerned = members.iter().enumerate().filter(|&(other, _)| moved || other == scan);
        concerned.flat_map(|(_, member)| &member.readers).for_each(Waker::wake);
    }

    /// Whether another scan has data and is further behind.
    pub(super) fn is_ahead(&self, scan: usize) -> bool {
        let members = self.members.lock();
        let is_ahead = |position: fn(&Member) -> Option<EventTime>| {
            position(&members[scan])
                .is_some_and(|own| members.iter().filter_map(position).any(|other| other < own))
        };
        is_ahead(|member| {
            member.standing.filter(|standing| standing.has_data).map(|standing| standing.watermark)
        }) || is_ahead(|member| member.level)
    }

    /// For each scan that has a watermark, what to tell the other partitions.
    pub(crate) fn stands(&self) -> Vec<Option<Stand>> {
        self.members.lock().iter().map(Member::stand).collect()
    }

    /// Takes what each of those has told so far.
    pub(crate) fn hear(&self, peers: Vec<Vec<Option<Stand>>>) {
        *self.peers.lock() = peers;
        self.members.lock().iter().flat_map(|member| &member.readers).for_each(Waker::wake);
    }

    fn peers_at(&self, scan: usize) -> Vec<Stand> {
        self.peers
            .lock()
            .iter()
            .filter_map(|stands| stands.get(scan).copied().unwrap_or(Some(UNHEARD)))
            .collect()
    }

    /// The watermark of a scan that nothing holds back in this partition, as if one scan read the input of all.
    /// It takes that for its own, so no row that it passes on later is behind a watermark that the others have sent.
    pub(super) fn of_peers(&self, scan: usize) -> Option<EventTime> {
        let peers = self.peers_at(scan);
        let holding = peers.iter().filter(|peer| peer.holds).map(|peer| peer.watermark).min();
        holding
            .or(peers.iter().map(|peer| peer.watermark).max())
            .filter(|_| self.members.lock()[scan].standing.is_some())
    }

    /// The watermark of an idle scan: the least of those that go on or, with none, the greatest that any reached.
    pub(super) fn for_idle(&self) -> EventTime {
        let (own, reached) = (self.stands(), self.members.lock().iter().map(|member| member.reached).max());
        let timed = (0..own.len()).filter(|&scan| own[scan].is_some());
        let peers = Vec::from_iter(timed.flat_map(|scan| self.peers_at(scan)));
        let going = own
            .iter()
            .flatten()
            .chain(&peers)
            .filter(|stand| !stand.is_idle && stand.watermark != EventTime::END);
        let greatest = || reached.max(peers.iter().map(|peer| peer.watermark).max());
        going.map(|stand| stand.watermark).min().or_else(greatest).unwrap_or(EventTime::START)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_with_no_watermark_waits_only_for_a_lower_level() {
        let pace = Pace::default();
        let scans = [false, false, true].map(|has_time| pace.join(has_time));
        for (levels, ahead) in [([Some(5), Some(7)], [false, true, false]), ([None, Some(7)], [false; 3])] {
            (0..2).for_each(|scan| pace.report(scan, None, levels[scan].map(EventTime)));
            assert_eq!(scans.map(|scan| pace.is_ahead(scan)), ahead);
        }
    }
}
