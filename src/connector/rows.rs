//! Sources whose rows are columns already, and not text.

use std::fmt;
use std::sync::Arc;

use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{Chunk, EventTime, Origin, Provenance, SourcePolicy};
use tidegate_actors::operator::Output;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{ActorSetup, Source, SourceStep};
use tidegate_actors::state::{Checkpoint, StateTableId, VirtualNode, record};

use crate::format::{RowWriter, Style};

struct Rows<P> {
    chunk: Chunk,
    source: Arc<SourcePolicy>,
    position: P,
}

impl<P> fmt::Debug for Rows<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows of {}", self.source.name)
    }
}

impl<P: Fn(usize) -> String + Send + Sync> Provenance for Rows<P> {
    fn source(&self) -> &SourcePolicy {
        &self.source
    }

    fn position(&self, record: usize) -> String {
        (self.position)(record)
    }

    fn raw(&self, record: usize) -> String {
        let writer = RowWriter::new(Style::Csv(b','), vec![String::new(); self.chunk.columns().len()]);
        writer
            .lines(&self.chunk.slice(record, 1))
            .map_or_else(|cause| cause.to_string(), |lines| lines.concat())
    }

    fn size_bytes(&self) -> usize {
        self.chunk.size_bytes()
    }
}

/// The `wanted` columns of `chunk`. A row that is set aside is shown whole, at its `position`.
pub(crate) fn decoded_rows(
    chunk: Chunk,
    wanted: &[usize],
    source: &Arc<SourcePolicy>,
    position: impl Fn(usize) -> String + Send + Sync + 'static,
) -> Result<Chunk> {
    let block = Arc::new(Rows { chunk: chunk.clone(), source: Arc::clone(source), position });
    let (columns, records) = (
        wanted.iter().map(|&column| Arc::clone(&chunk.columns()[column])).collect(),
        (0..chunk.len() as u32).collect(),
    );
    chunk.with_origin(Origin { block, records }).with_columns(columns)
}

/// Gives the rows of a `VALUES` once in a flow's life.
pub(crate) struct ValuesSource {
    state: StateTableId,
    /// Last first.
    output: Vec<Output>,
    owes_record: bool,
    ticket: u64,
}

impl ValuesSource {
    const DONE: &[u8] = b"done";

    pub(crate) fn new(actor: &ActorSetup<'_>, state: StateTableId, rows: &Chunk) -> Result<Self> {
        let owes_record = actor.vnodes.contains(VirtualNode(0))
            && record::get::<bool>(&actor.environment.store, state, Self::DONE)?.is_none();
        let output = [Output::Watermark(EventTime::END)]
            .into_iter()
            .chain(owes_record.then(|| Output::Chunk(rows.clone())));
        Ok(Self { state, output: output.collect(), owes_record, ticket: 0 })
    }
}

impl Source for ValuesSource {
    fn poll(&mut self, _: &mut Rejects) -> Result<SourceStep> {
        Ok(self.output.pop().map_or(SourceStep::Idle(None), SourceStep::Output))
    }

    fn is_at_boundary(&self) -> bool {
        self.output.is_empty()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        if std::mem::take(&mut self.owes_record) {
            checkpoint.put_record(self.state, Self::DONE, &true)
        } else {
            Ok(())
        }
    }

    fn request_catch_up(&mut self, ticket: u64) {
        self.ticket = ticket;
    }

    fn caught_up(&self) -> u64 {
        self.ticket
    }
}
