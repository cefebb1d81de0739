//! Crashes, restarts, held barriers and backpressure.

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_actors::runtime::{self, CommitHook};

use super::{Live, TestJob, block_on};
use crate::engine::{Config, Engine, Session};
use crate::error::{Result, refuse};

/// A point in the commit of a barrier, at which [`TestJob::crash_at`] can crash.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommitStep {
    /// Every operator has passed the barrier, and nothing is durable.
    Collected,
    /// Sinks' files are synced, and the state is not written.
    Prepared,
    /// The state is written, so the barrier is committed. No output is shown.
    Written,
    /// One worker's output is shown, and others' may not be.
    Publishing,
    /// All output is shown, and nobody has been told.
    Published,
}

impl CommitStep {
    /// Every step, in order.
    pub const ALL: &[Self] =
        &[Self::Collected, Self::Prepared, Self::Written, Self::Publishing, Self::Published];

    fn in_runtime(self) -> runtime::CommitStep {
        match self {
            Self::Collected => runtime::CommitStep::Collected,
            Self::Prepared => runtime::CommitStep::Prepared,
            Self::Written => runtime::CommitStep::Written,
            Self::Publishing => runtime::CommitStep::Publishing,
            Self::Published => runtime::CommitStep::Published,
        }
    }
}

#[derive(Default, Clone, Copy, PartialEq)]
enum TrapState {
    #[default]
    Off,
    Armed(runtime::CommitStep),
    /// One commit fails there.
    Faulty(runtime::CommitStep),
    /// No step of any commit happens after this, as in a process that has died.
    Sprung,
}

#[derive(Default)]
pub(super) struct Trap(Mutex<TrapState>);

impl Trap {
    pub(super) fn hook(self: &Arc<Self>) -> CommitHook {
        let trap = Arc::clone(self);
        Arc::new(move |step| {
            let mut state = trap.0.lock();
            // A commit with nothing to show skips `Publishing`.
            match *state {
                TrapState::Armed(armed) if step >= armed => *state = TrapState::Sprung,
                TrapState::Faulty(faulty) if step >= faulty => {
                    *state = TrapState::Off;
                    return Err(tidegate_actors::Error::Unavailable(
                        "the test made this commit fail".to_owned(),
                    ));
                }
                _ => {}
            }
            if *state == TrapState::Sprung { Err(tidegate_actors::Error::Crashed) } else { Ok(()) }
        })
    }
}

impl TestJob {
    /// Stops the job as `kill -9` would: all that is not committed is lost. Held barriers and paused outputs are let go.
    pub fn crash(&mut self) {
        self.live.iter().for_each(|live| live.engine.runtime.linger());
        *self.trap.0.lock() = TrapState::Sprung;
        if let Some(Live { session, .. }) = self.live.take() {
            self.choices = Some(session.into_choices());
        }
        self.instruments.open_gates();
    }

    /// Injects a barrier after all that was pushed, and crashes when its commit reaches `step`.
    pub fn crash_at(&mut self, step: CommitStep) -> Result<()> {
        self.wait_for_commit()?;
        *self.trap.0.lock() = TrapState::Armed(step.in_runtime());
        let outcome = self.barrier();
        if *self.trap.0.lock() == TrapState::Sprung {
            self.crash();
            return Ok(());
        }
        *self.trap.0.lock() = TrapState::Off;
        outcome?;
        refuse!("the job has no flow, so it has no commit to crash in")
    }

    /// Makes the next commit that reaches `step` fail there, as a full disk would. Its flow then restarts by itself.
    pub fn fail_at(&mut self, step: CommitStep) -> Result<()> {
        self.live()?;
        *self.trap.0.lock() = TrapState::Faulty(step.in_runtime());
        Ok(())
    }

    /// Starts the job from its last commit, crashing it first if it runs. Its flows come from the
    /// stored catalog, and read again what was pushed since that commit. Metrics start from zero, and `USE` and `SET` still hold.
    pub fn restart(&mut self) -> Result<()> {
        self.restart_with_workers(self.config.workers)
    }

    /// [`Self::restart`] with another number of workers.
    pub fn restart_with_workers(&mut self, workers: usize) -> Result<()> {
        let seed = self.config.seed.map(|last| fastrand::Rng::with_seed(last).u64(..));
        let config = Config { workers, seed, ..self.config.clone() };
        config.check()?;
        self.crash();
        *self.trap.0.lock() = TrapState::Off;
        self.config = config.clone();
        let choices = self.choices.take();
        self.live = Some(block_on(self.timeout, async {
            let engine = Engine::open(config)?;
            let mut session = Session::new(&engine);
            session.waits_for_flows = false;
            choices.into_iter().for_each(|choices| session.choose(choices));
            Ok(Live {
                session,
                flows: engine.start_flows().await?.into_iter().collect::<Result<_>>()?,
                engine,
                commits: Vec::new(),
            })
        })?);
        self.read_input()
    }

    /// Keeps barriers from leaving a source table, while its rows still flow. An operator that has
    /// another input then has to align: it must take nothing that follows the barrier from that one.
    pub fn hold_barriers(&mut self, table: &str) -> Result<()> {
        self.instruments.feed(self.source(table)?.id).barriers.close();
        Ok(())
    }

    /// Ends [`Self::hold_barriers`].
    pub fn release_barriers(&mut self, table: &str) -> Result<()> {
        self.instruments.feed(self.source(table)?.id).barriers.open();
        Ok(())
    }

    /// Makes a flow's sink take nothing, so that backpressure builds. Meanwhile [`Self::push`] does not wait.
    pub fn pause_output(&mut self, flow: &str) -> Result<()> {
        self.instruments.tap(self.flow(flow)?.id).output.close();
        Ok(())
    }

    /// Ends [`Self::pause_output`].
    pub fn resume_output(&mut self, flow: &str) -> Result<()> {
        self.instruments.tap(self.flow(flow)?.id).output.open();
        Ok(())
    }
}
