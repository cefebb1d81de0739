//! One source actor's part in a scan.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use metrics::Gauge;
use parking_lot::{Mutex, MutexGuard};
use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::clock::Clock;
use tidegate_actors::message::{Chunk, Epoch, EventTime};
use tidegate_actors::metrics::WATERMARK;
use tidegate_actors::operator::Output;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{FragmentId, Graph, Source, SourceStep};
use tidegate_actors::state::{Checkpoint, Environment};
use tidegate_actors::waker::Gate;

use super::pace::Standing;
use super::report::Reports;
use super::shared::{Finished, Lease, Partitions};
use super::{Cursor, Decoded, Input, Read, ScanReport, ScanSetup};

/// Blocks that may be under way for each reader.
const BLOCKS_PER_READER: usize = 2;
/// How long a report waits for the lock.
const REPORT_WAIT: Duration = Duration::from_millis(100);

struct State<C> {
    partitions: Partitions<C>,
    /// The last barrier that any reader has passed.
    cut: Epoch,
    /// The last catch-up ticket that a reader got, and the last that a listing has answered.
    requested: u64,
    listed: u64,
    /// The last ticket whose listing has all been admitted.
    admitted: u64,
    /// When it last had data, on the wall clock, and whether that is past its idle timeout.
    last_active: EventTime,
    is_idle: bool,
    /// The watermark that it last announced, and when that was new.
    moved: (EventTime, EventTime),
    /// Since when it has had data without a break.
    behind_since: Option<Instant>,
    next_listing: Option<Instant>,
    /// Whether a listing must come before any more is read: at the start, and after a stale read.
    must_list: bool,
    /// Whether the input has news since the last listing, and whether it has ever answered one.
    has_news: bool,
    has_answered: bool,
    /// The stamp of this epoch's side inputs, and the one that the listed rows need.
    stamp: u64,
    needed_stamp: u64,
}

impl<C: Cursor> State<C> {
    /// Whether it has, or may have, a partition that holds the watermark back.
    fn holds(&self) -> bool {
        self.must_list || !self.has_answered || self.partitions.holds()
    }
}

/// The shared side of a scan.
pub(crate) struct Scan<I: Input> {
    input: I,
    setup: ScanSetup,
    /// Its number in the flow's pace.
    number: usize,
    state: Mutex<State<I::Cursor>>,
    readers: usize,
    /// Whether another partition of the flow reads all of its input.
    is_spectator: bool,
    max_rejected_rows: usize,
    batch_rows: usize,
    clock: Clock,
    watermark: Option<Gauge>,
}

impl<I: Input> Scan<I> {
    /// Adds a fragment that reads `input` from its committed position.
    pub(crate) fn add_to(
        graph: &mut Graph,
        input: I,
        setup: ScanSetup,
        barrier_gate: Option<Arc<Gate>>,
    ) -> Result<FragmentId> {
        let scan = Self::recover(&graph.environment, graph.workers, graph.max_rejected_rows, input, setup)?;
        scan.state.lock().stamp = graph.versions.stamp;
        scan.setup.progress.scans.lock().insert(scan.setup.state.number, Arc::downgrade(&scan) as _);
        graph.source(&scan.setup.options.policy.name, barrier_gate, |actor| {
            scan.setup.pace.add_reader(scan.number, actor.waker);
            scan.input.add_reader(actor.waker);
            Ok(scan.reader(actor.worker))
        })
    }

    pub(super) fn recover(
        environment: &Environment,
        readers: usize,
        max_rejected_rows: usize,
        input: I,
        setup: ScanSetup,
    ) -> Result<Arc<Self>> {
        let partitions = Partitions::recover(&environment.store, setup.state)?;
        let metrics = environment.metrics.labelled("source", &setup.options.policy.name);
        Ok(Arc::new(Self {
            input,
            number: setup.pace.join(setup.time.is_some()),
            state: Mutex::new(State {
                moved: (partitions.watermark(), environment.clock.now()),
                behind_since: None,
                partitions,
                cut: Epoch::default(),
                requested: 0,
                listed: 0,
                admitted: 0,
                last_active: environment.clock.now(),
                is_idle: false,
                next_listing: None,
                must_list: true,
                has_news: false,
                has_answered: false,
                stamp: 0,
                needed_stamp: 0,
            }),
            readers,
            is_spectator: !I::IS_DIVIDED && environment.share.is_some_and(|share| !share.takes(0)),
            max_rejected_rows,
            batch_rows: environment.batch_rows,
            clock: environment.clock.clone(),
            // A node has one series for all its partitions, which its samples set.
            watermark: setup.time.filter(|_| environment.share.is_none()).map(|_| metrics.gauge(WATERMARK)),
            setup,
        }))
    }

