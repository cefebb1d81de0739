//! One flow, as the coordinator sees it: its current run, its epochs under way and those who wait on it.
//!
//! A run that fails is cancelled and drained. The flow then restarts from its last commit after a
//! back-off, or stays failed if a retry cannot help.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use metrics::{Counter, Histogram};
use tokio::sync::{oneshot, watch};

use super::actor::{Control, FlowActor};
use super::commit::Commit;
use super::coordinator::{Command, Context, Event, Link};
use super::scheduler::Controls;
use super::{Entry, FlowSpec, FlowState, FlowStatus, Graph, Ledger, RuntimeConfig};
use crate::barrier::Barrier;
use crate::message::{Epoch, EventTime};
use crate::metrics::{BARRIER_LATENCY, BARRIERS, COMMIT_LATENCY, Metrics, REJECTED_ROWS, RESTARTS};
use crate::pace::Pace;
use crate::rejects::RejectedRow;
use crate::side_input::Attached;
use crate::state::{Checkpoint, Environment, Totals};
use crate::{Error, Result, catch_panic};

/// Actors run ahead of the commit by at most this many barriers.
const MAX_UNCOMMITTED_EPOCHS: usize = 2;
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const MAX_BACK_OFF: Duration = Duration::from_secs(30);
/// A run that lasts this long starts the back-off afresh.
const HEALTHY_RUN: Duration = Duration::from_secs(60);
/// How many rejected rows the status shows.
const SAMPLE_ROWS: usize = 3;

pub(super) const NUDGE_READ: u8 = 1;
pub(super) const NUDGE_COMMIT: u8 = 2;

/// Someone who waits for a flow.
pub(super) struct Waiter {
    /// First wait until the sources have read what their inputs hold now.
    pub(super) catch_up: bool,
    /// Then commit, with this as the barrier's `flush`; or `None` to commit nothing.
    pub(super) commit: Option<bool>,
    /// How often the flow has failed meanwhile.
    pub(super) failures: u32,
    pub(super) reply: oneshot::Sender<Result<Epoch>>,
}

/// An epoch whose barrier has not passed every actor.
struct Collecting {
    epoch: Epoch,
    injected: Instant,
    missing_actors: usize,
    checkpoint: Checkpoint,
}

/// The actors that were started from one commit.
struct Run {
    /// Absent once the run is cancelled.
    link: Option<Arc<Link>>,
    /// Absent, as the actors are, until each has a first version.
    side_inputs: Option<Attached>,
    actors: Vec<Controls>,
    /// Each source actor's index, and the ticket that it has caught up with.
    sources: BTreeMap<usize, u64>,
    collecting: VecDeque<Collecting>,
    /// When the barrier of each epoch that is not published was injected.
    unpublished: VecDeque<Instant>,
    pace: Arc<Pace>,
    ledger: Ledger,
    started: Instant,
}

impl Run {
    fn tell_sources(&self, control: Control) {
        self.sources.keys().for_each(|&index| self.actors[index](control.clone()));
    }
}

pub(super) struct Flow {
    spec: FlowSpec,
    status: watch::Sender<FlowStatus>,
    run: Option<Run>,
    /// With the ticket that each needs (0 for none) and, once it is injected, its barrier's epoch.
    waiters: Vec<(Waiter, u64, Option<Epoch>)>,
    ticket: u64,
    /// The first and the last ticket after which a nudge wants a commit.
    nudged: Option<(u64, u64)>,
    barrier_due: bool,
    failures: u32,
    /// Those who hear, by being dropped, that the flow has stopped.
    stoppers: Vec<oneshot::Sender<()>>,
    metrics: Metrics,
    barriers: Counter,
    restarts: Counter,
    barrier_latency: Histogram,
    commit_latency: Histogram,
}

impl Flow {
    pub(super) fn new(spec: FlowSpec, status: watch::Sender<FlowStatus>, config: &RuntimeConfig) -> Self {
        let metrics = config.metrics.labelled("flow", &spec.name);
        Self {
            spec,
            status,
            run: None,
            waiters: Vec::new(),
            ticket: 0,
            nudged: None,
            barrier_due: false,
            failures: 0,
            stoppers: Vec::new(),
            barriers: metrics.counter(BARRIERS),
            restarts: metrics.counter(RESTARTS),
            barrier_latency: metrics.histogram(BARRIER_LATENCY),
            commit_latency: metrics.histogram(COMMIT_LATENCY),
            metrics,
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        !self.stoppers.is_empty() && self.run.is_none()
    }

    pub(super) fn is_between_epochs(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.unpublished.is_empty())
    }

    pub(super) fn request_barrier(&mut self, context: &Context) {
        self.barrier_due = true;
        if let Err(error) = catch_panic(|| self.advance(context)) {
            self.run.iter().flat_map(|run| &run.link).for_each(|link| link.fail(error.clone()));
        }
    }

