//! Fits the binary's allocator to a small memory budget.
//!
//! The allocator keeps what was freed for some seconds, and takes memory in huge pages. That costs about 100 MiB, for which a small
//! budget leaves no room. To give everything back at once halves a scan's speed, so that is done only while the process is past its limit.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::sync::OnceLock;
use std::time::Duration;

use libmimalloc_sys::{
    mi_collect, mi_option_arena_purge_min_size, mi_option_get, mi_option_purge_delay, mi_option_set,
};

use crate::ticker::Ticker;

const LEAST_ROOMY_BYTES: usize = 512 << 20;
/// About how fast a process can fill new pages.
const GROWTH_BYTES_PER_MS: usize = 2 << 20;
const LEAST_WAIT: Duration = Duration::from_millis(10);
const LEAST_RETURNED_KIB: c_long = 64;

pub(super) fn fit_to(budget_bytes: usize) {
    static WATCH: OnceLock<Ticker> = OnceLock::new();
    if budget_bytes >= LEAST_ROOMY_BYTES {
        return;
    }
    // SAFETY: it takes only numbers.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    // The rest of what users are told to allow is for the bursts between two looks.
    let (allocator, limit_bytes) = (Allocator::new(), budget_bytes + budget_bytes / 4);
    match Ticker::start("tidegate-memory", move || Ok(allocator.keep_below(limit_bytes))) {
        Ok(watch) => _ = WATCH.set(watch),
        Err(_) => _ = allocator.keep_below(0),
    }
}

#[derive(Clone, Copy)]
struct Allocator {
    usual_delay: c_long,
}

impl Allocator {
    fn new() -> Self {
        // SAFETY: both take only numbers, and options are atomic.
        unsafe {
            mi_option_set(mi_option_arena_purge_min_size, LEAST_RETURNED_KIB);
            Self { usual_delay: mi_option_get(mi_option_purge_delay) }
        }
    }

    /// Returns how soon the process could reach the limit. One whose size is not known counts as past it.
    fn keep_below(self, limit_bytes: usize) -> Duration {
        let Some(resident) = resident_bytes() else {
            self.return_at_once(true);
            return Duration::MAX;
        };
        let room = limit_bytes.saturating_sub(resident);
        self.return_at_once(room == 0);
        LEAST_WAIT.max(Duration::from_millis((room / GROWTH_BYTES_PER_MS) as u64))
    }

    fn return_at_once(self, is_on: bool) {
        // SAFETY: both take only numbers, options are atomic, and any thread may collect.
        unsafe {
            mi_option_set(mi_option_purge_delay, if is_on { 0 } else { self.usual_delay });
            if is_on {
                mi_collect(true);
            }
        }
    }
}

fn resident_bytes() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: usize = sizes.split(' ').nth(1)?.parse().ok()?;
    // SAFETY: it takes only a number.
    Some(pages * usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::ffi::c_void;

    use libmimalloc_sys::{mi_free, mi_malloc_aligned};

    use super::*;

    const BLOCK_BYTES: usize = 4 << 20;

    /// No other test of the library uses this allocator, so the block stays free.
    fn used_and_freed() -> *mut c_void {
        // SAFETY: the block is written within its size, and freed once.
        unsafe {
            let block = mi_malloc_aligned(BLOCK_BYTES, 64 << 10);
            block.cast::<u8>().write_bytes(1, BLOCK_BYTES);
            mi_free(block);
            block
        }
    }

    fn is_resident(block: *mut c_void) -> bool {
        let mut pages = [0u8; BLOCK_BYTES >> 12];
        // SAFETY: no page is under 4 KiB, so each has its byte. The block is not read.
        assert_eq!(unsafe { libc::mincore(block, BLOCK_BYTES, pages.as_mut_ptr()) }, 0);
        pages.iter().any(|page| page & 1 == 1)
    }

    #[test]
    fn freed_memory_is_kept_only_below_the_limit() {
        let (allocator, roomy) = (Allocator::new(), usize::MAX);
        let block = used_and_freed();
        assert!(allocator.keep_below(roomy) > LEAST_WAIT);
        assert!(is_resident(block));

        assert_eq!(allocator.keep_below(1 << 20), LEAST_WAIT);
        assert!(!is_resident(block));
        assert!(!is_resident(used_and_freed()));

        allocator.keep_below(roomy);
        assert!(is_resident(used_and_freed()));
    }
}
