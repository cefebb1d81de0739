//! A stored table or a materialized view as a side input. Each commit is a version, read from a snapshot of the store.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use arrow::datatypes::DataType;
use hashbrown::HashSet;
use parking_lot::Mutex;
use tidegate_actors::Result;
use tidegate_actors::message::Chunk;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::side_input::{Rows, SideInput, Snapshot};
use tidegate_actors::state::RowCodec;
use tidegate_actors::state::shared::{Keeping, Piece, PinnedTable, SharedTable};

use super::held::Held;
use super::{Gathering, Shape, SideInputs, finished};
use crate::connector::decoded_rows;

const BATCH_ROWS: usize = 4096;

impl Shape {
    /// Whether its table keeps rows by a primary key that lookups give whole.
    pub(crate) fn has_primary_key(&self) -> bool {
        let key = self.table.physical_key();
        (matches!(self.table.keeping, Some(Keeping::Keyed | Keeping::Direct))
            || self.connector.is_mirrored(&self.table))
            && !key.is_empty()
            && self.key_width(&key) == key.len()
    }
}

struct Reading {
    shared: Arc<SideInputs>,
    shape: Arc<Shape>,
    types: Vec<DataType>,
    rows: RowCodec,
    /// The columns of the primary key, if lookups go by it.
    key: Option<(Vec<usize>, RowCodec)>,
}

pub(crate) struct StoredSideInput {
    reading: Arc<Reading>,
    table: SharedTable,
    commits: Arc<AtomicU64>,
    last: Mutex<Weak<Version>>,
}

impl StoredSideInput {
    /// `commits` grows after each commit to `table`.
    pub(crate) fn new(
        shared: &Arc<SideInputs>,
        shape: &Arc<Shape>,
        table: SharedTable,
        commits: Arc<AtomicU64>,
    ) -> Result<Self> {
        let (types, key) = (shape.table.physical_types(), shape.table.physical_key());
        let codec = RowCodec::for_keys(&Vec::from_iter(key.iter().map(|&column| types[column].clone())))?;
        let reading = Reading {
            shared: Arc::clone(shared),
            shape: Arc::clone(shape),
            rows: RowCodec::for_values(&types)?,
            types,
            key: shape.has_primary_key().then_some((key, codec)),
        };
        Ok(Self { reading: Arc::new(reading), table, commits, last: Mutex::default() })
    }
}

impl SideInput for StoredSideInput {
    /// The store keeps no older version over a restart.
    fn open(&self, _: Option<&[u8]>, _: &dyn Fn() -> bool) -> Result<Arc<dyn Snapshot>> {
        self.newest()
    }

    fn newest(&self) -> Result<Arc<dyn Snapshot>> {
        let (mut last, table) = (self.last.lock(), self.table.pin()?);
        let name = format!("table/{}/{}/{}", self.table.id.owner, table.head.0, table.forgets);
        let same = last.upgrade().filter(|last| last.name == name);
        let reading = Arc::clone(&self.reading);
        let version =
            same.unwrap_or_else(|| Arc::new(Version { name, reading, table, whole: OnceLock::new() }));
        *last = Arc::downgrade(&version);
        Ok(version)
    }

    fn changes(&self) -> u64 {
        self.commits.load(SeqCst)
    }
}

struct Version {
    name: String,
    reading: Arc<Reading>,
    table: PinnedTable,
    /// Without a key to go by, the first lookup reads every row.
    whole: OnceLock<Result<Held>>,
}

impl Version {
    fn decode(&self, piece: Piece) -> Result<Chunk> {
        let Reading { shape, rows, .. } = &*self.reading;
        let (policy, place) = (&shape.connector.source.policy, format!("`{}`", shape.table.label()));
        decoded_rows(piece.decode(rows)?, &shape.wanted, policy, move |_| place.clone())
    }

    fn load(&self) -> Result<Held> {
        let (Reading { shared, shape, .. }, mut rejects) = (&*self.reading, Rejects::new(1));
        let held = Held::load(shared, shape, &|| false, |take| {
            self.table.scan(BATCH_ROWS, |piece| take(self.decode(piece)?, &mut rejects).map(|()| true))
        });
        super::warn_of(&rejects);
        held
    }
}

impl Snapshot for Version {
    fn version(&self) -> &[u8] {
        self.name.as_bytes()
    }

    fn is_in_memory(&self) -> bool {
        self.whole.get().is_some_and(|whole| whole.as_ref().is_ok_and(Held::is_in_memory))
    }

    fn read(&self, keys: &[&[u8]]) -> Result<Vec<Rows>> {
        let Reading { shape, types, key, .. } = &*self.reading;
        let Some((columns, codec)) = key else {
            let mut rows = vec![Vec::new(); keys.len()];
            self.whole.get_or_init(|| self.load()).as_ref().map_err(Clone::clone)?.read(keys, &mut rows)?;
            return Ok(finished(rows));
        };
        let stored = codec.encode(&shape.key_values(keys, columns, types)?, keys.len())?;
        let mut gathering = Gathering::new(shape, keys);
        gathering.add(self.decode(self.table.get(stored.iter().flatten().collect::<HashSet<_>>())?)?)?;
        Ok(finished(gathering.rows))
    }
}
