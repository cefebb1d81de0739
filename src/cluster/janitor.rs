//! Removes what is no longer needed. Each node prunes behind its own partitions, and the leader removes what belongs to nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tidegate_actors::IoContext;

use super::{Complaint, Context, group};
use crate::connector::kafka::cluster::Consumer;
use crate::error::Result;
use crate::storage::objects;

const TICK: Duration = Duration::from_secs(2);
/// A sweep lists every topic and every object. After a drop there are two, for what a slow node has written meanwhile.
const SECOND_SWEEP: Duration = Duration::from_secs(30);
const ROUTINE_SWEEP: Duration = Duration::from_secs(3600);

pub(super) struct Janitor {
    context: Arc<Context>,
    consumer: Arc<Consumer>,
    /// The nodes that the last look did not find in the group. One that has just started is not in it yet.
    absent: BTreeSet<u32>,
    /// The flows and indexes at the last tick.
    known: BTreeSet<u32>,
    sweeps: Vec<Instant>,
    complaints: [Complaint; 4],
}

impl Janitor {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let (absent, known, complaints) = Default::default();
        Ok(Self {
            consumer: context.kafka.consumer(&[])?,
            context,
            absent,
            known,
            sweeps: vec![Instant::now()],
            complaints,
        })
    }

    /// Returns the time until the next.
    pub(super) fn tick(&mut self) -> Duration {
        type Chore = (&'static str, fn(&mut Janitor) -> Result<()>);
        let chores: [Chore; 4] = [
            ("the internal topics were not pruned", Self::prune),
            ("old copies of index files were not removed", |janitor| {
                janitor.context.engine.indexes.remove_old_copies()
            }),
            ("the list of nodes is not up to date", Self::forget_dead_nodes),
            ("the topics and snapshots of dropped flows were not removed", Self::sweep_if_due),
        ];
        for (place, (what, chore)) in chores.into_iter().enumerate() {
            if !self.context.is_stopping.load(SeqCst) {
                let outcome = chore(self);
                self.complaints[place].about(what, outcome);
            }
        }
        TICK
    }

    fn prune(&mut self) -> Result<()> {
        let (context, mut offsets) = (&self.context, BTreeMap::new());
        let taken = std::mem::take(&mut *context.prunable.lock());
        for (id, offset) in taken {
            offsets.extend(context.catalog.topics.has(&id.0)?.then_some((id, offset)));
        }
        let pruned = if offsets.is_empty() { Ok(()) } else { context.kafka.delete_before(&offsets) };
        Ok(pruned
            .inspect_err(|_| offsets.into_iter().for_each(|(id, offset)| context.may_prune(id, offset)))?)
    }

    fn forget_dead_nodes(&mut self) -> Result<()> {
        let (Context { catalog, kafka, info, is_leader, engine, .. }, before) =
            (&*self.context, std::mem::take(&mut self.absent));
        if !is_leader.load(SeqCst) {
            return Ok(());
        }
        let members = group::members(kafka, &self.consumer, info)?;
        // A list without this node is of a group that is forming anew.
        if members.contains(&engine.node) {
            self.absent = catalog
                .nodes
                .all()?
                .into_iter()
                .map(|(id, _)| id)
                .filter(|id| !members.contains(id))
                .collect();
        }
        self.absent.intersection(&before).try_for_each(|&node| {
            catalog.update(|transaction| {
                catalog.nodes.drop(transaction, node);
                Ok(())
            })
        })
    }

    fn ids(&self) -> Result<BTreeSet<u32>> {
        let catalog = &self.context.catalog;
        Ok(catalog
            .writers()?
            .iter()
            .map(|(_, flow)| flow.id)
            .chain(catalog.indexes.all()?.iter().map(|head| head.id))
            .collect())
    }

    fn sweep_if_due(&mut self) -> Result<()> {
        let (now, ids) = (Instant::now(), self.ids()?);
        if !self.known.is_subset(&ids) {
            self.sweeps = vec![now + SECOND_SWEEP, now];
        }
        self.known = ids;
        if self.context.is_leader.load(SeqCst) && self.sweeps.last().is_none_or(|&due| due <= now) {
            self.sweep()?;
            self.sweeps.pop();
            self.sweeps.extend(self.sweeps.is_empty().then(|| now + ROUTINE_SWEEP));
        }
        Ok(())
    }

    /// A flow or an index is in the catalog before it has a topic or an object. So the catalog is read after each listing.
    fn sweep(&self) -> Result<()> {
        let Context { catalog, kafka, info, .. } = &*self.context;
        let topics =
            BTreeSet::from_iter(kafka.partitions(&*self.consumer, None)?.into_iter().map(|(topic, _)| topic));
        catalog.refresh()?;
        let mut orphans = Vec::new();
        for topic in
            topics.iter().filter(|topic| topic.starts_with(&info.prefix()) && **topic != group::name_of(info))
        {
            orphans.extend((!catalog.topics.has(topic)?).then_some(topic.as_str()));
        }
        if !orphans.is_empty() {
            kafka.delete_topics(&self.consumer, &orphans)?;
        }
        [info.snapshots(), info.indexes()].iter().try_for_each(|folder| self.sweep_objects(folder))
    }

    fn sweep_objects(&self, folder: &Path) -> Result<()> {
        let names = objects::list(folder).during("list", folder)?.into_iter().map(|(name, _)| name);
        let ids = self.context.catalog.refresh().and_then(|()| self.ids())?;
        let is_orphan = |name: &String| {
            name.split('/').next().and_then(|id| id.parse().ok()).is_some_and(|id| !ids.contains(&id))
        };
        Ok(objects::remove(folder, names.filter(is_orphan)).during("remove from", folder)?)
    }
}
