//! Keeps the scans of one flow level in event time, so that a backfill's state stays small, and lets an idle one follow the others.

use parking_lot::Mutex;
use tidegate_actors::message::EventTime;
use tidegate_actors::runtime::Waker;

/// Where a scan is whose watermark an operator uses.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    pub(super) watermark: EventTime,
    pub(super) has_data: bool,
    pub(super) is_idle: bool,
}

struct Member {
    standing: Option<Standing>,
    /// Its last watermark before the end of its input.
    reached: EventTime,
    /// How far a scan with no watermark has read its bounded input, while more is left. An endless one
    /// holds no other back, since it might do so for good.
    level: Option<EventTime>,
    readers: Vec<Waker>,
}

/// The scans of one run of a flow.
#[derive(Default)]
pub(crate) struct Pace(Mutex<Vec<Member>>);

impl Pace {
    /// Adds a scan, and returns its number.
    pub(super) fn join(&self, has_time: bool) -> usize {
        let mut members = self.0.lock();
        let standing =
            has_time.then_some(Standing { watermark: EventTime::START, has_data: true, is_idle: false });
        members.push(Member { standing, reached: EventTime::START, level: None, readers: Vec::new() });
        members.len() - 1
    }

    pub(super) fn add_reader(&self, scan: usize, waker: &Waker) {
        self.0.lock()[scan].readers.push(waker.clone());
    }

    /// Notes where a scan is, and wakes all who may have waited for it.
    pub(super) fn report(&self, scan: usize, standing: Option<Standing>, level: Option<EventTime>) {
        let mut members = self.0.lock();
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
        let members = self.0.lock();
        let is_ahead = |position: fn(&Member) -> Option<EventTime>| {
            position(&members[scan])
                .is_some_and(|own| members.iter().filter_map(position).any(|other| other < own))
        };
        is_ahead(|member| {
            member.standing.filter(|standing| standing.has_data).map(|standing| standing.watermark)
        }) || is_ahead(|member| member.level)
    }

    /// The watermark of an idle scan: the least of those that go on or, with none, the greatest that any reached.
    pub(super) fn for_idle(&self) -> EventTime {
        let members = self.0.lock();
        let going = members
            .iter()
            .filter_map(|member| member.standing)
            .filter(|standing| !standing.is_idle && standing.watermark != EventTime::END);
        going
            .map(|standing| standing.watermark)
            .min()
            .or(members.iter().map(|member| member.reached).max())
            .unwrap_or(EventTime::START)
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
