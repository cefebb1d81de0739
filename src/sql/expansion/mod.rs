//! Bounds what planning makes of a statement.
//!
//! Where each part uses the one before it twice, a short text stands for a plan that no memory holds. Planning cannot be
//! interrupted, so such a statement is refused before that begins.

mod copies;
mod filters;
mod reads;

pub(super) use copies::check_copies;
pub(super) use filters::BoundFilters;
pub(super) use reads::Expansion;

/// The most terms that planning may add by copying.
const MAX_COPIED_TERMS: usize = 100_000;
