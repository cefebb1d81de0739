//! How long an actor works before it lets the others on its worker run.
//!
//! Every actor gets one slice a round, so fifty queries would leave a stored flow a fiftieth of its worker. The time that
//! queries take is therefore owed to the stored flows, whose next slices are that much longer.

use std::cell::Cell;
use std::time::{Duration, Instant};

const SLICE: Duration = Duration::from_micros(500);
/// No query waits for longer than this while the debt is paid.
const MAX_OWED: Duration = Duration::from_millis(100);

thread_local! {
    static OWED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// One slice.
pub(super) struct Turn {
    pub(super) started: Instant,
    is_query: bool,
}

impl Turn {
    pub(super) fn begin(is_query: bool) -> Self {
        Self { started: Instant::now(), is_query }
    }

    pub(super) fn is_over(&self) -> bool {
        self.started.elapsed() >= if self.is_query { SLICE } else { SLICE.max(OWED.get()) }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (owed, taken) = (OWED.get(), self.started.elapsed());
        OWED.set(if self.is_query { MAX_OWED.min(owed + taken) } else { owed.saturating_sub(taken) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_flow_gets_back_the_time_that_queries_took() {
        let after =
            |millis, is_query| Turn { started: Instant::now() - Duration::from_millis(millis), is_query };
        drop([after(40, true), after(40, true), after(40, true)]);
        assert_eq!(OWED.get(), MAX_OWED);
        drop(after(30, false));
        assert!(OWED.get() <= Duration::from_millis(70));
        assert!(after(70, false).is_over());
        assert_eq!(OWED.get(), Duration::ZERO);
    }
}
