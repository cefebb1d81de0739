//! One session's socket: messages of a bounded size, and waits that a cancel, a timeout or a hang-up ends.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use pgwire::error::ErrorInfo;
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::codec::{Decoder, Encoder, Framed};

use crate::error::{Error, ErrorKind};
use crate::server::Server;
use crate::server::client::stopping;

/// How many messages are read ahead while a statement waits, to see whether the client is still there.
const READ_AHEAD: usize = 8;
pub(super) const TOO_LARGE: &str = "54000";
pub(super) const PROTOCOL_VIOLATION: &str = "08P01";

/// Why a message was not answered.
pub(super) enum Fault {
    /// The statement failed, and the session goes on.
    Error(Box<ErrorInfo>),
    /// The session ends with this.
    Fatal(Box<ErrorInfo>),
    /// The client has gone.
    Gone,
}

pub(super) type Reply<T = ()> = Result<T, Fault>;

pub(super) fn report(severity: &str, code: &str, message: String) -> ErrorInfo {
    // A NUL would end the field.
    let mut report = ErrorInfo::new(severity.to_owned(), code.to_owned(), message.replace('\0', "\\0"));
    report.severity_nonlocalized = Some(severity.to_owned());
    report
}

impl Fault {
    pub(super) fn error(code: &str, message: impl Into<String>) -> Self {
        Self::Error(Box::new(report("ERROR", code, message.into())))
    }

    pub(super) fn fatal(code: &str, message: impl Into<String>) -> Self {
        Self::Fatal(Box::new(report("FATAL", code, message.into())))
    }
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => "42000",
            ErrorKind::Data => "22000",
            ErrorKind::Unavailable => "58000",
            ErrorKind::Gone => "55000",
            ErrorKind::Unreadable => "XX001",
            ErrorKind::Internal => "XX000",
        };
        Self::error(code, error.unplaced().to_string())
    }
}

/// The rest of a message's body. Each step fails where the body ends too soon.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl Fields<'_> {
    fn number<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    /// A string in UTF-8. `pgwire` would mend any other without a word.
    pub(super) fn text(&mut self) -> Option<&mut Self> {
        std::str::from_utf8(self.0.split_off(..=memchr::memchr(0, self.0)?)?).ok().map(|_| self)
    }

    /// A length and so many bytes, or -1.
    pub(super) fn value(&mut self) -> Option<&mut Self> {
        let length = i32::from_be_bytes(self.number()?);
        self.skip(if length == -1 { 0 } else { length.try_into().ok()? })
    }

    fn skip(&mut self, bytes: usize) -> Option<&mut Self> {
        self.0.split_off(..bytes).map(|_| self)
    }

    fn list(&mut self, item: impl Fn(&mut Self) -> Option<&mut Self>) -> Option<&mut Self> {
        (0..u16::from_be_bytes(self.number()?)).try_fold(self, |rest, _| item(rest))
    }

    fn fit(&mut self, kind: u8) -> Option<&mut Self> {
        match kind {
            b'Q' => self.text(),
            b'P' => self.text()?.text()?.list(|rest| rest.skip(4)),
            b'B' => {
                self.text()?.text()?.list(|rest| rest.skip(2))?.list(Self::value)?.list(|rest| rest.skip(2))
            }
            b'C' | b'D' => self.skip(1)?.text(),
            b'E' => self.text()?.skip(4),
            b'H' | b'S' | b'X' => Some(self),
            _ => None,
        }
    }
}

/// `pgwire`'s codec. It trusts the lengths within a message, and so is given only whole ones that were checked.
pub(super) struct Bounded {
    pub(super) inner: PgWireMessageServerCodec<()>,
    pub(super) max_bytes: usize,
}

impl Decoder for Bounded {
    type Item = Frontend;
    type Error = Fault;

    fn decode(&mut self, input: &mut BytesMut) -> Reply<Option<Frontend>> {
        let Some(&[kind, a, b, c, d]) = input.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let malformed = || {
            Fault::fatal(
                PROTOCOL_VIOLATION,
                format!(
                    "a message of the type {:?} is malformed, not supported, or has text that is not UTF-8",
                    kind as char
                ),
            )
        };
        if length > self.max_bytes {
            let message = format!(
                "the message has over {} bytes; split it, or raise --max-request-size",
                self.max_bytes
            );
            return Err(Fault::fatal(TOO_LARGE, message));
        } else if length < 4 {
            return Err(malformed());
        } else if input.len() <= length {
            return Ok(None);
        }
        let mut message = input.split_to(length + 1);
        Fields(&message[5..]).fit(kind).filter(|rest| rest.0.is_empty()).ok_or_else(malformed)?;
        self.inner.decode(&mut message).ok().flatten().map(Some).ok_or_else(malformed)
    }
}

impl Encoder<Backend> for Bounded {
    type Error = io::Error;

    fn encode(&mut self, message: Backend, output: &mut BytesMut) -> io::Result<()> {
        self.inner.encode(message, output)
    }
}

pub(super) struct Wire {
    server: Arc<Server>,
    socket: Framed<MaybeTls, Bounded>,
    ahead: VecDeque<Frontend>,
    cancels: watch::Receiver<()>,
    deadline: Option<Instant>,
}

fn shutdown() -> Fault {
    Fault::fatal("57P01", stopping().to_string())
}

impl Wire {
    pub(super) fn new(
        server: &Arc<Server>,
        socket: Framed<MaybeTls, Bounded>,
        cancels: watch::Receiver<()>,
    ) -> Self {
        Self { server: Arc::clone(server), socket, ahead: VecDeque::new(), cancels, deadline: None }
    }

    pub(super) async fn receive(&mut self) -> Reply<Frontend> {
        // Messages that are already here must not keep the other sessions waiting.
        tokio::task::consume_budget().await;
        if let Some(message) = self.ahead.pop_front() {
            return Ok(message);
        }
        tokio::select! {
            message = self.socket.next() => message.unwrap_or(Err(Fault::Gone)),
            () = self.server.stopping() => Err(shutdown()),
        }
    }

    /// It goes out with the next flush, or once there is much.
    pub(super) async fn send(&mut self, message: Backend) -> Reply {
        Ok(self.socket.feed(message).await?)
    }

    pub(super) async fn flush(&mut self) -> Reply {
        Ok(self.socket.flush().await?)
    }

    /// Forgets the cancels that came between statements, and starts the time of the next.
    pub(super) fn begin_statement(&mut self, timeout: Option<Duration>) {
        self.cancels.mark_unchanged();
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// Waits for `work`, and gives it up if the statement is cancelled or the session ends.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Reply<T> {
        let (mut work, deadline) = (std::pin::pin!(work), self.deadline);
        loop {
            tokio::select! {
                biased;
                _ = self.cancels.changed() => return Err(Fault::error("57014", "the statement was cancelled")),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    return Err(Fault::error("57014", "the statement took longer than the statement_timeout"));
                }
                () = self.server.stopping() => return Err(shutdown()),
                done = &mut work => return Ok(done),
                message = self.socket.next(), if self.ahead.len() < READ_AHEAD => {
                    self.ahead.push_back(message.unwrap_or(Err(Fault::Gone))?)
                }
            }
        }
    }
}
