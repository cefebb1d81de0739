//! One partition of a flow on this node, on a thread of its own. Each run shuts out the last writer, restores, and then commits epochs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidegate_actors::metrics::CLUSTER_FENCINGS;
use tidegate_actors::runtime::{FlowHandle, FlowState};
use tidegate_actors::state::Share;
use tidegate_actors::{Error, Result, catch_panic};

use super::journal::{Inbox, MAX_RECORD_BYTES, Transactions};
use super::shuffle::Topics;
use super::{Complaint, Context, restore, snapshot, spawn};
use crate::connector::kafka::cluster::{Consumer, KEPT};
use crate::connector::kafka::writer::Writer;
use crate::engine::Blueprint;

/// How soon a run notices that it has failed, or is to stop.
const TICK: Duration = Duration::from_millis(100);
const FIRST_BACK_OFF: Duration = Duration::from_millis(200);
const MAX_BACK_OFF: Duration = Duration::from_secs(3);
/// After a failure that only a person can mend, and after a snapshot that failed.
const LONG_BACK_OFF: Duration = Duration::from_secs(30);

pub(super) struct Partition {
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Partition {
    pub(super) fn start(context: Arc<Context>, blueprint: Arc<Blueprint>, index: u32) -> Result<Self> {
        let is_stopping = Arc::<AtomicBool>::default();
        context.engine.partition_restores(blueprint.flow.id, index);
        let log = context.info.log_topic(blueprint.flow.id);
        let host = Host {
            share: Share { index, count: context.info.partitions },
            context,
            blueprint,
            log,
            is_stopping: Arc::clone(&is_stopping),
        };
        Ok(Self { is_stopping, thread: spawn("tidegate-partition", move || host.supervise())? })
    }

    /// It commits nothing more, and loses nothing by that.
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.thread.thread().unpark();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) fn join(self) {
        drop(self.thread.join());
    }
}

/// What the runs of a partition share.
pub(super) struct Host {
    pub(super) context: Arc<Context>,
    pub(super) blueprint: Arc<Blueprint>,
    pub(super) share: Share,
    /// Its flow's topic for that.
    pub(super) log: String,
    is_stopping: Arc<AtomicBool>,
}

impl Host {
    /// The owner of its state.
    pub(super) fn owner(&self) -> u32 {
        self.blueprint.flow.owner_of(self.share.index)
    }

    fn name(&self) -> String {
        format!("flow `{}`, partition {}", self.blueprint.flow.label(), self.share.index)
    }

