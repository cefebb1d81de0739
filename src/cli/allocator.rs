//! Fits the binary's allocator to the memory budget.

/// The allocator keeps what was freed for a second, and takes memory in huge pages. That is faster, and costs about 100 MiB,
/// for which a budget below this leaves no room.
const LEAST_ROOMY_BYTES: usize = 512 << 20;

#[allow(unsafe_code)]
pub(super) fn fit_to(budget_bytes: usize) {
    if budget_bytes >= LEAST_ROOMY_BYTES {
        return;
    }
    // SAFETY: both calls take only numbers, and the engine has no thread yet that could read the option meanwhile.
    unsafe {
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0);
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
}