    pub(super) fn handle(&mut self, event: Event, context: &Context) -> Result<()> {
        match event {
            Event::Start(status) if status.has_changed().is_ok() => self.start(context)?,
            Event::Opened(side_inputs) => self.launch(*side_inputs, context)?,
            Event::Stale(stamp) => {
                let side_inputs = self.run.as_ref().and_then(|run| run.side_inputs.as_ref());
                self.barrier_due |= side_inputs.is_some_and(|side_inputs| side_inputs.current.stamp < stamp);
            }
            Event::Passed(epoch, checkpoint) => self.collect(epoch, *checkpoint, context)?,
            Event::Journaled(commit) => context.scheduler.commit(*commit)?,
            Event::CaughtUp { actor, ticket } => {
                if let Some(run) = &mut self.run {
                    run.sources.insert(actor, ticket);
                }
            }
            Event::Published { epoch, totals, rejected, collected } => {
                self.commit_latency.record(collected.elapsed());
                self.published(epoch, &totals, rejected, context.services.config.clock.now());
            }
            Event::Failed(error) => return Err(error),
            Event::Drained => {
                self.run = None;
                self.retry_or_give_up(context);
            }
            Event::Nudge(flags) => {
                let commits = flags.swap(0, SeqCst) & NUDGE_COMMIT != 0;
                let ticket = self.request_catch_up();
                if commits {
                    self.nudged = Some((self.nudged.map_or(ticket, |(first, _)| first), ticket));
                }
            }
            Event::Wait(waiter) => self.wait(waiter),
            Event::Stop(reply) => {
                self.stoppers.push(reply);
                self.cancel();
            }
            Event::Paused => self.barrier_due |= self.is_between_epochs(),
            Event::Start(_) | Event::MemoryPressure => {}
        }
        self.advance(context)
    }

    fn start(&mut self, context: &Context) -> Result<()> {
        let config = &context.services.config;
        config.store.ensure_open()?;
        let ledger = Ledger::read(&config.store, self.spec.id)?;
        config.epochs.pass(ledger.epoch);
        let link = Link::new(self.spec.id, context.mailbox.clone());
        let (id, specs, metrics) = (self.spec.id, self.spec.side_inputs.clone(), self.metrics.clone());
        let (store, cache, opener) =
            (Arc::clone(&config.store), Arc::clone(&context.services.cache), Arc::clone(&link));
        let open = move |opener: &Link| {
            Attached::open(id, specs, (&store, &cache, &metrics), &|| opener.is_cancelled())
        };
        self.run = Some(Run {
            link: Some(link),
            side_inputs: None,
            actors: Vec::new(),
            sources: BTreeMap::new(),
            collecting: VecDeque::new(),
            unpublished: VecDeque::new(),
            pace: Arc::new(Pace::new(context.services.patience)),
            ledger,
            started: Instant::now(),
        });
        if self.spec.side_inputs.is_empty() {
            return self.launch(open(&opener)?, context);
        }
        self.status.send_modify(|status| status.is_loading = true);
        context.scheduler.run_errand(Box::new(move || match catch_panic(|| open(&opener)) {
            Ok(side_inputs) => opener.send(Event::Opened(Box::new(side_inputs))),
            Err(error) => opener.fail(error),
        }));
        Ok(())
    }

    /// Starts the actors of the run.
    fn launch(&mut self, side_inputs: Attached, context: &Context) -> Result<()> {
        let Some(run) = &mut self.run else { return Ok(()) };
        let Some(link) = &run.link else { return Ok(()) };
        let (config, share) =
            (&context.services.config, self.spec.journal.as_ref().map(|journal| journal.share()));
        let environment = Environment {
            store: Arc::clone(&config.store),
            memory: config.memory.for_flow(),
            metrics: self.metrics.clone(),
            batch_rows: config.batch_rows,
            clock: config.clock.clone(),
            resumed_from: run.ledger.epoch,
            audits: context.services.audits,
            pace: Arc::clone(&run.pace),
            share,
        };
        let max_rejected_rows = self.spec.max_rejected_rows;
        let mut graph = Graph {
            environment,
            workers: if share.is_some() { 1 } else { config.workers },
            max_rejected_rows,
            versions: side_inputs.current.clone(),
            freshness: side_inputs.freshness.clone(),
            meter: None,
            input_bytes: context.services.input_bytes,
            fragments: Vec::new(),
        };
        (self.spec.build)(&mut graph)?;

        let (mut actors, mut sources) = (Vec::new(), BTreeMap::new());
        context.placed.set(context.placed.get() + 1);
        for mut parts in graph.fragments.into_iter().flatten() {
            if share.is_some() {
                parts.worker = (context.placed.get() + actors.len()) % config.workers;
            }
            let worker = parts.worker;
            if parts.source.is_some() {
                sources.insert(actors.len(), 0);
            }
            let actor = FlowActor::new(actors.len(), parts, &graph.environment, &self.spec, Arc::clone(link));
            actors.push(context.scheduler.start_actor(worker, actor));
        }
        (run.actors, run.sources, run.side_inputs) = (actors, sources, Some(side_inputs));
        if !self.waiters.is_empty() || self.nudged.is_some() {
            run.tell_sources(Control::CatchUp(self.ticket));
        }
        self.waiters.iter_mut().for_each(|(_, _, epoch)| *epoch = None);
        self.status.send_modify(|status| {
            (status.state, status.is_loading, status.checkpoint_since) = (FlowState::Running, false, None)
        });
        Ok(())
    }

