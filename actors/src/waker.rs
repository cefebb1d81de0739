//! Waking an actor. Crossbeam channels wake no task, so whoever changes what an actor waits for wakes it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task;

use parking_lot::Mutex;

/// Work that may block, and so is kept off the coordinator and the workers.
pub(crate) type Errand = Box<dyn FnOnce() + Send>;
type Errands = Box<dyn Fn(Errand) + Send + Sync>;

#[derive(Default)]
struct Shared {
    scheduled: AtomicBool,
    task: Mutex<Option<task::Waker>>,
    /// Without it, errands go to the worker's pool of threads.
    errands: OnceLock<Errands>,
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheduled.fmt(f)
    }
}

/// Schedules one actor. Waking one that is scheduled already costs one atomic swap.
#[derive(Debug, Clone, Default)]
pub struct Waker(Arc<Shared>);

impl Waker {
    /// Makes the actor run again.
    pub fn wake(&self) {
        if !self.0.scheduled.swap(true, SeqCst)
            && let Some(task) = &*self.0.task.lock()
        {
            task.wake_by_ref();
        }
    }

    /// Runs `work`, which may block, away from the actor's worker if it has one, and then wakes the actor.
    pub(crate) fn wake_after(&self, work: impl FnOnce() + Send + 'static) {
        let waker = self.clone();
        let errand = move || {
            work();
            waker.wake();
        };
        match (self.0.errands.get(), tokio::runtime::Handle::try_current()) {
            (Some(errands), _) => errands(Box::new(errand)),
            (None, Ok(runtime)) => drop(runtime.spawn_blocking(errand)),
            (None, Err(_)) => errand(),
        }
    }

    pub(crate) fn send_errands_to(&self, errands: Errands) {
        drop(self.0.errands.set(errands));
    }

    pub(crate) fn is_scheduled(&self) -> bool {
        self.0.scheduled.load(SeqCst)
    }

    /// Called before the actor looks for work, so that work which arrives meanwhile wakes it again.
    pub(crate) fn begin_slice(&self, task: &task::Waker) {
        *self.0.task.lock() = Some(task.clone());
        self.0.scheduled.store(false, SeqCst);
    }
}

/// A point at which a test can hold actors. It starts open.
#[derive(Debug, Default)]
pub struct Gate {
    /// While closed, those who wait.
    waiting: Mutex<Option<Vec<Waker>>>,
}

impl Gate {
    /// Holds actors from now on.
    pub fn close(&self) {
        self.waiting.lock().get_or_insert_default();
    }

    /// Lets actors through, and wakes those that wait.
    pub fn open(&self) {
        self.waiting.lock().take().into_iter().flatten().for_each(|waker| waker.wake());
    }

    /// Whether it holds actors.
    pub fn is_closed(&self) -> bool {
        self.waiting.lock().is_some()
    }

    /// Whether the actor may pass. If not, it is woken when it may.
    pub fn admits(&self, waker: &Waker) -> bool {
        let mut waiting = self.waiting.lock();
        let Some(waiting) = &mut *waiting else { return true };
        if !waiting.iter().any(|other| Arc::ptr_eq(&other.0, &waker.0)) {
            waiting.push(waker.clone());
        }
        false
    }
}