    pub(super) fn reader(self: &Arc<Self>, worker: usize) -> Box<dyn Source> {
        Box::new(Reader {
            scan: Arc::clone(self),
            worker,
            unsent: None,
            watermark: EventTime::START,
            passed: Epoch::default(),
            caught_up: 0,
        })
    }

    /// Whether the reader on `worker` may admit the blocks of a partition.
    fn admits(&self, worker: usize, partition: u64) -> bool {
        let owner = if I::IS_SPREAD { (partition % self.readers as u64) as usize } else { 0 };
        worker == owner || !(self.setup.in_order || self.setup.is_changelog)
    }

    /// Tells the other readers and scans that something changed.
    fn announce(&self, state: &mut State<I::Cursor>) {
        let watermark = state.partitions.watermark();
        if watermark != state.moved.0 {
            state.moved = (watermark, self.clock.now());
        }
        state.behind_since =
            state.partitions.has_data().then(|| state.behind_since.unwrap_or_else(Instant::now));
        if let Some(gauge) = &self.watermark {
            gauge.set(watermark.seconds());
        }
        let standing = Standing {
            watermark,
            has_data: state.partitions.has_data(),
            is_idle: state.is_idle,
            holds: state.holds(),
        };
        let level = self
            .setup
            .level_by
            .filter(|_| !self.setup.reading.follows)
            .and_then(|_| state.partitions.level());
        self.setup.pace.report(self.number, self.setup.time.map(|_| standing), level);
    }

    /// Lets the watermark follow the other scans' if this one is idle. If it is not yet, returns how long that takes.
    fn watch_idleness(&self, state: &mut State<I::Cursor>) -> Option<Duration> {
        let (timeout, now) =
            (self.setup.options.idle_timeout.filter(|_| self.setup.time.is_some())?, self.clock.now());
        if state.must_list || !state.has_answered || state.partitions.has_data() {
            (state.last_active, state.is_idle) = (now, false);
        }
        let left_ms = state.last_active.0 + timeout.as_millis() as i64 - now.0;
        if left_ms <= 0 && !std::mem::replace(&mut state.is_idle, true) {
            self.announce(state);
        }
        if state.is_idle {
            self.follow(state, self.setup.pace.for_idle());
        }
        (left_ms > 0).then(|| Duration::from_millis(left_ms as u64))
    }

    fn follow(&self, state: &mut State<I::Cursor>, watermark: EventTime) {
        state.partitions.raise_watermark(watermark);
        if state.partitions.watermark() != state.moved.0 {
            self.announce(state);
        }
    }

    fn list(&self, state: &mut State<I::Cursor>) -> Result<()> {
        // Input that appears after this run declared its end is left for the next run to refuse.
        if self.is_spectator {
            state.has_answered = true;
        } else if state.must_list
            || state.partitions.is_awaited
            || state.partitions.watermark() != EventTime::END
        {
            if state.requested > state.listed {
                self.input.look();
            }
            self.setup.progress.total.fetch_sub(state.partitions.outstanding(), Relaxed);
            state.partitions.list(&self.input, &self.setup)?;
            state.has_answered |= !state.partitions.is_awaited;
        }
        state.needed_stamp = self.setup.freshness.changes();
        (state.must_list, state.has_news, state.listed) = (false, false, state.requested);
        let lists_again =
            self.setup.reading.follows || state.partitions.is_awaited || state.partitions.awaits_listing();
        state.next_listing = self
            .input
            .listing_interval()
            .filter(|_| lists_again && !self.is_spectator)
            .map(|interval| Instant::now() + interval);
        Ok(())
    }

    /// Reads and decodes a leased block, holding the lock only in between.
    fn fetch(&self, state: &mut MutexGuard<'_, State<I::Cursor>>, mut lease: Lease<I::Cursor>) {
        let read = MutexGuard::unlocked(state, || self.input.read(&mut lease.cursor));
        match read {
            Ok(Read::Stale) => state.must_list = true,
            Ok(_) => state.partitions.read_done(&lease),
            Err(_) => {}
        }
        if self.input.is_past_listing(&lease.cursor) {
            state.needed_stamp = self.setup.freshness.changes();
        }
        self.announce(state);
        let rows = MutexGuard::unlocked(state, || match read? {
            Read::Block(block) => self.decode(block).map(Some),
            Read::End | Read::Stale => Ok(None),
        });
        state.partitions.decode_done(
            lease.partition,
            lease.number,
            rows.map(|rows| Finished { cursor: lease.cursor, rows }),
        );
    }

    fn decode(&self, block: I::Block) -> Result<(Decoded, Rejects)> {
        let mut rejects = Rejects::new(self.max_rejected_rows);
        let decoded = self.input.decode(block, &mut rejects)?;
        Ok((Decoded { chunk: self.setup.shape.apply(decoded.chunk, &mut rejects)?, ..decoded }, rejects))
    }
}