    fn wait(&mut self, waiter: Waiter) {
        if let FlowState::Failed(error) = &self.status.borrow().state {
            return drop(waiter.reply.send(Err(error.clone())));
        }
        let ticket = if waiter.catch_up { self.request_catch_up() } else { 0 };
        self.waiters.push((waiter, ticket, None));
    }

    fn request_catch_up(&mut self) -> u64 {
        self.ticket += 1;
        self.run.iter().for_each(|run| run.tell_sources(Control::CatchUp(self.ticket)));
        self.ticket
    }

    /// Answers those who only waited for the sources, and injects a barrier if one is wanted and allowed.
    fn advance(&mut self, context: &Context) -> Result<()> {
        let Some(run) = self.run.as_mut().filter(|run| run.link.is_some()) else { return Ok(()) };
        let Some(side_inputs) = &mut run.side_inputs else {
            // It has read nothing, so a last commit need not wait for a long load. After a failure, output may be unshown.
            let is_first_run = self.status.borrow().restarts == 0;
            let is_last = |waiter: &Waiter| is_first_run && !waiter.catch_up && waiter.commit == Some(true);
            for (waiter, ..) in self.waiters.extract_if(.., |(waiter, ..)| is_last(waiter)) {
                drop(waiter.reply.send(Ok(run.ledger.epoch)));
            }
            return Ok(());
        };
        let caught_up = run.sources.values().copied().min().unwrap_or(u64::MAX);
        for (waiter, ..) in
            self.waiters.extract_if(.., |(waiter, ticket, _)| waiter.commit.is_none() && *ticket <= caught_up)
        {
            drop(waiter.reply.send(Ok(run.ledger.epoch)));
        }
        if let Some((_, last)) = self.nudged.take_if(|(first, _)| *first <= caught_up) {
            self.nudged = (last > caught_up).then_some((caught_up.saturating_add(1), last));
            self.barrier_due = true;
        }
        let ready: Vec<_> = self
            .waiters
            .iter_mut()
            .filter(|(_, ticket, epoch)| epoch.is_none() && *ticket <= caught_up)
            .collect();
        if run.unpublished.len() == MAX_UNCOMMITTED_EPOCHS || (ready.is_empty() && !self.barrier_due) {
            return Ok(());
        }
        let mut checkpoint = Checkpoint::new(self.spec.max_rejected_rows);
        let barrier = Barrier {
            versions: side_inputs.next(&mut checkpoint)?,
            epoch: context.services.config.epochs.next(),
            flush: ready.iter().any(|(waiter, ..)| waiter.commit == Some(true)),
        };
        ready.into_iter().for_each(|(_, _, epoch)| *epoch = Some(barrier.epoch));
        self.barrier_due = false;
        run.unpublished.push_back(Instant::now());
        self.status.send_modify(|status| status.checkpoint_since = run.unpublished.front().copied());
        run.collecting.push_back(Collecting {
            epoch: barrier.epoch,
            injected: Instant::now(),
            missing_actors: run.actors.len(),
            checkpoint,
        });
        run.pace.injected(barrier.epoch);
        run.tell_sources(Control::Barrier(barrier));
        self.barriers.increment(1);
        Ok(())
    }

    /// Takes one actor's share of an epoch. With the last, the epoch goes to the commit thread.
    fn collect(&mut self, epoch: Epoch, share: Checkpoint, context: &Context) -> Result<()> {
        let Some(Run { link: Some(link), collecting, ledger, pace, .. }) = &mut self.run else {
            return Ok(());
        };
        let found = collecting.iter_mut().find(|collecting| collecting.epoch == epoch);
        let found = found.ok_or_else(|| Error::Internal(format!("{epoch:?} was never injected")))?;
        found.checkpoint.absorb(share);
        found.missing_actors -= 1;
        while let Some(Collecting { epoch, injected, mut checkpoint, .. }) =
            collecting.pop_front_if(|first| first.missing_actors == 0)
        {
            self.barrier_latency.record(injected.elapsed());
            pace.collected(checkpoint.is_behind);
            if checkpoint.is_behind {
                self.barrier_due = true;
                self.waiters
                    .iter_mut()
                    .for_each(|(.., awaited)| _ = awaited.take_if(|awaited| *awaited == epoch));
            }
            if !checkpoint.is_idle() {
                ledger.enter(self.spec.id, epoch, self.spec.max_rejected_rows, &mut checkpoint)?;
            }
            let commit = Commit { epoch, checkpoint, collected: Instant::now(), link: Arc::clone(link) };
            match &self.spec.journal {
                Some(journal) => journal.append(Entry(commit)),
                None => context.scheduler.commit(commit)?,
            }
        }
        Ok(())
    }

