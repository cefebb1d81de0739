//! The runtime, and the handles through which the engine drives flows.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::coordinator::{Command, Event, Services};
use super::flow::{NUDGE_COMMIT, NUDGE_READ, Waiter};
use super::scheduler::Mailbox;
use super::simulation::Simulation;
use super::threads::Threads;
use super::{CommitHook, Graph, Journal};
use crate::clock::Clock;
use crate::memory::MemoryBudget;
use crate::message::{Epoch, Epochs, EventTime};
use crate::metrics::Metrics;
use crate::rejects::RejectedRow;
use crate::side_input::SideInputSpec;
use crate::state::{Store, Totals};
use crate::{Error, Result};

/// What a runtime is made of.
pub struct RuntimeConfig {
    /// Where state is committed.
    pub store: Arc<Store>,
    /// The memory budget.
    pub memory: Arc<MemoryBudget>,
    /// Where metrics go.
    pub metrics: Metrics,
    /// The number of worker threads, from 1 to [`crate::state::VirtualNode::COUNT`].
    pub workers: usize,
    /// The most rows in a chunk.
    pub batch_rows: usize,
    /// The time between barriers; `None` for barriers on request only.
    pub checkpoint_interval: Option<Duration>,
    /// The wall clock.
    pub clock: Clock,
    /// Numbers the epochs.
    pub epochs: Epochs,
    /// Injects faults.
    pub commit_hook: Option<CommitHook>,
    /// With one it starts no thread, and has no checkpoint interval: all runs within waits on its flows, in an order that this decides.
    pub seed: Option<u64>,
}

/// Adds a flow's sources and operators to an empty graph, from the last commit.
type Build = Box<dyn Fn(&mut Graph) -> Result<()> + Send>;

/// A flow to run.
pub struct FlowSpec {
    /// The owner id of its state.
    pub id: u32,
    /// Its name, in metrics and warnings.
    pub name: String,
    /// How many transient failures in a row it survives; `None` for any number.
    pub max_restarts: Option<u32>,
    /// Whether it never gives up. Then each request fails instead, once it has waited through that many.
    pub persists: bool,
    /// Whether it is a query's. Those share at most half of a worker that stored flows want.
    pub is_query: bool,
    /// How many rejected rows it keeps.
    pub max_rejected_rows: usize,
    /// What its operators look rows up in. It reads no input until each has a version.
    pub side_inputs: Vec<SideInputSpec>,
    /// Where its epochs go first, if it is a partition. It must then not restart by itself.
    pub journal: Option<Arc<dyn Journal>>,
    /// Called for its first run and for each restart.
    pub build: Build,
}

/// Whether a flow runs.
#[derive(Debug, Clone, Default)]
pub enum FlowState {
    /// It does.
    #[default]
    Running,
    /// It failed, and may start again from its last commit.
    Restarting(Error),
    /// It failed for good.
    Failed(Error),
}

/// What a flow has done since this runtime started it.
#[derive(Debug, Clone, Default)]
pub struct FlowStatus {
    /// Whether it runs.
    pub state: FlowState,
    /// How often it was restarted.
    pub restarts: u64,
    /// The counts of its published epochs.
    pub totals: Totals,
    /// The first few rows that it rejected.
    pub first_rejected: Vec<RejectedRow>,
    /// Whether it reads no input yet, as a side input has no version.
    pub is_loading: bool,
    /// Its last failure, and when that was.
    pub last_failure: Option<(Error, Instant)>,
    /// Whether it has published nothing since then.
    pub is_recovering: bool,
    /// When its last checkpoint was published, and how long that took from its barrier on.
    pub last_checkpoint: Option<(EventTime, Duration)>,
    /// When the oldest barrier was injected whose epoch is not published.
    pub checkpoint_since: Option<Instant>,
}

/// Runs the flows of one engine. Dropping it stops them with no further commit, and joins its threads.
pub struct Runtime {
    coordinator: Mailbox,
    _threads: Option<Threads>,
}

impl Runtime {
    /// Starts with no flow.
    pub fn start(config: RuntimeConfig) -> Result<Self> {
        let (seed, services) = (config.seed, Services::new(config)?);
        if let Some(seed) = seed {
            return Ok(Self {
                coordinator: Mailbox::Simulated(Simulation::start(services, seed)?),
                _threads: None,
            });
        }
        let threads = Threads::start(services)?;
        Ok(Self { coordinator: Mailbox::Threads(threads.coordinator.clone()), _threads: Some(threads) })
    }

