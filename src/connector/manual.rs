//! The parts with which a test drives a job: a feed in place of each source, and a tap before each sink.
//! They outlive the engine, as a broker and a sink's reader would.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{ChangeKind, Chunk, Epoch, EventTime, SourcePolicy};
use tidegate_actors::operator::{Operator, Output};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::state::Checkpoint;
use tidegate_actors::waker::{Gate, Waker};

use super::FileTable;
use super::scan::{Cursor, Decoded, Input, Read};
use crate::catalog::TableInfo;
use crate::format::{Decoder, Format, FormatOptions, Layout, TextBlock, count_lines};

/// The feeds and taps of one job, by table id and by flow id.
#[derive(Default)]
pub(crate) struct Instruments {
    feeds: Mutex<HashMap<u32, Arc<Feed>>>,
    taps: Mutex<HashMap<u32, Arc<Tap>>>,
}

impl Instruments {
    pub(crate) fn feed(&self, table: u32) -> Arc<Feed> {
        Arc::clone(self.feeds.lock().entry(table).or_default())
    }

    /// The feed of a table that a flow reads or that rows were pushed to.
    pub(crate) fn existing_feed(&self, table: u32) -> Option<Arc<Feed>> {
        self.feeds.lock().get(&table).cloned()
    }

    pub(crate) fn tap(&self, flow: u32) -> Arc<Tap> {
        Arc::clone(self.taps.lock().entry(flow).or_default())
    }

    pub(crate) fn is_output_paused(&self) -> bool {
        self.taps.lock().values().any(|tap| tap.output.is_closed())
    }

    pub(crate) fn open_gates(&self) {
        self.feeds.lock().values().for_each(|feed| feed.barriers.open());
        self.taps.lock().values().for_each(|tap| tap.output.open());
    }
}

/// CSV lines that are all of one kind, and then perhaps a watermark.
type Entry = (Buffer, ChangeKind, Option<EventTime>);

/// All that a test has pushed to one table: one partition, which can be read again.
#[derive(Default)]
pub(crate) struct Feed {
    entries: Mutex<Vec<Entry>>,
    pub(crate) barriers: Arc<Gate>,
}

impl Feed {
    pub(crate) fn push(&self, lines: String, kind: ChangeKind, watermark: Option<EventTime>) {
        self.entries.lock().push((Buffer::from_vec(lines.into_bytes()), kind, watermark));
    }

    pub(crate) fn pushes(&self) -> usize {
        self.entries.lock().len()
    }

    /// Hands the `wanted` columns of the first `pushes` to `take`, as if they were the files of `table`.
    pub(crate) fn read(
        self: &Arc<Self>,
        pushes: usize,
        table: &FileTable,
        wanted: &[usize],
        rejects: &mut Rejects,
        mut take: impl FnMut(Chunk) -> Result<()>,
    ) -> Result<()> {
        let decoder = table.decoder(FormatOptions::plain(Format::Csv), wanted);
        let (input, mut cursor) = (ManualInput { feed: Arc::clone(self), decoder }, FeedCursor::default());
        while cursor.entry < pushes
            && let Read::Block(block) = input.read(&mut cursor)?
        {
            take(input.decode(block, rejects)?.chunk)?;
        }
        Ok(())
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FeedCursor {
    entry: usize,
    lines: u64,
    #[serde(skip)]
    listed: usize,
}

impl Cursor for FeedCursor {
    fn name(&self) -> &str {
        "pushed rows"
    }

    fn remaining(&self) -> u64 {
        self.listed.saturating_sub(self.entry) as u64
    }
}

pub(super) struct ManualInput {
    pub(super) feed: Arc<Feed>,
    pub(super) decoder: Decoder,
}

impl Input for ManualInput {
    type Cursor = FeedCursor;
    type Block = (TextBlock, ChangeKind, Option<EventTime>);

    fn list(&self, known: &mut BTreeMap<u64, FeedCursor>) -> Result<Vec<FeedCursor>> {
        let listed = self.feed.entries.lock().len();
        known.values_mut().for_each(|cursor| cursor.listed = listed);
        Ok(known.is_empty().then(|| FeedCursor { listed, ..Default::default() }).into_iter().collect())
    }

    fn listing_interval(&self) -> Option<Duration> {
        None
    }

    fn read(&self, cursor: &mut FeedCursor) -> Result<Read<Self::Block>> {
        let (text, kind, watermark) = self.feed.entries.lock()[cursor.entry].clone();
        let first_line = cursor.lines + 1;
        cursor.entry += 1;
        cursor.lines += count_lines(&text);
        let layout = Arc::new(Layout::by_position(b',', self.decoder.columns.len()));
        Ok(Read::Block((
            TextBlock { text, layout, name: cursor.name().to_owned(), first_line, offset: 0 },
            kind,
            watermark,
        )))
    }

    fn decode(&self, (block, kind, watermark): Self::Block, rejects: &mut Rejects) -> Result<Decoded> {
        let chunk = self.decoder.decode(block, rejects)?;
        let kinds = vec![kind; chunk.len()];
        Ok(Decoded { watermark, ..Decoded::of(chunk.with_kinds(kinds)) })
    }
}

/// Pushed lines as rows of `table`.
pub(crate) fn decode_lines(table: &TableInfo, lines: String) -> Result<Chunk> {
    let (columns, source) =
        (table.physical_columns(), Arc::new(SourcePolicy { name: table.label(), ..SourcePolicy::default() }));
    let layout = Arc::new(Layout::by_position(b',', columns.len()));
    let decoder = Decoder {
        options: FormatOptions::plain(Format::Csv),
        wanted: (0..columns.len()).collect(),
        columns,
        key: Vec::new(),
        is_timed: false,
        source,
    };
    decoder.decode(
        TextBlock {
            text: Buffer::from_vec(lines.into_bytes()),
            layout,
            name: "pushed rows".to_owned(),
            first_line: 1,
            offset: 0,
        },
        &mut Rejects::default(),
    )
}

/// What one flow handed to its sink.
#[derive(Default)]
pub(crate) struct Tap {
    /// By epoch, whether or not that was committed.
    pub(crate) epochs: Mutex<BTreeMap<Epoch, Vec<Chunk>>>,
    /// While it is closed, the sink takes nothing.
    pub(crate) output: Gate,
}

/// Stands in front of a sink, and copies its input to a [`Tap`].
pub(crate) struct Tapped {
    pub(crate) sink: Box<dyn Operator>,
    pub(crate) tap: Arc<Tap>,
    pub(crate) waker: Waker,
    pub(crate) seen: Vec<Chunk>,
}

impl Operator for Tapped {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        self.seen.push(chunk.clone());
        self.sink.on_chunk(chunk, rejects)
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.sink.on_watermark(watermark)
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.sink.on_barrier()
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        self.sink.next_output()
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.tap.epochs.lock().entry(barrier.epoch).or_default().append(&mut self.seen);
        self.sink.commit(barrier, checkpoint)
    }

    fn is_ready(&mut self) -> bool {
        self.tap.output.admits(&self.waker) && self.sink.is_ready()
    }
}
