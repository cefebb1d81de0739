//! A stored table's write-ahead log on a server, which lets its rows outlive the local disk.
//!
//! A write puts an **entry** in a local queue, together with its rows. Entries are **shipped** from there, and a durable write
//! waits for that. Before it ships anything, a writer reads the server's log from where it left off. An entry there that is in
//! the queue was shipped just before a crash. Any other is one that this state lacks, and is replayed.
//!
//! An entry is its format, a JSON [`Header`], a line break, and encoded rows, each after its length as a little-endian `u32`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::message::{Chunk, Epoch};
use tidegate_actors::state::shared::{SharedTable, Transaction};
use tidegate_actors::state::{StateTableId, Store, Write, record};
use tidegate_actors::{Error, Result, catch_panic};

use super::stored::StoredTable;
use super::{Access, Engine};
use crate::catalog::TableInfo;
use crate::connector::Connector;
use crate::connector::remote::{LogWriter, RemoteLog};
use crate::ticker::Ticker;

const FORMAT: u8 = 1;
/// A record of the table: the id of the last entry that it holds.
const APPLIED: &[u8] = b"wal";
/// How often entries that nobody waits for are shipped.
const SHIP_INTERVAL: Duration = Duration::from_millis(500);
const MAX_SHIPMENT_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    /// Random.
    nonce: u64,
    /// The table's types and key.
    layout: String,
    producer: Option<(String, u64)>,
    /// How many of the rows, from the first, are old ones that it deletes, or that the others replace.
    replaced: usize,
}

fn parse(entry: &[u8]) -> Result<(Header, Vec<&[u8]>)> {
    let parts = || {
        let [FORMAT, entry @ ..] = entry else { return None };
        let (header, mut rest) = entry.split_at(memchr::memchr(b'\n', entry)? + 1);
        let mut rows = Vec::new();
        while let Some((length, after)) = rest.split_first_chunk() {
            rest = after;
            rows.push(rest.split_off(..u32::from_le_bytes(*length) as usize)?);
        }
        let header: Header = serde_json::from_slice(header).ok()?;
        [0, rows.len(), rows.len() / 2].contains(&header.replaced).then_some((header, rows))
    };
    parts().ok_or_else(|| {
        Error::Corrupt(format!("a log entry is not in format {FORMAT}; use the Tidegate that wrote it"))
    })
}

/// The id of the last entry of its log that a table holds.
pub(super) fn applied_entry_id(table: &SharedTable) -> Result<Option<i64>> {
    record::get(&table.store, table.id, APPLIED)
}

/// Its records are a table's entries, by their epochs.
fn queue_of(table: u32) -> StateTableId {
    StateTableId { owner: table, number: 1 }
}

/// Visits the entries of a `queue` after `epoch`, until `visit` returns false.
fn queued(
    store: &Store,
    queue: StateTableId,
    epoch: Epoch,
    mut visit: impl FnMut(Epoch, &[u8]) -> Result<bool>,
) -> Result<()> {
    record::scan_bytes(store, queue, &(epoch.0 + 1).to_be_bytes(), |key, entry| {
        visit(
            Epoch(
                key.try_into()
                    .map(u64::from_be_bytes)
                    .map_err(|_| Error::Corrupt("an entry has no epoch".to_owned()))?,
            ),
            entry,
        )
    })
}

/// The epoch of a table's last queued entry. A write that changed no row has left it nowhere else.
pub(super) fn last_queued(store: &Store, table: u32) -> Result<Epoch> {
    let mut last = Epoch::default();
    queued(store, queue_of(table), last, |epoch, _| {
        last = epoch;
        Ok(true)
    })?;
    Ok(last)
}

struct Shipper {
    remote: Arc<dyn RemoteLog>,
    writer: Option<Box<dyn LogWriter>>,
    /// The queue holds nothing up to here.
    shipped: Epoch,
    /// The last attempt's, and when that ended.
    failure: Option<(Error, Instant)>,
}

pub(super) struct Wal {
    base_dir: PathBuf,
    layout: String,
    queue: StateTableId,
    /// As the catalog had it at the start.
    pruned_entry_id: Option<i64>,
    shipper: Mutex<Shipper>,
    /// Until the log has been replayed, why it has not.
    unreplayed: Mutex<Option<Error>>,
}

impl Wal {
    /// Fails unless the table has all that the log held at the start.
    pub(super) fn check_replayed(&self) -> Result<()> {
        self.unreplayed.lock().clone().map_or(Ok(()), Err)
    }
}

