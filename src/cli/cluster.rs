//! The flags of `tidegate serve --cluster`.

use std::net::SocketAddr;
use std::path::PathBuf;

use reqwest::Url;
use tidegate_actors::state::VirtualNode;

use crate::cluster::Options;
use crate::connector::options::parse_size;
use crate::error::{Result, refuse};
use crate::storage::objects;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(super) struct ClusterFlags {
    /// Join the cluster of this name, or found it. Its flows are spread over all who do.
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires_all = ["kafka", "etcd", "snapshots"])]
    cluster: Option<String>,
    /// The brokers that hold its logs and shuffles, and its flows' output
    #[arg(long, value_name = "HOST:PORT,...", requires = "cluster")]
    kafka: Option<String>,
    /// Settings for Kafka's clients, as lines of name=value
    #[arg(long, value_name = "FILE", requires = "cluster")]
    kafka_config: Option<PathBuf>,
    /// The servers that hold its catalog
    #[arg(long, value_name = "URL,...", value_delimiter = ',', value_parser = parse_url, requires = "cluster")]
    etcd: Vec<Url>,
    /// A client certificate for etcd with its key, in PEM
    #[arg(long, value_name = "FILE", requires = "cluster")]
    etcd_identity: Option<PathBuf>,
    /// Where its snapshots and indexes go
    #[arg(long, value_name = "s3://BUCKET/FOLDER", value_parser = parse_store, requires = "cluster")]
    pub(super) snapshots: Option<String>,
    /// The least that a partition logs between two snapshots
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_size, requires = "cluster")]
    snapshot_after: u64,
    /// The partitions of each flow, and so the most nodes that get work. The first node decides it for good. [default: 12]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(VirtualNode::COUNT)), requires = "cluster")]
    partitions: Option<u32>,
    /// Where the other nodes reach this one's --listen [default: that address]
    #[arg(long, value_name = "URL", value_parser = parse_url, requires = "cluster")]
    advertise: Option<Url>,
}

fn parse_name(name: &str) -> Result<String, &'static str> {
    let is_valid = (1..=64).contains(&name.len())
        && name.chars().all(|char| char.is_ascii_alphanumeric() || char == '-');
    is_valid.then(|| name.to_owned()).ok_or("expected up to 64 letters, digits and `-`")
}

fn parse_url(text: &str) -> Result<Url, &'static str> {
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme()) && url.path() == "/" && url.username().is_empty()
    };
    Url::parse(text)
        .ok()
        .filter(is_plain)
        .ok_or("expected http:// or https://, a host and a port, such as http://127.0.0.1:2379")
}

fn parse_store(path: &str) -> Result<String, String> {
    objects::parse(path.as_ref()).map(|_| path.to_owned())
}

impl ClusterFlags {
    /// Those that may hold secrets.
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.kafka_config.iter().chain(&self.etcd_identity)
    }

    pub(super) fn options(&self, listen: SocketAddr) -> Result<Option<Options>> {
        let (Some(name), Some(kafka), Some(snapshots)) = (&self.cluster, &self.kafka, &self.snapshots) else {
            return Ok(None);
        };
        if listen.ip().is_unspecified() && self.advertise.is_none() {
            refuse!(
                "the other nodes cannot reach this one at {listen}; give --advertise, such as http://node-1:{}",
                listen.port()
            );
        }
        Ok(Some(Options {
            name: name.clone(),
            kafka: kafka.clone(),
            kafka_config: self.kafka_config.clone(),
            etcd: self.etcd.clone(),
            etcd_identity: self.etcd_identity.clone(),
            snapshots: snapshots.clone(),
            snapshot_bytes: self.snapshot_after.max(1),
            partitions: self.partitions,
            advertise: self.advertise.clone(),
        }))
    }
}
