//! Sinks that keep no state.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::Operator;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::waker::Waker;
use tidegate_actors::{Error, IoContext, Result};
use tokio::sync::mpsc;

use crate::format::{RowWriter, Style};

/// Discards every row.
pub(crate) struct Blackhole;

impl Operator for Blackhole {
    fn on_chunk(&mut self, _: Chunk, _: &mut Rejects) -> Result<()> {
        Ok(())
    }
}

/// Prints each change at once, so a restart prints again what was not committed.
pub(crate) struct PrintSink {
    rows: RowWriter,
    identifier: Option<String>,
}

impl PrintSink {
    pub(crate) fn new(columns: Vec<String>, identifier: Option<String>) -> Self {
        Self { rows: RowWriter::new(Style::Print, columns), identifier }
    }
}

impl Operator for PrintSink {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let mut text = Vec::new();
        match &self.identifier {
            Some(identifier) => self
                .rows
                .lines(&chunk)?
                .iter()
                .for_each(|line| text.extend(format!("{identifier}> {line}\n").bytes())),
            None => self.rows.write(&chunk, &mut text)?,
        }
        match std::io::stdout().write_all(&text) {
            // No retry will bring the reader back.
            Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => {
                Err(Error::Input("standard output was closed".to_owned()))
            }
            written => written.during("write to", Path::new("standard output")),
        }
    }
}

/// The sending side of the channel that carries a running query's rows to its reader.
#[derive(Clone)]
pub(crate) struct ResultChannel {
    sender: mpsc::Sender<Chunk>,
    writers: Arc<Mutex<Vec<Waker>>>,
}

impl ResultChannel {
    const CHUNKS: usize = 4;

    pub(crate) fn new() -> (Self, mpsc::Receiver<Chunk>) {
        let (sender, receiver) = mpsc::channel(Self::CHUNKS);
        (Self { sender, writers: Arc::default() }, receiver)
    }

    /// The reader calls this after taking a chunk.
    pub(crate) fn wake_writers(&self) {
        self.writers.lock().iter().for_each(Waker::wake);
    }
}

/// Hands rows to a [`ResultChannel`], and holds its actor back while that is full or unread.
pub(crate) struct ChannelSink {
    sender: mpsc::Sender<Chunk>,
    unsent: Option<Chunk>,
}

impl ChannelSink {
    pub(crate) fn new(channel: &ResultChannel, waker: &Waker) -> Self {
        channel.writers.lock().push(waker.clone());
        Self { sender: channel.sender.clone(), unsent: None }
    }
}

impl Operator for ChannelSink {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.unsent = Some(chunk);
        Ok(())
    }

    fn is_ready(&mut self) -> bool {
        self.unsent = self
            .unsent
            .take()
            .and_then(|chunk| self.sender.try_send(chunk).err())
            .map(|refused| refused.into_inner());
        self.unsent.is_none()
    }
}