impl StoredTable {
    /// Queues an entry with a write that adds `rows` or, if there are `replaced` ones, replaces or deletes those.
    pub(super) fn log(
        &self,
        transaction: &mut Transaction<'_>,
        (replaced, rows): (Option<&Chunk>, Option<&Chunk>),
        producer: Option<(&str, u64)>,
    ) -> Result<()> {
        let Some(wal) = self.channel.wal.get() else { return Ok(()) };
        wal.check_replayed()?;
        let header = Header {
            nonce: fastrand::u64(..),
            layout: wal.layout.clone(),
            producer: producer.map(|(name, sequence)| (name.to_owned(), sequence)),
            replaced: replaced.map_or(0, Chunk::len),
        };
        let mut entry = vec![FORMAT];
        serde_json::to_writer(&mut entry, &header).map_err(|cause| Error::Internal(cause.to_string()))?;
        entry.push(b'\n');
        for chunk in replaced.into_iter().chain(rows) {
            for row in self.values.encode(chunk.columns(), chunk.len())?.iter().flatten() {
                entry.extend((row.len() as u32).to_le_bytes());
                entry.extend_from_slice(row);
            }
        }
        transaction.add(record::put_bytes(wal.queue, &transaction.epoch().0.to_be_bytes(), &entry));
        Ok(())
    }

    /// Takes the entries of some `epochs` off the queue, as the server has them up to `id`.
    fn dequeue(&self, wal: &Wal, epochs: &[Epoch], id: i64) -> Result<()> {
        let deletes = epochs.iter().map(|epoch| record::delete(wal.queue, &epoch.0.to_be_bytes()));
        let writes: Vec<Write> = deletes.chain([record::put(self.shared.id, APPLIED, &id)?]).collect();
        self.unless_dropped(|| self.shared.store.write_unsynced(&writes))
    }

    fn replay(&self, wal: &Wal, header: &Header, rows: &[&[u8]], id: i64) -> Result<()> {
        if header.layout != wal.layout {
            return Err(Error::Input(format!(
                "its log holds the rows of a table {}, and it is {}. Restore that definition, or name another 'wal.topic'",
                header.layout, wal.layout
            )));
        }
        let decode = |rows: &[&[u8]]| Chunk::new(self.values.decode(rows.iter().copied())?, rows.len());
        let (replaced, rows) = rows.split_at(header.replaced);
        let note = |transaction: &mut Transaction<'_>| {
            self.is_new(
                transaction,
                header.producer.as_ref().map(|(name, sequence)| (&name[..], *sequence)),
            )?;
            transaction.put_record(self.shared.id, APPLIED, &id)
        };
        match (replaced.is_empty(), decode(rows)?) {
            (true, rows) => self.apply(&rows, true, |transaction| note(transaction).map(|()| true)),
            (false, rows) => {
                self.replace_and(&decode(replaced)?, Some(&rows).filter(|rows| !rows.is_empty()), note)
            }
        }
        .map(drop)
    }

    /// Becomes the log's writer, and reads what this state does not know of it.
    fn take_over(&self, wal: &Wal, shipper: &Shipper) -> Result<Box<dyn LogWriter>> {
        let (mut own, mut replayed, may_replay) = (HashMap::new(), 0, wal.check_replayed().is_err());
        queued(&self.shared.store, wal.queue, shipper.shipped, |epoch, entry| {
            parse(entry).map(|(header, _)| own.insert(header.nonce, epoch)).map(|_| true)
        })?;
        let from = applied_entry_id(&self.shared)?.max(wal.pruned_entry_id).map_or(0, |last| last + 1);
        let writer = shipper.remote.open(&wal.base_dir, from, &mut |entry, id| {
            let (header, rows) = parse(entry)?;
            match own.remove(&header.nonce) {
                Some(epoch) => self.dequeue(wal, &[epoch], id),
                None if may_replay => self.replay(wal, &header, &rows, id).map(|()| replayed += 1),
                None => Err(Error::Input("another process writes to its log. Stop one of the two; this one replays the other's writes at its next start".to_owned())),
            }
        })?;
        if replayed > 0 {
            tracing::info!(
                "table `{}` replayed {replayed} writes from the topic `{}`",
                self.name,
                shipper.remote.topic()
            );
        }
        *wal.unreplayed.lock() = None;
        Ok(writer)
    }

    fn ship_up_to(&self, wal: &Wal, shipper: &mut Shipper, last: Epoch) -> Result<()> {
        let mut writer = shipper.writer.take().map_or_else(|| self.take_over(wal, shipper), Ok)?;
        while shipper.shipped < last {
            let (mut epochs, mut entries, mut bytes) = (Vec::new(), Vec::new(), 0);
            queued(&self.shared.store, wal.queue, shipper.shipped, |epoch, entry| {
                epochs.push(epoch);
                entries.push(entry.to_vec());
                bytes += entry.len();
                Ok(bytes < MAX_SHIPMENT_BYTES)
            })?;
            if !entries.is_empty() {
                self.dequeue(wal, &epochs, writer.append(&entries)?)?;
            }
            shipper.shipped = epochs.pop().unwrap_or(last);
        }
        shipper.writer = Some(writer);
        Ok(())
    }

    /// Ships what is queued, if anything is.
    pub(super) fn ship_at_close(&self) -> Result<()> {
        if last_queued(&self.shared.store, self.shared.id.owner)? == Epoch::default() {
            Ok(())
        } else {
            self.ship()
        }
    }

    /// Waits until the server has all that was written, if the table has a log. Callers that wait together share one transaction.
    pub(super) fn ship(&self) -> Result<()> {
        let Some(wal) = self.channel.wal.get() else { return Ok(()) };
        let (called, last) = (Instant::now(), self.unless_dropped(|| Ok(self.epochs.last()))?);
        let shipper = &mut *wal.shipper.lock();
        // To try again would shut out the other writer, or fail as the attempt that the caller waited for did.
        if let Some((error, _)) =
            shipper.failure.as_ref().filter(|(error, ended)| !error.is_transient() || *ended > called)
        {
            wal.unreplayed.lock().iter_mut().for_each(|why| *why = error.clone());
            return Err(error.clone());
        }
        let about = |why| format!("table `{}`: {why}", self.name);
        let shipped = catch_panic(|| self.ship_up_to(wal, shipper, last)).map_err(|error| match error {
            Error::Input(why) => Error::Input(about(why)),
            Error::Unavailable(why) if wal.check_replayed().is_err() => {
                Error::Unavailable(about(format!("it cannot be used until its log is read, and {why}")))
            }
            Error::Unavailable(why) => Error::Unavailable(about(format!(
                "its last writes are only on the local disk so far, since {why}"
            ))),
            error => error,
        });
        shipper.failure = shipped.clone().err().map(|error| (error, Instant::now()));
        if let (Some(why), Err(error)) = (&mut *wal.unreplayed.lock(), &shipped) {
            *why = error.clone();
        }
        shipped
    }
}

