//! The wall clock, as an engine's operators see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use crate::message::EventTime;

const DAY_MS: i64 = 86_400_000;

/// The system's clock, which a test can put forward.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    ahead_ms: Arc<AtomicI64>,
    is_stopped: bool,
}

impl Clock {
    /// One that only [`Self::advance`] moves. It starts at the last midnight in UTC, so that its windows always begin alike.
    pub fn stopped() -> Self {
        let EventTime(now) = Self::default().now();
        Self { ahead_ms: Arc::new(AtomicI64::new(now - now % DAY_MS)), is_stopped: true }
    }

    /// The time now. It may step back, as the system's does.
    pub fn now(&self) -> EventTime {
        let system = if self.is_stopped { SystemTime::UNIX_EPOCH } else { SystemTime::now() };
        let since_1970 = system.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        EventTime(since_1970.as_millis() as i64 + self.ahead_ms.load(SeqCst))
    }

    /// Puts it forward, by at most a thousand years at a time.
    pub fn advance(&self, by: Duration) {
        self.ahead_ms.fetch_add(by.as_millis().min(1000 * 365 * DAY_MS as u128) as i64, SeqCst);
    }
}
