//! The seam between what the runtime does and when it does it: on [threads](super::threads), or in a [simulation](super::simulation).

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;

use super::actor::{Control, FlowActor};
use super::commit::Commit;
use super::coordinator::{Command, Coordinator};
use super::simulation::Simulation;
use crate::Result;
use crate::waker::Errand;

/// Sends to one actor's mailbox.
pub(super) type Controls = Box<dyn Fn(Control) + Send>;

/// What the coordinator has others do. No call waits.
pub(super) trait Scheduler: Send {
    fn start_actor(&self, worker: usize, actor: FlowActor) -> Controls;

    fn commit(&self, commit: Commit) -> Result<()>;

    fn run_errand(&self, errand: Errand);

    /// Sends `command` back to the coordinator after `delay`.
    fn remind(&self, delay: Duration, command: Command);
}

/// The way to the coordinator. What is sent after its end is dropped.
#[derive(Clone)]
pub(super) enum Mailbox {
    Threads(Addr<Coordinator>),
    Simulated(Arc<Simulation>),
}

impl Mailbox {
    pub(super) fn send(&self, command: Command) {
        match self {
            Self::Threads(coordinator) => coordinator.do_send(command),
            Self::Simulated(simulation) => simulation.send(command),
        }
    }

    /// Waits for something that the runtime brings about. A simulation runs only within such a wait.
    pub(super) fn until<F: Future>(&self, event: F) -> impl Future<Output = F::Output> + use<F> {
        let simulation =
            if let Self::Simulated(simulation) = self { Some(Arc::clone(simulation)) } else { None };
        async move {
            let Some(simulation) = simulation else { return event.await };
            let mut event = pin!(event);
            poll_fn(|context| simulation.run_until(event.as_mut(), context)).await
        }
    }
}