impl Engine {
    /// The writers of the tables that have a log.
    pub(super) fn logged_tables(&self) -> Vec<Arc<StoredTable>> {
        self.tables.logged.lock().values().cloned().collect()
    }

    /// Fails for a table whose log has not been replayed.
    pub(super) fn check_replayed(&self, table: u32) -> crate::Result<()> {
        let logged = self.tables.logged.lock().get(&table).cloned();
        Ok(logged.as_ref().and_then(|table| table.channel.wal.get()).map_or(Ok(()), Wal::check_replayed)?)
    }

    /// Replays the log of a table that has one, unless that is done, and ships its writes from now on.
    pub(super) fn attach_log(&self, table: &TableInfo) -> crate::Result<()> {
        // In a test, no server is written.
        if !table.options.contains_key("wal.topic")
            || self.config.access != Access::Owner
            || self.config.instruments.is_some()
        {
            return Ok(());
        }
        let (connector, stored) = (Connector::of(table)?, Arc::new(self.tables.stored(table)?));
        let Some(remote) = connector.wal.clone() else { return Ok(()) };
        connector.check_paths(&self.config.base_dir)?;
        let pruned_entry_id = self.catalog.topics.pruned_entry_id(remote.topic())?;
        let types = Vec::from_iter(table.physical_columns().iter().map(|column| column.sql_type.to_string()));
        let shipper = || Shipper {
            remote: Arc::clone(&remote),
            writer: None,
            shipped: Epoch::default(),
            failure: None,
        };
        let wal = stored.channel.wal.get_or_init(|| Wal {
            base_dir: self.config.base_dir.to_path_buf(),
            layout: format!("({}) with the key {:?}", types.join(", "), table.physical_key()),
            queue: queue_of(table.id),
            pruned_entry_id,
            shipper: Mutex::new(shipper()),
            unreplayed: Mutex::new(Some(Error::Unavailable(format!(
                "table `{}` cannot be used until its log is read",
                table.label()
            )))),
        });
        let failure = connector.check_variables().err().map(|error| (error.into_runtime(), Instant::now()));
        *wal.shipper.lock() = Shipper { failure, ..shipper() };
        self.tables.logged.lock().insert(table.id, Arc::clone(&stored));
        let shipped = stored.ship();
        let watcher = &mut self.watchers.lock().logs;
        if watcher.is_none() {
            let (logged, mut told) =
                (Arc::clone(&self.tables.logged), shipped.clone().err().map(|error| error.to_string()));
            let tick = move || {
                let tables = Vec::from_iter(logged.lock().values().cloned());
                let mut failures = Vec::from_iter(tables.iter().filter_map(|table| table.ship().err()));
                let failure = failures.pop().map(|error| error.to_string());
                failure.iter().filter(|_| told.is_none()).for_each(|failure| tracing::warn!("{failure}"));
                told = failure;
                Ok(SHIP_INTERVAL)
            };
            *watcher = Some(Ticker::start("tidegate-wal", tick)?);
        }
        Ok(shipped?)
    }

    /// Attaches every table's log. One that cannot be read must not keep its table's options from being corrected.
    pub(super) fn attach_logs(&self) -> crate::Result<()> {
        for (_, table) in self.catalog.topics.all()?.into_iter().filter(|_| self.cluster().is_none()) {
            self.attach_log(&self.catalog.tables.get(table)?)
                .unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(())
    }

    /// Removes the entries up to `last` from a table's log, once something else holds them.
    pub(super) fn prune_log(&self, table: &StoredTable, last: i64) -> crate::Result<()> {
        let Some(wal) = table.channel.wal.get() else { return Ok(()) };
        let remote = Arc::clone(&wal.shipper.lock().remote);
        self.catalog.change(|transaction| self.catalog.topics.prune(transaction, remote.topic(), last))?;
        Ok(remote.prune(&wal.base_dir, last)?)
    }
}
