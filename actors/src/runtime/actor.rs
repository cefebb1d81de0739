//! The actor: one fused chain of operators for one worker's virtual nodes.
//!
//! It works in short slices and never waits. At a full edge or an empty input it yields, and is woken.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task;
use std::time::{Duration, Instant};

use metrics::Counter;

use super::align::Aligner;
use super::chain::{Chain, Step};
use super::coordinator::{Event, Link};
use super::dispatch::Dispatcher;
use super::graph::{ActorParts, SourceParts};
use super::{FlowSpec, SourceStep};
use crate::barrier::{Barrier, Message};
use crate::memory::MemoryBudget;
use crate::metrics::{BACKPRESSURE_WAITS, BARRIER_ALIGNMENT, REJECTED_ROWS, ROWS_IN, ROWS_OUT};
use crate::operator::Output;
use crate::pace::Pace;
use crate::rejects::Reason;
use crate::state::{Checkpoint, Environment};
use crate::waker::Waker;
use crate::{Result, catch_panic};

/// How often a source that has paused looks again.
pub(super) const MEMORY_PAUSE: Duration = Duration::from_millis(2);

/// What the coordinator tells an actor.
#[derive(Clone)]
pub(super) enum Control {
    /// For sources: end the epoch.
    Barrier(Barrier),
    /// For sources: report when all that the input holds now is read.
    CatchUp(u64),
    Stop,
}

struct SourceInput {
    parts: SourceParts,
    barriers: VecDeque<Barrier>,
    reported_ticket: u64,
    rows: u64,
    rows_in: Counter,
}

enum Input {
    Source(SourceInput),
    Edges(Aligner),
}

/// Why a slice ended.
pub(super) enum Pause {
    /// It has more to do.
    Yield,
    /// It waits to be woken, or at most this long.
    Wait(Option<Duration>),
    /// It waits to be woken by what comes after it, and that time counts as backpressure.
    HeldUp,
    /// It has failed its run, and is to be dropped.
    Failed,
}

pub(super) struct FlowActor {
    index: usize,
    input: Input,
    chain: Chain,
    output: Dispatcher,
    is_sink: bool,
    pub(super) waker: Waker,
    memory: Arc<MemoryBudget>,
    pace: Arc<Pace>,
    max_rejected_rows: usize,
    pub(super) is_query: bool,
    /// Since when it cannot go on, and the place of the operator that is to blame. Past the last, that is a later actor or the commit.
    held_up: Option<(Instant, usize)>,
    rows_out: Counter,
    backpressure_waits: Counter,
    /// Last, so that the coordinator hears that the actor is gone only once its operators are.
    link: Arc<Link>,
}

impl FlowActor {
    pub(super) fn new(
        index: usize,
        parts: ActorParts,
        environment: &Environment,
        &FlowSpec { max_rejected_rows, is_query, .. }: &FlowSpec,
        link: Arc<Link>,
    ) -> Self {
        let input = match parts.source {
            Some(parts) => {
                let rows_in = parts.name.as_ref().map_or_else(Counter::noop, |name| {
                    let metrics = environment.metrics.labelled("source", name);
                    // Prometheus sees no increase in a series that starts with its first count.
                    for reason in Reason::ALL {
                        metrics.labelled("reason", reason.name()).counter(REJECTED_ROWS).increment(0);
                    }
                    metrics.counter(ROWS_IN)
                });
                Input::Source(SourceInput {
                    parts,
                    barriers: VecDeque::new(),
                    reported_ticket: 0,
                    rows: 0,
                    rows_in,
                })
            }
            None => {
                Input::Edges(Aligner::new(parts.inputs, environment.metrics.histogram(BARRIER_ALIGNMENT)))
            }
        };
        Self {
            index,
            input,
            chain: Chain::new(parts.worker, parts.operators, Checkpoint::new(max_rejected_rows)),
            is_sink: parts.output.edges.is_empty() && !parts.is_outlet,
            output: parts.output,
            waker: parts.waker,
            memory: Arc::clone(&environment.memory),
            pace: Arc::clone(&environment.pace),
            max_rejected_rows,
            is_query,
            held_up: None,
            rows_out: environment.metrics.counter(ROWS_OUT),
            backpressure_waits: environment.metrics.counter(BACKPRESSURE_WAITS),
            link,
        }
    }

    fn hold_up(&mut self, culprit: usize) -> Pause {
        self.held_up = Some((Instant::now(), culprit));
        Pause::HeldUp
    }

    /// The culprit was busy meanwhile, and all before it were backpressured.
    fn account_for_wait(&mut self, until: Instant) {
        let Some((since, culprit)) = self.held_up.take() else { return };
        let source = if let Input::Source(input) = &self.input { input.parts.meter.as_ref() } else { None };
        source.iter().for_each(|meter| meter.backpressured.add(until - since));
        for (place, meter) in self.chain.meters().chain([&self.output.meter]).enumerate() {
            match meter {
                Some(meter) if place < culprit => meter.backpressured.add(until - since),
                Some(meter) if place == culprit => meter.busy.add(until - since),
                _ => {}
            }
        }
    }

    /// Works from `now` until it must wait, or its turn `is_over`. Whatever ends its wait wakes `task`.
    pub(super) fn run_slice(
        &mut self,
        task: &task::Waker,
        now: Instant,
        is_over: impl FnMut() -> bool,
    ) -> Pause {
        self.waker.begin_slice(task);
        catch_panic(|| self.work(now, is_over)).unwrap_or_else(|error| {
            self.link.fail(error);
            Pause::Failed
        })
    }

