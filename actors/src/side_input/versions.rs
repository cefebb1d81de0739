//! The versions that a flow reads: how they get on its barriers and into its checkpoints.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use metrics::Counter;

use super::{SideInput, SideInputCache, Snapshot, Token};
use crate::Result;
use crate::metrics::{Metrics, SIDE_INPUT_READS, SIDE_INPUT_VERSIONS};
use crate::state::{Checkpoint, StateTableId, Store, record};

/// The records of versions are in the flow's ledger.
const RECORDS: &[u8] = b"side input/";

/// A side input of a flow.
#[derive(Clone)]
pub struct SideInputSpec {
    /// Names it in the flow's checkpoint.
    pub id: String,
    /// The table's name, for metrics.
    pub table: String,
    /// Whether reads go through the cache.
    pub is_cached: bool,
    /// Gives its versions.
    pub input: Arc<dyn SideInput>,
}

/// One side input's version in an epoch.
#[derive(Clone)]
pub struct Version {
    pub(crate) token: Token,
    pub(crate) snapshot: Arc<dyn Snapshot>,
    pub(crate) cache: Arc<SideInputCache>,
    pub(crate) is_cached: bool,
    pub(crate) reads: Counter,
}

/// The versions of all a flow's side inputs. A clone shares them.
#[derive(Clone, Default)]
pub struct Versions {
    /// They hold all the [changes](Freshness::changes) up to this count.
    pub stamp: u64,
    pub(crate) items: Arc<[Version]>,
}

impl fmt::Debug for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.items.iter().map(|version| &version.token)).finish()
    }
}

/// Tells a source which barrier it must wait for, so that its rows meet every change that came before them.
#[derive(Clone, Default)]
pub struct Freshness(Arc<[Arc<dyn SideInput>]>);

impl Freshness {
    /// The least [stamp](Versions::stamp) of versions that are as new as the side inputs are now.
    pub fn changes(&self) -> u64 {
        self.0.iter().map(|input| input.changes() + 1).sum()
    }
}

/// The versions from which `flow` would go on after a crash, each with its side input's id.
pub fn committed_versions(store: &Store, flow: u32) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    record::list(store, StateTableId::ledger(flow), RECORDS)
}

/// The side inputs of one run of a flow.
pub(crate) struct Attached {
    flow: u32,
    specs: Vec<SideInputSpec>,
    pub(crate) freshness: Freshness,
    pub(crate) current: Versions,
    /// What the ledger holds once all injected epochs are committed.
    recorded: Vec<(Vec<u8>, Vec<u8>)>,
    /// The first versions, whose rejects go with the first barrier.
    first: Option<Versions>,
    switches: Vec<Counter>,
}

impl Attached {
    /// Waits for the first version of each.
    pub(crate) fn open(
        flow: u32,
        specs: Vec<SideInputSpec>,
        (store, cache, metrics): (&Store, &Arc<SideInputCache>, &Metrics),
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Self> {
        // A flow that is replaced may read other columns under the same ids.
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let transform: Arc<str> = format!("{flow}/{}", RUNS.fetch_add(1, Relaxed)).into();
        let recorded = committed_versions(store, flow)?;
        let (mut items, mut switches) = (Vec::new(), Vec::new());
        for spec in &specs {
            let checkpointed = recorded.iter().find(|(id, _)| id == spec.id.as_bytes());
            let snapshot = spec.input.open(checkpointed.map(|(_, version)| &version[..]), is_cancelled)?;
            let metrics = metrics.labelled("table", &spec.table);
            switches.push(metrics.counter(SIDE_INPUT_VERSIONS));
            items.push(Version {
                token: Token {
                    transform: Arc::clone(&transform),
                    side_input: spec.id.as_str().into(),
                    version: snapshot.version().into(),
                },
                snapshot,
                cache: Arc::clone(cache),
                is_cached: spec.is_cached,
                reads: metrics.counter(SIDE_INPUT_READS),
            });
        }
        let freshness = Freshness(specs.iter().map(|spec| Arc::clone(&spec.input)).collect());
        let mut current = Versions { stamp: freshness.changes(), items: items.into() };
        for (spec, version) in specs.iter().zip(&*current.items) {
            if spec.input.newest()?.version() != version.snapshot.version() {
                current.stamp = 0;
            }
        }
        Ok(Self { flow, specs, freshness, first: Some(current.clone()), current, recorded, switches })
    }

    /// The versions for the epoch after a barrier. They commit with the `checkpoint` of the epoch that it ends.
    pub(crate) fn next(&mut self, checkpoint: &mut Checkpoint) -> Result<Versions> {
        if let Some(first) = self.first.take() {
            self.record(&first, checkpoint)?;
        }
        let stamp = self.freshness.changes();
        let renew = |(spec, old): (&SideInputSpec, &Version)| {
            let snapshot = spec.input.newest()?;
            let token = Token { version: snapshot.version().into(), ..old.token.clone() };
            Ok(Version { token, snapshot, ..old.clone() })
        };
        let items = self.specs.iter().zip(&*self.current.items).map(renew).collect::<Result<_>>()?;
        let versions = Versions { stamp, items };
        self.record(&versions, checkpoint)?;
        // Until the write, a crash would go back to the versions that the store names.
        checkpoint
            .pins
            .push(Box::new([std::mem::replace(&mut self.current, versions.clone()), versions.clone()]));
        Ok(versions)
    }

    fn record(&mut self, versions: &Versions, checkpoint: &mut Checkpoint) -> Result<()> {
        let key = |id: &[u8]| [RECORDS, id].concat();
        let mut before = std::mem::take(&mut self.recorded);
        for (version, switches) in versions.items.iter().zip(&self.switches) {
            let now = (version.token.side_input.as_bytes().to_vec(), version.token.version.to_vec());
            if !before.contains(&now) {
                checkpoint.put_record(StateTableId::ledger(self.flow), &key(&now.0), &now.1)?;
                version.snapshot.rejects().iter_mut().for_each(|rejects| checkpoint.rejects.absorb(rejects));
                switches.increment(1);
            }
            before.retain(|(id, _)| *id != now.0);
            self.recorded.push(now);
        }
        before.iter().for_each(|(id, _)| checkpoint.delete_record(StateTableId::ledger(self.flow), &key(id)));
        Ok(())
    }
}