    /// Starts a flow from its last commit. No other flow with its id may be running.
    pub fn start_flow(&self, spec: FlowSpec) -> FlowHandle {
        let (sender, status) = watch::channel(FlowStatus::default());
        let handle =
            FlowHandle { id: spec.id, coordinator: self.coordinator.clone(), status, nudges: Arc::default() };
        self.coordinator.send(Command::Start(spec, sender));
        handle
    }

    /// Lets a simulation take some steps that nobody waits for, as threads do by themselves.
    pub fn linger(&self) {
        if let Mailbox::Simulated(simulation) = &self.coordinator {
            simulation.linger();
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Mailbox::Simulated(simulation) = &self.coordinator {
            simulation.stop();
        }
    }
}

/// Drives one flow. A request is sent when its method is called, not when its future is polled,
/// so requests arrive in the order of the calls. They outlast a restart.
#[derive(Clone)]
pub struct FlowHandle {
    id: u32,
    coordinator: Mailbox,
    status: watch::Receiver<FlowStatus>,
    nudges: Arc<AtomicU8>,
}

impl FlowHandle {
    fn wait(&self, catch_up: bool, commit: Option<bool>) -> impl Future<Output = Result<Epoch>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.coordinator
            .send(Command::Flow(self.id, Event::Wait(Waiter { catch_up, commit, failures: 0, reply })));
        self.coordinator.until(async { answer.await.unwrap_or(Err(Error::Stopped)) })
    }

    /// Waits until the sources have emitted what their inputs hold now. It commits nothing.
    pub fn read_input(&self) -> impl Future<Output = Result<Epoch>> + use<> {
        self.wait(true, None)
    }

    /// Injects a barrier at once, and waits until its epoch is published.
    pub fn commit(&self, flush: bool) -> impl Future<Output = Result<Epoch>> + use<> {
        self.wait(false, Some(flush))
    }

    /// [`Self::read_input`], and then [`Self::commit`].
    pub fn catch_up(&self, flush: bool) -> impl Future<Output = Result<Epoch>> + use<> {
        self.wait(true, Some(flush))
    }

    /// Tells the flow that its input has grown, and whether to commit once it has read that. Nudges that pile up count as one.
    pub fn nudge(&self, commit: bool) {
        if self.nudges.fetch_or(if commit { NUDGE_COMMIT } else { NUDGE_READ }, SeqCst) == 0 {
            self.coordinator.send(Command::Flow(self.id, Event::Nudge(Arc::clone(&self.nudges))));
        }
    }

    /// Waits until the flow's side inputs have their first versions, and its actors run.
    pub fn started(&self) -> impl Future<Output = Result<Epoch>> + use<> {
        self.wait(false, None)
    }

    /// Stops the flow with no further commit, and waits until nothing of it runs.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        let (reply, stopped) = oneshot::channel();
        self.coordinator.send(Command::Flow(self.id, Event::Stop(reply)));
        self.coordinator.until(async { stopped.await.unwrap_or_default() })
    }

    /// What the flow has done so far.
    pub fn status(&self) -> FlowStatus {
        self.status.borrow().clone()
    }

    /// Commits and shows what the flow has read, unless it is failing or fails first. It waits for no restart.
    pub async fn last_commit(&self) -> Result<()> {
        let mut status = self.status.clone();
        let failing = async move {
            let failed = status.wait_for(|status| !matches!(status.state, FlowState::Running)).await;
            match failed.as_deref().map(|status| &status.state) {
                Ok(FlowState::Restarting(error) | FlowState::Failed(error)) => error.clone(),
                _ => Error::Stopped,
            }
        };
        let (mut commit, mut failing) = (pin!(self.commit(true)), pin!(failing));
        poll_fn(|context| match commit.as_mut().poll(context) {
            Poll::Pending => failing.as_mut().poll(context).map(Err),
            committed => committed.map_ok(drop),
        })
        .await
    }

    /// Waits until the flow has failed for good or is stopped.
    pub async fn failure(&self) -> Error {
        let mut status = self.status.clone();
        let failed = status.wait_for(|status| matches!(status.state, FlowState::Failed(_)));
        let failed = self.coordinator.until(failed).await;
        match failed.as_deref() {
            Ok(FlowStatus { state: FlowState::Failed(error), .. }) => error.clone(),
            _ => Error::Stopped,
        }
    }
}