impl<I: Input> Reports for Scan<I> {
    fn report(&self) -> Option<ScanReport> {
        let state = self.state.try_lock_for(REPORT_WAIT)?;
        Some(ScanReport {
            moved_at: Some(state.moved.1),
            is_idle: state.is_idle,
            has_answered: state.has_answered,
            behind_ms: state.behind_since.map_or(0, |since| since.elapsed().as_millis().max(1) as i64),
            ..state.partitions.report()
        })
    }
}

struct Reader<I: Input> {
    scan: Arc<Scan<I>>,
    worker: usize,
    /// Rows that this reader admitted and has not emitted.
    unsent: Option<Chunk>,
    /// The last watermark that it emitted.
    watermark: EventTime,
    /// The last barrier that it passed.
    passed: Epoch,
    caught_up: u64,
}

impl<I: Input> Source for Reader<I> {
    fn poll(&mut self, rejects: &mut Rejects) -> Result<SourceStep> {
        let scan = &*self.scan;
        if let Some(mut chunk) = self.unsent.take() {
            if chunk.len() > scan.batch_rows {
                (chunk, self.unsent) = chunk.split(scan.batch_rows);
            }
            return Ok(SourceStep::Output(Output::Chunk(chunk)));
        }
        let mut state = scan.state.lock();
        if state.cut > self.passed {
            return Ok(SourceStep::Idle(None));
        }
        if state.stamp < state.needed_stamp && state.partitions.has_data() {
            return Ok(SourceStep::Stale(state.needed_stamp));
        }
        let until_idle = scan.watch_idleness(&mut state);
        if !state.holds()
            && let Some(watermark) = scan.setup.pace.of_peers(scan.number)
        {
            scan.follow(&mut state, watermark);
        }
        // Rows that another reader admitted earlier are covered by that reader's own, older watermark.
        if state.partitions.watermark() > self.watermark {
            self.watermark = state.partitions.watermark();
            return Ok(SourceStep::Output(Output::Watermark(self.watermark)));
        }
        let is_one_partition = scan.setup.is_changelog && !I::IS_SPREAD;
        let admits = |partition| scan.admits(self.worker, partition);
        if let Some(rows) = state.partitions.admit(&scan.setup, is_one_partition, admits, rejects)? {
            self.unsent = rows.map(|rows| rows.chunk);
            scan.announce(&mut state);
            return Ok(SourceStep::Worked);
        }
        let under_way = state.partitions.blocks_under_way();
        let is_drained = !state.must_list && !state.partitions.has_data();
        let is_complete = is_drained && !state.partitions.is_awaited && !state.partitions.awaits_listing();
        let ends = is_complete
            && scan.setup.reading.closes_windows
            && scan.setup.signals_end
            && self.watermark != EventTime::END;
        if is_complete && !ends {
            state.admitted = state.listed;
        }
        self.caught_up = state.admitted;
        // While a catch-up waits, listing again could keep it from ever ending.
        state.has_news |= scan.input.take_news();
        let is_due = state.has_news
            || state.requested > state.listed
            || state.next_listing.is_some_and(|due| due <= Instant::now());
        if state.must_list || (is_due && (is_drained || state.admitted == state.listed)) {
            if under_way > 0 {
                return Ok(SourceStep::Idle(None));
            }
            scan.list(&mut state)?;
        } else if ends {
            state.partitions.raise_watermark(EventTime::END);
        } else if under_way < BLOCKS_PER_READER * scan.readers
            && !scan.setup.pace.is_ahead(scan.number)
            && let Some(lease) =
                state.partitions.lease(is_one_partition, |cursor| scan.input.can_read(cursor))
        {
            scan.fetch(&mut state, lease);
        } else {
            let until_listing = state
                .next_listing
                .filter(|_| is_drained)
                .map(|due| due.saturating_duration_since(Instant::now()));
            return Ok(SourceStep::Idle(until_listing.into_iter().chain(until_idle).min()));
        }
        scan.announce(&mut state);
        Ok(SourceStep::Worked)
    }

    fn is_at_boundary(&self) -> bool {
        self.unsent.is_none()
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.passed = barrier.epoch;
        let mut state = self.scan.state.lock();
        if state.cut < barrier.epoch {
            (state.cut, state.stamp) = (barrier.epoch, barrier.versions.stamp);
            self.scan.input.on_barrier(&state.partitions.moved(), &barrier, checkpoint);
            state.partitions.commit(self.scan.setup.state, checkpoint)?;
        }
        Ok(())
    }

    fn request_catch_up(&mut self, ticket: u64) {
        let mut state = self.scan.state.lock();
        state.requested = state.requested.max(ticket);
    }

    fn caught_up(&self) -> u64 {
        self.caught_up
    }
}
