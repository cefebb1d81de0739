//! The coordinator: the actor that starts flows, times their barriers and hears of their failures.
//! What it does for one flow is in [`super::flow`].

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::Instant;

use actix::{Actor, Addr, ArbiterHandle, AsyncContext, Context, Handler, System};
use crossbeam_channel::Sender;
use tokio::sync::{oneshot, watch};

use super::commit::Commit;
use super::flow::{Flow, Waiter};
use super::{FlowSpec, FlowStatus, RuntimeConfig, Totals};
use crate::checkpoint::Checkpoint;
use crate::message::Epoch;
use crate::rejects::RejectedRow;
use crate::side_input::{Attached, SideInputCache};
use crate::{Error, catch_panic};

/// Something that happened to a flow, or that is asked of it.
pub(super) enum Event {
    /// Every side input has a first version.
    Opened(Box<Attached>),
    /// A source waits for versions of the side inputs with this stamp.
    Stale(u64),
    /// An actor has passed a barrier.
    Passed(Epoch, Box<Checkpoint>),
    /// A source actor has emitted all that its input held when `ticket` was issued.
    CaughtUp {
        actor: usize,
        ticket: u64,
    },
    /// An epoch is committed and its output shown.
    Published {
        epoch: Epoch,
        totals: Totals,
        rejected: Vec<RejectedRow>,
        collected: Instant,
    },
    Failed(Error),
    /// No actor or commit of the run is left.
    Drained,
    /// The back-off after a failure is over.
    Retry,
    /// Dirty state nears its share of the budget.
    MemoryPressure,
    /// A source waits for memory.
    Paused,
    /// Its sources have new input. The flags say whether to commit it too, and are taken when this is handled.
    Nudge(Arc<AtomicU8>),
    Wait(Waiter),
    Stop(oneshot::Sender<()>),
}

pub(super) enum Command {
    Start(FlowSpec, watch::Sender<FlowStatus>),
    Flow(u32, Event),
    Shutdown,
}

impl actix::Message for Command {
    type Result = ();
}

/// Ties the actors and commits of one run of a flow to the coordinator. When the last reference
/// goes, the run has drained, so nothing of it can be mistaken for the next run's.
pub(super) struct Link {
    pub(super) flow: u32,
    coordinator: Addr<Coordinator>,
    cancelled: AtomicBool,
}

impl Link {
    pub(super) fn new(flow: u32, coordinator: Addr<Coordinator>) -> Arc<Self> {
        Arc::new(Self { flow, coordinator, cancelled: AtomicBool::new(false) })
    }

    pub(super) fn send(&self, event: Event) {
        self.coordinator.do_send(Command::Flow(self.flow, event));
    }

    /// Stops the run's actors and keeps its later epochs from being written. True the first time.
    pub(super) fn cancel(&self) -> bool {
        !self.cancelled.swap(true, SeqCst)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(SeqCst)
    }

    /// Cancels the run. Only the first failure is reported, as others may follow from it.
    pub(super) fn fail(&self, error: Error) {
        if self.cancel() {
            self.send(Event::Failed(error));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.send(Event::Drained);
    }
}

/// What all flows share.
pub(super) struct Services {
    pub(super) config: RuntimeConfig,
    pub(super) arbiters: Vec<ArbiterHandle>,
    pub(super) commits: Sender<Commit>,
    pub(super) cache: Arc<SideInputCache>,
}

pub(super) struct Coordinator {
    services: Services,
    flows: HashMap<u32, Flow>,
}

impl Coordinator {
    pub(super) fn new(services: Services) -> Self {
        Self { services, flows: HashMap::new() }
    }

    fn request_barriers(&mut self, wants: impl Fn(&Flow) -> bool) {
        for flow in self.flows.values_mut().filter(|flow| wants(flow)) {
            flow.request_barrier(&mut self.services);
        }
    }

    fn dispatch(&mut self, id: u32, event: Event, context: &mut Context<Self>) {
        match event {
            // A flow with an epoch under way is about to free its memory anyway.
            Event::MemoryPressure => return self.request_barriers(Flow::is_between_epochs),
            Event::Published { .. } | Event::Drained => self.services.config.memory.rearm(),
            _ => {}
        }
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if let Err(error) = catch_panic(|| flow.handle(event, &mut self.services, context)) {
            flow.fail(error, context);
        }
        if flow.is_stopped() {
            self.flows.remove(&id);
        }
    }
}

impl Actor for Coordinator {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if let Some(interval) = self.services.config.checkpoint_interval {
            context.run_interval(interval, |coordinator, _| coordinator.request_barriers(|_| true));
        }
    }
}

impl Handler<Command> for Coordinator {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Start(spec, status) => {
                let id = spec.id;
                self.flows.insert(id, Flow::new(spec, status, &self.services.config));
                self.dispatch(id, Event::Retry, context);
            }
            Command::Flow(id, event) => self.dispatch(id, event, context),
            Command::Shutdown => {
                self.flows.values_mut().for_each(Flow::cancel);
                System::current().stop();
            }
        }
    }
}
