//! Takes the warnings that a statement logs to its client as well.

use std::cell::RefCell;

tokio::task_local! {
    static NOTICES: RefCell<Vec<String>>;
}

/// Tells the client whose statement runs on this task, if there is one.
pub(crate) fn notify(notice: &str) {
    _ = NOTICES.try_with(|notices| notices.borrow_mut().push(notice.to_owned()));
}

/// The outcome of `work`, and its notices.
pub(super) async fn collect<T>(work: impl Future<Output = T>) -> (T, Vec<String>) {
    NOTICES.scope(RefCell::default(), async { (work.await, NOTICES.with(RefCell::take)) }).await
}
