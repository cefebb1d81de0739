//! `tidegate serve --cluster`: the same flows, spread over processes by Kafka.
//!
//! Each flow has a fixed number of **partitions**. Each runs the whole plan for a range of virtual nodes, and its shuffles are
//! topics. A consumer [group] says which node should have a partition, that node writes so in the catalog, and the [steward]
//! of each node runs what the catalog gives it. None of that has to be right for the output to be: a [partition] starts by
//! shutting out its last writer, and commits each epoch as one transaction of its [journal].

mod changes;
mod group;
mod janitor;
mod journal;
mod options;
mod partition;
mod restore;
mod shuffle;
mod snapshot;
mod steward;
mod views;
mod wire;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tidegate_actors::IoContext;
use tokio::sync::oneshot;

use self::group::Group;
use self::janitor::Janitor;
use self::steward::Steward;
use self::views::Peers;
use crate::catalog::{Catalog, ClusterInfo, EtcdKeyValue, NodeInfo};
use crate::connector::kafka::cluster::{Cluster as Kafka, PartitionId};
use crate::engine::{Cluster, Config, Engine, PLANNING_STACK_BYTES};
use crate::error::{Error, Result, refuse};
use crate::storage::objects;
use crate::ticker::Ticker;

pub(crate) use options::Options;
pub(crate) use views::serve_partition;

/// What the threads of a node share.
struct Context {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    info: ClusterInfo,
    kafka: Kafka,
    /// The least log after which a partition takes a snapshot.
    snapshot_bytes: u64,
    /// Held while one is taken.
    snapshotting: Mutex<()>,
    /// The offsets before which records are no longer needed, and have yet to be deleted.
    prunable: Mutex<BTreeMap<PartitionId, i64>>,
    is_leader: Arc<AtomicBool>,
    is_stopping: AtomicBool,
}

impl Context {
    fn may_prune(&self, partition: PartitionId, offset: i64) {
        self.prunable
            .lock()
            .entry(partition)
            .and_modify(|known| *known = offset.max(*known))
            .or_insert(offset);
    }
}

/// Gives each warning once, for as long as its cause lasts.
#[derive(Default)]
struct Complaint(Option<String>);

impl Complaint {
    fn about<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        let why = outcome.as_ref().err().map(Error::to_string);
        if let Some(why) = why.as_ref().filter(|_| why != self.0) {
            tracing::warn!("{what}: {why}");
        }
        self.0 = why;
        outcome.ok()
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> tidegate_actors::Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.to_owned()).stack_size(PLANNING_STACK_BYTES);
    thread.spawn(work).during("start the thread", Path::new(name))
}

/// The cluster that `options` name, which is founded if no node has done that.
fn find_or_found(catalog: &Catalog, options: &Options) -> Result<ClusterInfo> {
    let wanted = options.founded();
    // A node with a warm disk needs no store, so only a founder insists on one that works.
    let folder = Path::new(&options.snapshots);
    match objects::list(&folder.join("probe")).during("list", folder) {
        Err(error) if catalog.nodes.cluster(&wanted.name)?.is_some() => tracing::warn!("{error}"),
        probed => drop(probed?),
    }
    let info = catalog.update(|transaction| match catalog.nodes.cluster(&wanted.name)? {
        Some(info) => Ok(info),
        None => catalog.nodes.create_cluster(transaction, &wanted).map(|()| wanted.clone()),
    })?;
    if info.storage != wanted.storage {
        refuse!(
            "the cluster `{}` keeps its snapshots in {}; give that as --snapshots",
            info.name,
            info.storage
        );
    } else if options.partitions.is_some_and(|partitions| partitions != info.partitions) {
        refuse!(
            "the cluster `{}` has {} partitions for good; leave out --partitions, or start a new cluster",
            info.name,
            info.partitions
        );
    }
    Ok(info)
}

/// This process as a member. Dropping it stops its partitions at their last commits.
pub(crate) struct Node {
    context: Arc<Context>,
    steward: Option<JoinHandle<()>>,
    failure: oneshot::Receiver<Error>,
    _janitor: Ticker,
}

impl Node {
    /// Opens an engine, and joins the cluster with it. The others reach it at `address`, and it them with `password`. It blocks.
    pub(crate) fn start(
        options: &Options,
        config: Config,
        address: String,
        password: Option<String>,
    ) -> Result<Self> {
        // Nothing is founded with brokers that do not work.
        let kafka = options.kafka(&config)?;
        kafka.partitions(&*kafka.consumer(&[])?, None)?;

        let etcd = EtcdKeyValue::connect(options.etcd_client()?, options.etcd.clone(), &options.name)?;
        let (catalog, is_leader) = (Arc::new(Catalog::open(Arc::new(etcd))?), Arc::<AtomicBool>::default());
        let info = find_or_found(&catalog, options)?;
        let cluster = Cluster {
            catalog: Arc::clone(&catalog),
            info: info.clone(),
            kafka_servers: options.kafka.clone(),
            is_leader: Arc::clone(&is_leader),
            views: Arc::new(Peers::new(Arc::clone(&catalog), password)?),
        };
        let own =
            NodeInfo { address, workers: config.workers, release: env!("CARGO_PKG_VERSION").to_owned() };
        let engine = Engine::open(Config { cluster: Some(cluster), ..config })?;
        catalog.update(|transaction| catalog.nodes.put(transaction, engine.node, &own))?;
        let group = Group::join(&kafka, &info, engine.node)?;
        tracing::info!("this is node {} of the cluster `{}`", engine.node, info.name);

        let (snapshotting, prunable, is_stopping) = Default::default();
        let snapshot_bytes = options.snapshot_bytes;
        let context = Arc::new(Context {
            engine,
            catalog,
            info,
            kafka,
            snapshot_bytes,
            snapshotting,
            prunable,
            is_leader,
            is_stopping,
        });
        let (mut janitor, steward) =
            (Janitor::new(Arc::clone(&context))?, Steward::new(Arc::clone(&context), group, own));
        let (fail, failure) = oneshot::channel();
        let keep = move || steward.run().unwrap_or_else(|error| drop(fail.send(error)));
        Ok(Self {
            _janitor: Ticker::start("tidegate-janitor", move || Ok(janitor.tick()))?,
            steward: Some(spawn("tidegate-steward", keep)?),
            context,
            failure,
        })
    }

    pub(crate) fn engine(&self) -> Arc<Engine> {
        Arc::clone(&self.context.engine)
    }

    /// Waits until it cannot go on as a member.
    pub(crate) async fn failure(&mut self) -> Error {
        (&mut self.failure).await.unwrap_or_else(Error::internal)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.context.is_stopping.store(true, SeqCst);
        drop(self.steward.take().map(JoinHandle::join));
    }
}
