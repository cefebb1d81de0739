//! `tidegate serve --cluster`, on a real Kafka, etcd and S3 store. The answers to match are those of one machine.

mod definitions;
mod faults;
mod queries;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rdkafka::Message;
use serde_json::{Value, json};

use crate::daemon::Etcd;
use crate::process::Folder;
use crate::s3::store::S3;
use crate::server::Server;
use crate::servers::{Kafka, text};

static ETCD: LazyLock<Etcd> = LazyLock::new(Etcd::start);

struct Cluster {
    folder: Folder,
    flags: String,
    /// By the names of their state folders.
    nodes: BTreeMap<&'static str, Server>,
}

impl Cluster {
    /// It has no node yet.
    fn new(name: &str, kafka: &Kafka, etcd: &Etcd, flags: &str) -> Self {
        let flags = format!(
            "--cluster {name} --kafka {} --etcd {} --snapshots s3://tests/{name} --workers 1 --checkpoint-interval 200ms {flags}",
            kafka.address, etcd.url
        );
        Self { folder: S3.folder(), flags, nodes: BTreeMap::new() }
    }

    fn start(&mut self, name: &'static str) {
        self.nodes.insert(name, Server::start(&self.folder, &format!("--state {name} {}", self.flags)));
    }

    fn id(&self, name: &str) -> Value {
        self.nodes[name].sql("SELECT node FROM system.nodes WHERE is_self")[0][0].clone()
    }

    /// Waits until `found` gives what is `expected`. If it never does, the logs of the nodes say why.
    #[track_caller]
    fn wait_until<T: PartialEq + std::fmt::Debug>(
        &self,
        what: &str,
        expected: &T,
        mut found: impl FnMut() -> T,
    ) {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let last = found();
            if last == *expected {
                return;
            }
            let log = |(name, node): (&&str, &Server)| format!("\n{name}:\n{}", node.process.stderr.so_far());
            assert!(
                Instant::now() < deadline,
                "{what}:\n   found {:.2000}\nexpected {:.2000}{}",
                format!("{last:?}"),
                format!("{expected:?}"),
                String::from_iter(self.nodes.iter().map(log))
            );
            // The nodes need the cores more.
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Waits until the nodes are all there are, and run even shares of the partitions.
    #[track_caller]
    fn settle(&self) {
        let query = "SELECT (SELECT COUNT(*) FROM system.nodes), (SELECT COUNT(*) FROM system.partitions WHERE node NOT IN (SELECT node FROM system.nodes) OR node IS NULL),
            (SELECT COUNT(*) FROM system.partitions JOIN system.nodes USING (node) WHERE is_self AND state IS DISTINCT FROM 'running'),
            (SELECT MAX(partitions) - MIN(partitions) <= (SELECT COUNT(DISTINCT flow) FROM system.partitions) FROM system.nodes)";
        let settled = vec![json!([[self.nodes.len(), 0, 0, true]]); self.nodes.len()];
        self.wait_until("the shares", &settled, || self.nodes.values().map(|node| node.sql(query)).collect());
    }
}

/// The last value of each key of a topic, less the keys that are deleted.
fn table_of(kafka: &Kafka, topic: &str) -> BTreeMap<String, String> {
    let records = kafka.records(topic);
    let mut rows =
        BTreeMap::from_iter(records.iter().map(|record| (text(record.key()), text(record.payload()))));
    rows.retain(|_, value| value != "NULL");
    rows
}
