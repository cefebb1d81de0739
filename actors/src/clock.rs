//! The wall clock, as an engine's operators see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use crate::message::EventTime;

/// The system's clock, which a test can put forward.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    ahead_ms: Arc<AtomicI64>,
}

impl Clock {
    /// The time now. It may step back, as the system's does.
    pub fn now(&self) -> EventTime {
        let since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        EventTime(since_1970.as_millis() as i64 + self.ahead_ms.load(SeqCst))
    }

    /// Puts it forward, by at most a thousand years at a time.
    pub fn advance(&self, by: Duration) {
        self.ahead_ms.fetch_add(by.as_millis().min(1000 * 365 * 86_400_000) as i64, SeqCst);
    }
}
