//! Delivers a flow's committed records to [a server](crate::connector::remote), each epoch exactly once.
//!
//! The flow keeps its own copy of the last mark, which is written after the server's commit. So at the next connection the
//! server's mark is that one, or a later one that is still in the log. Any other was made by a state that this one does not continue.

use std::path::PathBuf;
use std::sync::Arc;

use metrics::Counter;
use parking_lot::Mutex;
use tidegate_actors::message::{Epoch, EventTime};
use tidegate_actors::metrics::SINK_TRANSACTIONS;
use tidegate_actors::operator::Audience;
use tidegate_actors::state::shared::{Keep, Position, SharedTable, Trimmer};
use tidegate_actors::state::{RowCodec, record};
use tidegate_actors::{Error, Result};

use super::Engine;
use crate::catalog::{FlowInfo, TableInfo};
use crate::connector::Connector;
use crate::connector::remote::{Connection, Mark, Remote, Sender};

const DELIVERED: &[u8] = b"delivered";
/// How many records go to the server at once.
const BATCH_ROWS: usize = 4096;

#[derive(Default)]
struct State {
    connection: Option<Box<dyn Connection>>,
    /// Whether readers may not see the last commit yet.
    is_unshown: bool,
    trimmer: Trimmer,
}

pub(super) struct Outbox {
    pub(super) log: SharedTable,
    remote: Arc<dyn Remote>,
    table: String,
    sender: Sender,
    base_dir: PathBuf,
    codec: RowCodec,
    transactions: Counter,
    state: Mutex<State>,
}

impl Engine {
    pub(super) fn outbox(
        &self,
        flow: &FlowInfo,
        sink: &TableInfo,
        remote: &Arc<dyn Remote>,
    ) -> Result<Outbox> {
        let allowed =
            crate::connector::Connector::of(sink).and_then(|sink| sink.check_paths(&self.config.base_dir));
        allowed.map_err(crate::Error::into_runtime)?;
        Ok(Outbox {
            log: self.sink_log(flow),
            remote: Arc::clone(remote),
            table: sink.label(),
            sender: Sender { token: flow.token.clone(), name: flow.label() },
            base_dir: self.config.base_dir.to_path_buf(),
            codec: RowCodec::for_values(&remote.record_types())?,
            transactions: self.metrics.labelled("flow", &flow.label()).counter(SINK_TRANSACTIONS),
            state: Mutex::default(),
        })
    }

    /// Delivers what a flow that has stopped has left for a server, if it has left anything.
    pub(super) fn release_outbox(&self, flow: &FlowInfo, sink: &TableInfo) -> crate::Result<()> {
        let connector = Connector::of(sink)?;
        let Some(remote) = connector.remote() else { return Ok(()) };
        let outbox = self.outbox(flow, sink, remote)?;
        let (done, head) =
            (outbox.delivered()?.map(|mark| mark.epoch).unwrap_or_default(), outbox.log.head()?);
        if head <= done {
            return Ok(());
        }
        connector.check_variables()?;
        // A connection may block on a runtime of its own, which the caller's thread may not.
        let delivered = std::thread::scope(|scope| scope.spawn(move || outbox.on_commit(head, true)).join());
        Ok(delivered.unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))?)
    }
}

impl Outbox {
    fn delivered(&self) -> Result<Option<Mark>> {
        record::get(&self.log.store, self.log.id, DELIVERED)
    }

    /// The mark of the last epoch in the log that is after `after` and no later than `last`.
    fn mark(&self, after: Epoch, last: Epoch) -> Result<Option<Mark>> {
        Ok(self.log.last_sealed(after, last)?.map(|(epoch, sealed)| Mark { epoch, sealed }))
    }

    fn remember(&self, mark: Mark, trimmer: &mut Trimmer) -> Result<()> {
        self.log.store.write_unsynced(&[record::put(self.log.id, DELIVERED, &mark)?])?;
        trimmer.trim(&self.log, Keep { after: mark.epoch, since: EventTime::END, bytes: 0 })
    }

    fn connect(&self, trimmer: &mut Trimmer) -> Result<Box<dyn Connection>> {
        let ((connection, theirs), ours) =
            (self.remote.connect(&self.base_dir, &self.sender)?, self.delivered()?);
        let (table, flow, done) =
            (&self.table, &self.sender.name, ours.map(|mark| mark.epoch).unwrap_or_default());
        match theirs {
            _ if theirs == ours || !self.remote.is_exact() => {}
            Some(mark) if self.mark(done, mark.epoch)? == theirs => self.remember(mark, trimmer)?,
            Some(mark) if mark.epoch >= done => {
                return Err(Error::Input(format!(
                    "table `{table}` has this flow's rows up to epoch {}, from a later state than this one, so going on would write rows twice. \
                     Use that state or, to go on all the same, {}",
                    mark.epoch.0,
                    self.remote.how_to_overrule(&self.sender)
                )));
            }
            _ => tracing::warn!(
                "table `{table}` has no record that flow `{flow}` delivered epoch {}, as if it was moved or restored. It gets only later rows",
                done.0
            ),
        }
        Ok(connection)
    }
}

impl Audience for Outbox {
    fn on_commit(&self, epoch: Epoch, flush: bool) -> Result<()> {
        let state = &mut *self.state.lock();
        let mut connection = state.connection.take().map_or_else(|| self.connect(&mut state.trimmer), Ok)?;
        let mut last = self.delivered()?;
        let done = last.map(|mark| mark.epoch).unwrap_or_default();
        if let Some(mark) = self.mark(done, epoch)? {
            connection.begin(mark)?;
            let mut position = Position::after(done);
            while position.whole_epoch() < Some(mark.epoch) {
                connection.write(&self.log.read(&mut position, BATCH_ROWS, 1)?.decode(&self.codec)?)?;
            }
            connection.commit(mark)?;
            self.transactions.increment(1);
            self.remember(mark, &mut state.trimmer)?;
            (last, state.is_unshown) = (Some(mark), true);
        }
        if let Some(mark) = last.filter(|_| flush && std::mem::take(&mut state.is_unshown)) {
            connection.wait_until_shown(mark)?;
        }
        state.connection = Some(connection);
        Ok(())
    }

    fn catches_up(&self) -> bool {
        true
    }

    fn is_slow(&self) -> bool {
        true
    }
}