    fn published(&mut self, epoch: Epoch, totals: &Totals, rejected: Vec<RejectedRow>, now: EventTime) {
        let injected = self.run.as_mut().and_then(|run| run.unpublished.pop_front());
        let next = self.run.as_ref().and_then(|run| run.unpublished.front().copied());
        // A run that has failed may still publish what it had committed, which is no sign of health.
        if self.spec.persists && self.run.as_ref().is_some_and(|run| run.link.is_some()) {
            self.failures = self.failures.saturating_sub(1);
        }
        for count in &totals.rejects.0 {
            self.metrics
                .labelled("source", &count.source)
                .labelled("reason", count.reason.name())
                .counter(REJECTED_ROWS)
                .increment(count.rows);
        }
        self.status.send_modify(|status| {
            status.totals.add(totals);
            status.is_recovering &= !matches!(status.state, FlowState::Running);
            (status.last_checkpoint, status.checkpoint_since) =
                (injected.map(|since| (now, since.elapsed())), next);
            let room = SAMPLE_ROWS - status.first_rejected.len();
            status.first_rejected.extend(rejected.into_iter().take(room));
        });
        // What failed may be the publishing of the epoch before, which only the next run makes good.
        if matches!(self.status.borrow().state, FlowState::Restarting(_)) {
            return;
        }
        for (waiter, ..) in self.waiters.extract_if(.., |(_, _, awaited)| *awaited == Some(epoch)) {
            drop(waiter.reply.send(Ok(epoch)));
        }
    }

    pub(super) fn cancel(&mut self) {
        if let Some(run) = &mut self.run
            && let Some(link) = run.link.take()
        {
            link.cancel();
            run.actors.iter().for_each(|actor| actor(Control::Stop));
        }
    }

    pub(super) fn fail(&mut self, error: Error, context: &Context) {
        if self.run.as_ref().is_some_and(|run| run.started.elapsed() >= HEALTHY_RUN) {
            self.failures = 0;
        }
        self.failures += 1;
        self.cancel();
        self.status.send_modify(|status| {
            (status.last_failure, status.is_recovering) = (Some((error.clone(), Instant::now())), true);
            status.state = FlowState::Restarting(error);
        });
        if self.run.is_none() {
            self.retry_or_give_up(context);
        }
    }

    /// Decides what follows a failure, once nothing of the failed run is left.
    fn retry_or_give_up(&mut self, context: &Context) {
        let FlowState::Restarting(error) = self.status.borrow().state.clone() else { return };
        if self.is_stopped() {
            return;
        }
        let is_too_many = |failures| self.spec.max_restarts.is_some_and(|most| failures > most);
        if !error.is_transient() || (is_too_many(self.failures) && !self.spec.persists) {
            self.status.send_modify(|status| status.state = FlowState::Failed(error.clone()));
            return self
                .waiters
                .drain(..)
                .for_each(|(waiter, ..)| drop(waiter.reply.send(Err(error.clone()))));
        }
        // While it is known to be down, a request waits for only one attempt.
        self.waiters
            .iter_mut()
            .for_each(|(waiter, ..)| waiter.failures = self.failures.max(waiter.failures + 1));
        for (waiter, ..) in self.waiters.extract_if(.., |(waiter, ..)| is_too_many(waiter.failures)) {
            drop(waiter.reply.send(Err(error.clone())));
        }
        let back_off = back_off_after(self.failures);
        tracing::warn!("flow `{}` restarts from its last commit in {back_off:?}: {error}", self.spec.name);
        self.restarts.increment(1);
        self.status.send_modify(|status| status.restarts += 1);
        context
            .scheduler
            .remind(back_off, Command::Flow(self.spec.id, Event::Start(self.status.subscribe())));
    }
}

fn back_off_after(failures: u32) -> Duration {
    FIRST_BACK_OFF.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(MAX_BACK_OFF)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_back_off_doubles_between_its_bounds() {
        let waits = [0, 1, 2, 9, 10, u32::MAX].map(|failures| super::back_off_after(failures).as_millis());
        assert_eq!(waits, [100, 100, 200, 25_600, 30_000, 30_000]);
    }
}
