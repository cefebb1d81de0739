//! `tidegate test --chaos`: faults between the steps of a test, which must change nothing that it expects.

use fastrand::Rng;

use crate::error::Result;
use crate::testing::{CommitStep, TestJob};

const MAX_WORKERS: usize = 4;

pub(super) struct Chaos {
    rng: Rng,
    /// Whether rows were pushed since the last barrier.
    has_uncommitted_rows: bool,
    /// Whether the clock or a side input has moved since then. A row that was read again would meet another world.
    has_moved: bool,
    /// The faults so far, in words.
    pub(super) log: Vec<String>,
}

impl Chaos {
    /// With an empty job under the same seed.
    pub(super) fn start(seed: u64) -> Result<(Self, TestJob)> {
        let mut rng = Rng::with_seed(seed);
        let (workers, rows) = (rng.usize(1..=MAX_WORKERS), 1 << rng.u8(..8));
        let job = TestJob::builder().seed(rng.u64(..)).workers(workers).batch_rows(rows).start("")?;
        let log = vec![format!("a start with --workers {workers} --batch-rows {rows}")];
        Ok((Self { rng, has_uncommitted_rows: false, has_moved: false, log }, job))
    }

    /// Perhaps crashes the job and restarts it, before the step at `line`. It commits only if the test `may_commit` there.
    pub(super) fn strike(&mut self, job: &mut TestJob, line: usize, may_commit: bool) -> Result<()> {
        if self.has_moved || !job.has_flows() {
            return Ok(());
        }
        let fault = match self.rng.u8(..8) {
            0 => "a crash".to_owned(),
            1 | 2 if may_commit => {
                let step = CommitStep::ALL[self.rng.usize(..CommitStep::ALL.len())];
                job.crash_at(step)?;
                format!("a crash at {step:?}").to_lowercase()
            }
            3 if may_commit => {
                self.log.push(format!("before line {line}, a barrier"));
                return job.barrier();
            }
            _ => return Ok(()),
        };
        let workers = self.rng.usize(1..=MAX_WORKERS);
        self.log.push(format!("before line {line}, {fault} and a restart with --workers {workers}"));
        job.restart_with_workers(workers)
    }

    /// Takes note of a step that has run.
    pub(super) fn note(&mut self, job: &TestJob, command: &str, table: &str) {
        match command {
            "barrier" => (self.has_uncommitted_rows, self.has_moved) = (false, false),
            "advance" => self.has_moved = true,
            "sql" | "job" => self.has_moved |= self.has_uncommitted_rows && job.has_side_inputs(),
            "push" | "retract" | "watermark" | "end" => {
                self.has_uncommitted_rows = true;
                self.has_moved |= job.feeds_side_input(table);
            }
            _ => {}
        }
    }
}