    fn work(&mut self, now: Instant, mut is_over: impl FnMut() -> bool) -> Result<Pause> {
        self.account_for_wait(now);
        self.chain.stopwatch.0 = now;
        while !self.link.is_cancelled() {
            let is_sent = self.output.flush();
            if !is_sent || !self.chain.is_ready() {
                self.backpressure_waits.increment(1);
                return Ok(self.hold_up(if is_sent { self.chain.meters().count() - 1 } else { usize::MAX }));
            }
            match self.chain.step()? {
                Step::Moved => {}
                Step::Waiting(place) => return Ok(self.hold_up(place)),
                Step::Emitted(message) => self.emit(message)?,
                Step::Drained => {
                    self.account_for_input();
                    if let Some(pause) = self.take_input()? {
                        return Ok(pause);
                    }
                }
            }
            if is_over() {
                return Ok(Pause::Yield);
            }
        }
        Ok(Pause::Wait(None))
    }

    fn account_for_input(&mut self) {
        let rows = std::mem::take(&mut self.chain.rows_into_last);
        if self.is_sink && rows > 0 {
            self.rows_out.increment(rows);
            self.chain.checkpoint.rows_out += rows;
        }
        if self.memory.claim_early_barrier() {
            self.link.send(Event::MemoryPressure);
        }
    }

    fn emit(&mut self, message: Message) -> Result<()> {
        if let Message::Barrier(barrier) = &message {
            self.account_for_input();
            let checkpoint =
                std::mem::replace(&mut self.chain.checkpoint, Checkpoint::new(self.max_rejected_rows));
            self.link.send(Event::Passed(barrier.epoch, Box::new(checkpoint)));
        }
        self.output.push(message)?;
        self.chain.stopwatch.lap(&self.output.meter);
        Ok(())
    }

    /// Feeds the chain, or says why it cannot.
    fn take_input(&mut self) -> Result<Option<Pause>> {
        let input = match &mut self.input {
            Input::Source(input) => input,
            Input::Edges(aligner) => {
                return match aligner.next() {
                    Some(message) => self.chain.accept(message).map(|()| None),
                    None => Ok(Some(Pause::Wait(None))),
                };
            }
        };
        let SourceParts { name, source, barrier_gate, meter } = &mut input.parts;
        let checkpoint = &mut self.chain.checkpoint;
        if source.is_at_boundary() {
            if source.caught_up() > input.reported_ticket {
                input.reported_ticket = source.caught_up();
                self.link.send(Event::CaughtUp { actor: self.index, ticket: input.reported_ticket });
            }
            let may_pass =
                |_: &mut Barrier| barrier_gate.as_ref().is_none_or(|gate| gate.admits(&self.waker));
            if let Some(barrier) = input.barriers.pop_front_if(may_pass) {
                source.commit(barrier.clone(), checkpoint)?;
                checkpoint.rows_in.extend(name.clone().zip(Some(std::mem::take(&mut input.rows))));
                return self.chain.accept(Message::Barrier(barrier)).map(|()| None);
            }
            if self.memory.must_pause() || self.pace.is_behind() {
                // Only a commit of its own is sure to end the pause.
                self.link.send(Event::Paused);
                self.hold_up(usize::MAX);
                return Ok(Some(Pause::Wait(Some(MEMORY_PAUSE))));
            }
        }
        let step = source.poll(&mut checkpoint.rejects)?;
        self.chain.stopwatch.lap(meter);
        match step {
            SourceStep::Output(Output::Chunk(chunk)) => {
                meter.iter().for_each(|meter| meter.rows_out.add(chunk.len()));
                input.rows += chunk.len() as u64;
                input.rows_in.increment(chunk.len() as u64);
                self.chain.accept(Message::Chunk(chunk))?;
            }
            SourceStep::Output(Output::Watermark(watermark)) => {
                self.chain.accept(Message::Watermark(watermark))?
            }
            SourceStep::Idle(timeout) if source.caught_up() == input.reported_ticket => {
                return Ok(Some(Pause::Wait(timeout)));
            }
            SourceStep::Stale(stamp) if source.caught_up() == input.reported_ticket => {
                self.link.send(Event::Stale(stamp));
                return Ok(Some(Pause::Wait(None)));
            }
            SourceStep::Idle(_) | SourceStep::Stale(_) | SourceStep::Worked => {}
        }
        Ok(None)
    }

    /// Breaks if the actor is to be dropped.
    pub(super) fn obey(&mut self, control: Control) -> ControlFlow<()> {
        match (control, &mut self.input) {
            (Control::Stop, _) => return ControlFlow::Break(()),
            (Control::Barrier(barrier), Input::Source(input)) => input.barriers.push_back(barrier),
            (Control::CatchUp(ticket), Input::Source(input)) => {
                let requested = catch_panic(|| {
                    input.parts.source.request_catch_up(ticket);
                    Ok(())
                });
                if let Err(error) = requested {
                    self.link.fail(error);
                    return ControlFlow::Break(());
                }
            }
            (_, Input::Edges(_)) => {}
        }
        self.waker.wake();
        ControlFlow::Continue(())
    }
}