    pub(super) fn check_goes_on(&self) -> Result<()> {
        if self.is_stopping.load(SeqCst) { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Whether the catalog gives it to this node now.
    fn is_ours(&self) -> Result<bool> {
        let Context { catalog, engine, .. } = &*self.context;
        let route =
            catalog.refresh().and_then(|()| catalog.flows.route(self.blueprint.flow.id, self.share.index));
        Ok(route.map_err(crate::Error::into_runtime)? == Some(engine.node))
    }

    fn supervise(&self) {
        let (engine, flow) = (&self.context.engine, &self.blueprint.flow);
        let (mut back_off, mut complaint) = (FIRST_BACK_OFF, Complaint::default());
        while self.check_goes_on().is_ok() {
            let started = Instant::now();
            let Err(error) = catch_panic(|| self.run());
            if started.elapsed() > LONG_BACK_OFF {
                (back_off, complaint) = (FIRST_BACK_OFF, Complaint::default());
            }
            let wait = if error.is_transient() || matches!(error, Error::Stopped) {
                back_off
            } else {
                LONG_BACK_OFF
            };
            if self.check_goes_on().is_ok()
                && self.is_ours().unwrap_or(true)
                && !matches!(error, Error::Stopped)
            {
                engine.partition_failed(flow, self.share.index, error.clone().into());
                complaint.about::<()>(
                    &format!("{} starts again from its last commit", self.name()),
                    Err(error.into()),
                );
            }
            if self.check_goes_on().is_ok() {
                thread::park_timeout(wait);
            }
            back_off = MAX_BACK_OFF.min(2 * back_off);
        }
    }

    /// Makes the flow's topics if no node has. One that is missing after that is not made again, as if it were empty.
    fn ensure_topics(&self, consumer: &Consumer) -> crate::Result<()> {
        let (Context { catalog, kafka, info, .. }, flow) = (&*self.context, &self.blueprint.flow);
        let most = MAX_RECORD_BYTES.to_string();
        for (topic, is_created) in catalog.topics.of_flow(flow.id)? {
            if !is_created {
                kafka.create_topic(
                    consumer,
                    &topic,
                    info.partitions,
                    &[&KEPT[..], &[("max.message.bytes", &most)]].concat(),
                )?;
                catalog.update(|transaction| catalog.topics.mark_created(transaction, &topic))?;
            }
            // It may be so new that this broker has yet to hear of it.
            let waited = kafka.wait_for_topic(consumer, &topic);
            if kafka.partitions(consumer, Some(&topic))?.len() != info.partitions as usize {
                return Err(Error::Corrupt(format!(
                    "the topic `{topic}` is gone or was made anew, and held rows of this flow; DROP FLOW {} to start afresh",
                    flow.label()
                )).into());
            }
            waited?;
        }
        Ok(())
    }

    /// It ends only with an error, which is `Stopped` if there is no fault.
    fn run(&self) -> Result<std::convert::Infallible> {
        let (Context { engine, kafka, info, .. }, blueprint) = (&*self.context, &*self.blueprint);
        let consumer = kafka.consumer(&[("isolation.level", "read_committed")])?;
        self.ensure_topics(&consumer).map_err(crate::Error::into_runtime)?;
        // To shut out the node that should have it would harm no output, and would cost that one a restart.
        if !self.is_ours()? {
            return Err(Error::Stopped);
        }
        let id = format!("{}{}.{}", info.prefix(), blueprint.flow.id, self.share.index);
        let writer = Writer::open(
            kafka,
            &self.log,
            Some(&id),
            &[("message.max.bytes", &MAX_RECORD_BYTES.to_string())],
        )?;
        blueprint
            .topic
            .iter()
            .filter_map(|sink| sink.topic())
            .try_for_each(|(_, topic)| writer.wait_for_topic(topic))?;
        engine.partition_restores(blueprint.flow.id, self.share.index);
        let position = restore::restore(self, consumer)?;

        let (sender, notes) = mpsc::channel();
        let (inbox, topics) = (
            Arc::new(Inbox { share: self.share, notes: sender.clone() }),
            Arc::new(Topics::open(self, sender)?),
        );
        let handle = engine
            .launch_partition(blueprint, inbox, Arc::clone(&topics) as _)
            .map_err(crate::Error::into_runtime)?;
        let mut transactions = Transactions::new(self, &writer, position, notes);
        let Err(error) = catch_panic(|| self.serve(&mut transactions, &topics, &handle));
        if writer.is_fenced() {
            engine.metrics.counter(CLUSTER_FENCINGS).increment(1);
            tracing::info!(
                "{} was taken by another node, and Kafka has refused this one's writes",
                self.name()
            );
        }
        engine.partition_restores(blueprint.flow.id, self.share.index);
        // The run ends only once the epochs that wait here are let go.
        drop(transactions);
        futures::executor::block_on(handle.stop());
        Err(error)
    }

    fn serve(
        &self,
        transactions: &mut Transactions<'_>,
        topics: &Topics,
        handle: &FlowHandle,
    ) -> Result<std::convert::Infallible> {
        let (has_ended, mut next_look) = (AtomicBool::new(false), Instant::now());
        let take_snapshot = |state| {
            let outcome = catch_panic(|| snapshot::take(self, state, &has_ended));
            if let Some(error) = outcome.as_ref().err().filter(|error| !matches!(error, Error::Stopped)) {
                tracing::warn!("{} took no snapshot, so its log grows: {error}", self.name());
            }
            outcome.is_ok()
        };
        thread::scope(|scope| {
            let (mut taking, mut next_snapshot) =
                (None::<thread::ScopedJoinHandle<'_, bool>>, Instant::now());
            let outcome = catch_panic(|| {
                loop {
                    transactions.work(TICK)?;
                    if Instant::now() < next_look {
                        continue;
                    }
                    next_look = Instant::now() + TICK;
                    self.check_goes_on()?;
                    topics.serve();
                    if let FlowState::Restarting(error) | FlowState::Failed(error) = handle.status().state {
                        return Err(error);
                    }
                    if let Some(ended) = taking.take_if(|thread| thread.is_finished())
                        && !ended.join().unwrap_or(false)
                    {
                        next_snapshot = Instant::now() + LONG_BACK_OFF;
                    }
                    if taking.is_none()
                        && next_snapshot <= Instant::now()
                        && let Some(state) = snapshot::pin_if_due(self)?
                    {
                        let thread = thread::Builder::new().name("tidegate-snapshot".to_owned());
                        taking = thread.spawn_scoped(scope, || take_snapshot(state)).ok();
                    }
                }
            });
            has_ended.store(true, SeqCst);
            outcome
        })
    }
}
