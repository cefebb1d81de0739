//! The runtime's threads, and the handles through which the engine drives flows.

use std::future::poll_fn;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Arbiter, System};
use tokio::sync::{oneshot, watch};

use super::commit::Committer;
use super::coordinator::{Command, Coordinator, Event, Services};
use super::flow::{NUDGE_COMMIT, NUDGE_READ, Waiter};
use super::{CommitHook, Graph, Totals};
use crate::clock::Clock;
use crate::memory::{MemoryBudget, Pool};
use crate::message::{Epoch, Epochs, EventTime};
use crate::metrics::{Metrics, SIDE_INPUT_MEMORY};
use crate::rejects::RejectedRow;
use crate::side_input::{CacheMetrics, SideInputCache, SideInputSpec};
use crate::state::Store;
use crate::{Error, IoContext, Result};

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

/// The threads of one engine. Dropping it stops them with no further commit, and joins them.
pub struct Runtime {
    coordinator: Addr<Coordinator>,
    /// In the order in which they end.
    threads: Vec<JoinHandle<()>>,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.to_owned()).spawn(work).during("start the thread", Path::new(name))
}

/// Runs the actix system, which needs a thread that has no other runtime.
fn run_system(mut services: Services, started: &crossbeam_channel::Sender<Result<Addr<Coordinator>>>) {
    let system = System::new();
    let workers = (0..services.config.workers)
        .map(|worker| Arbiter::builder().name(move |_, _| format!("tidegate-w{worker}")).try_build());
    let workers =
        match workers.collect::<Result<Vec<_>, _>>().during("start the thread", Path::new("tidegate-w")) {
            Ok(workers) => workers,
            Err(error) => return drop(started.send(Err(error))),
        };
    services.arbiters = workers.iter().map(Arbiter::handle).collect();
    drop(started.send(Ok(system.block_on(async { Coordinator::new(services).start() }))));
    drop(system.run());
    for worker in workers {
        worker.stop();
        drop(worker.join());
    }
}

impl Runtime {
    /// Starts the threads.
    pub fn start(config: RuntimeConfig) -> Result<Self> {
        // Both queues are bounded by the epochs that flows may have under way.
        let (commits, to_commit) = crossbeam_channel::unbounded();
        let (committed, to_publish) = crossbeam_channel::unbounded();
        let committer = Committer { store: Arc::clone(&config.store), hook: config.commit_hook.clone() };
        let publisher = committer.clone();
        let cache_bytes = config.memory.share_bytes() / 2;
        let cache = SideInputCache::new(cache_bytes.max(1), CacheMetrics::new(&config.metrics))?
            .within(cache_bytes, config.memory.reserve(Pool::Cache, config.metrics.gauge(SIDE_INPUT_MEMORY)));
        let services = Services { config, arbiters: Vec::new(), commits, cache: Arc::new(cache) };
        let (started, on_start) = crossbeam_channel::bounded(1);
        let threads = vec![
            spawn("tidegate-coord", move || run_system(services, &started))?,
            spawn("tidegate-commit", move || committer.commit_all(&to_commit, &committed))?,
            spawn("tidegate-publish", move || publisher.publish_all(&to_publish))?,
        ];
        let coordinator =
            on_start.recv().map_err(|_| Error::Internal("the coordinator did not start".to_owned()))??;
        Ok(Self { coordinator, threads })
    }

    /// Starts a flow from its last commit. No other flow with its id may be running.
    pub fn start_flow(&self, spec: FlowSpec) -> FlowHandle {
        let (sender, status) = watch::channel(FlowStatus::default());
        let handle =
            FlowHandle { id: spec.id, coordinator: self.coordinator.clone(), status, nudges: Arc::default() };
        self.coordinator.do_send(Command::Start(spec, sender));
        handle
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.coordinator.do_send(Command::Shutdown);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Drives one flow. A request is sent when its method is called, not when its future is polled,
/// so requests arrive in the order of the calls. They outlast a restart.
#[derive(Clone)]
pub struct FlowHandle {
    id: u32,
    coordinator: Addr<Coordinator>,
    status: watch::Receiver<FlowStatus>,
    nudges: Arc<AtomicU8>,
}

impl FlowHandle {
    fn wait(&self, catch_up: bool, commit: Option<bool>) -> impl Future<Output = Result<Epoch>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.coordinator
            .do_send(Command::Flow(self.id, Event::Wait(Waiter { catch_up, commit, failures: 0, reply })));
        async { answer.await.unwrap_or(Err(Error::Stopped)) }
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
            self.coordinator.do_send(Command::Flow(self.id, Event::Nudge(Arc::clone(&self.nudges))));
        }
    }

    /// Waits until the flow's side inputs have their first versions, and its actors run.
    pub fn started(&self) -> impl Future<Output = Result<Epoch>> + use<> {
        self.wait(false, None)
    }

    /// Stops the flow with no further commit, and waits until nothing of it runs.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        let (reply, stopped) = oneshot::channel();
        self.coordinator.do_send(Command::Flow(self.id, Event::Stop(reply)));
        async { stopped.await.unwrap_or_default() }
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
        let failed = status.wait_for(|status| matches!(status.state, FlowState::Failed(_))).await;
        match failed.as_deref() {
            Ok(FlowStatus { state: FlowState::Failed(error), .. }) => error.clone(),
            _ => Error::Stopped,
        }
    }
}
