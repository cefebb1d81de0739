//! The coordinator: the actor that starts flows, times their barriers and hears of their failures.
//! What it does for one flow is in [`super::flow`].

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Instant;

use tokio::sync::{oneshot, watch};

use super::commit::Commit;
use super::flow::{Flow, Waiter};
use super::graph::MAX_INPUT_BYTES;
use super::scheduler::{Mailbox, Scheduler};
use super::{FlowSpec, FlowStatus, RuntimeConfig};
use crate::memory::Pool;
use crate::message::Epoch;
use crate::metrics::SIDE_INPUT_MEMORY;
use crate::pace::Patience;
use crate::rejects::RejectedRow;
use crate::side_input::{Attached, CacheMetrics, SideInputCache};
use crate::state::{Checkpoint, Totals};
use crate::{Error, Result, catch_panic};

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
    /// An epoch is durable in the flow's journal.
    Journaled(Box<Commit>),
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
    /// It is new, or the back-off after a failure is over. A flow that was stopped and started again meanwhile has another status.
    Start(watch::Receiver<FlowStatus>),
    /// Dirty state nears its share of the budget.
    MemoryPressure,
    /// A source waits for memory, or for a join to catch up.
    Paused,
    /// Its sources have new input. The flags say whether to commit it too, and are taken when this is handled.
    Nudge(Arc<AtomicU8>),
    Wait(Waiter),
    Stop(oneshot::Sender<()>),
}

pub(super) enum Command {
    Start(FlowSpec, watch::Sender<FlowStatus>),
    Flow(u32, Event),
}

/// Ties the actors and commits of one run of a flow to the coordinator. When the last reference
/// goes, the run has drained, so nothing of it can be mistaken for the next run's.
pub(super) struct Link {
    pub(super) flow: u32,
    coordinator: Mailbox,
    cancelled: AtomicBool,
}

impl Link {
    pub(super) fn new(flow: u32, coordinator: Mailbox) -> Arc<Self> {
        Arc::new(Self { flow, coordinator, cancelled: AtomicBool::new(false) })
    }

    pub(super) fn send(&self, event: Event) {
        self.coordinator.send(Command::Flow(self.flow, event));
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
    pub(super) cache: Arc<SideInputCache>,
    /// The most bytes that wait on all the input edges of one actor.
    pub(super) input_bytes: usize,
    /// See [`crate::state::Environment::audits`].
    pub(super) audits: bool,
    pub(super) patience: Patience,
}

pub(super) fn side_input_cache(config: &RuntimeConfig, bytes: usize) -> Result<Arc<SideInputCache>> {
    let memory = config.memory.reserve(Pool::Cache, config.metrics.gauge(SIDE_INPUT_MEMORY));
    Ok(Arc::new(SideInputCache::new(bytes.max(1), CacheMetrics::new(&config.metrics))?.within(bytes, memory)))
}

impl Services {
    pub(super) fn new(config: RuntimeConfig) -> Result<Self> {
        let share_bytes = config.memory.share_bytes();
        Ok(Self {
            cache: side_input_cache(&config, share_bytes / 2)?,
            input_bytes: MAX_INPUT_BYTES.min(share_bytes / 4 / config.workers),
            audits: false,
            patience: Patience::default(),
            config,
        })
    }
}

/// All that a flow can reach.
pub(super) struct Context {
    pub(super) services: Services,
    pub(super) mailbox: Mailbox,
    pub(super) scheduler: Box<dyn Scheduler>,
    /// Counts the runs, so that those of partitions start on the workers in turn.
    pub(super) placed: Cell<usize>,
}

pub(super) struct Coordinator {
    context: Context,
    flows: BTreeMap<u32, Flow>,
}

impl Coordinator {
    pub(super) fn new(services: Services, mailbox: Mailbox, scheduler: Box<dyn Scheduler>) -> Self {
        Self {
            context: Context { services, mailbox, scheduler, placed: Cell::default() },
            flows: BTreeMap::new(),
        }
    }

    pub(super) fn obey(&mut self, command: Command) {
        match command {
            Command::Start(spec, status) => {
                let (id, start) = (spec.id, Event::Start(status.subscribe()));
                self.flows.insert(id, Flow::new(spec, status, &self.context.services.config));
                self.dispatch(id, start);
            }
            Command::Flow(id, event) => self.dispatch(id, event),
        }
    }

    pub(super) fn request_barriers(&mut self, wants: impl Fn(&Flow) -> bool) {
        for flow in self.flows.values_mut().filter(|flow| wants(flow)) {
            flow.request_barrier(&self.context);
        }
    }

    pub(super) fn cancel_all(&mut self) {
        self.flows.values_mut().for_each(Flow::cancel);
    }

    fn dispatch(&mut self, id: u32, event: Event) {
        match event {
            // A flow with an epoch under way is about to free its memory anyway.
            Event::MemoryPressure => return self.request_barriers(Flow::is_between_epochs),
            Event::Published { .. } | Event::Drained => self.context.services.config.memory.rearm(),
            _ => {}
        }
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if let Err(error) = catch_panic(|| flow.handle(event, &self.context)) {
            flow.fail(error, &self.context);
        }
        if flow.is_stopped() {
            self.flows.remove(&id);
        }
    }
}
