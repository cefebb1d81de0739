//! Where a node finds its cluster.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::{Client, Identity, Url};
use tidegate_actors::IoContext;

use super::Kafka;
use crate::catalog::ClusterInfo;
use crate::connector::kafka::properties::Properties;
use crate::connector::options::Reader;
use crate::connector::secrets;
use crate::engine::Config;
use crate::error::{Error, Result, refuse};
use crate::storage::root_cause;

/// It shares out evenly among 2, 3, 4 and 6 nodes.
const DEFAULT_PARTITIONS: u32 = 12;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an epoch's transaction may stay open beyond the checkpoint interval.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Options {
    pub(crate) name: String,
    pub(crate) kafka: String,
    pub(crate) kafka_config: Option<PathBuf>,
    pub(crate) etcd: Vec<Url>,
    pub(crate) etcd_identity: Option<PathBuf>,
    pub(crate) snapshots: String,
    pub(crate) snapshot_bytes: u64,
    pub(crate) partitions: Option<u32>,
    pub(crate) advertise: Option<Url>,
}

/// A client for the servers of a cluster, which are never behind a proxy.
pub(super) fn http_client(identity: Option<Identity>) -> Result<Client> {
    let builder = Client::builder()
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    let built = identity.into_iter().fold(builder, reqwest::ClientBuilder::identity).build();
    built.map_err(|cause| Error::invalid(format!("no HTTP client could be made: {}", root_cause(&cause))))
}

impl Options {
    /// The cluster, should this be its first node.
    pub(super) fn founded(&self) -> ClusterInfo {
        ClusterInfo {
            name: self.name.clone(),
            token: format!("{:08x}", fastrand::u32(..)),
            partitions: self.partitions.unwrap_or(DEFAULT_PARTITIONS),
            storage: self.snapshots.trim_end_matches('/').to_owned(),
        }
    }

    pub(super) fn etcd_client(&self) -> Result<Client> {
        let Some(path) = &self.etcd_identity else { return http_client(None) };
        match Identity::from_pem(&fs::read(path).during("read", path)?) {
            Ok(identity) => http_client(Some(identity)),
            Err(_) => refuse!("{} must be a PEM file with a certificate and its key", path.display()),
        }
    }

    pub(super) fn kafka(&self, config: &Config) -> Result<Kafka> {
        let transaction_ms =
            (TRANSACTION_TIMEOUT + config.checkpoint_interval.unwrap_or_default()).as_millis().to_string();
        let defaults = [
            ("compression.type", "lz4"),
            ("reconnect.backoff.max.ms", "1000"),
            ("transaction.timeout.ms", &transaction_ms),
        ];
        let mut settings =
            crate::catalog::Options::from(defaults.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let path = self.kafka_config.clone().unwrap_or_else(|| "--kafka".into());
        let text = self
            .kafka_config
            .as_ref()
            .map(|path| fs::read_to_string(path).during("read", path))
            .transpose()?;
        for (number, line) in
            (1..).zip(text.unwrap_or_default().trim_start_matches('\u{feff}').lines().map(str::trim))
        {
            match line.split_once('=') {
                _ if line.is_empty() || line.starts_with('#') => {}
                Some((name, value)) => drop(settings.insert(name.trim().to_owned(), value.trim().to_owned())),
                None => refuse!("{}, line {number}: expected name=value", path.display()),
            }
        }
        settings.insert("bootstrap.servers".to_owned(), self.kafka.clone());
        let properties = match secrets::expanded(&settings) {
            (_, Some(unset)) => Err(Error::invalid(unset)),
            (settings, None) => Properties::read(&Reader(&settings), "", &mut Vec::new()),
        };
        let folder = std::path::absolute(&path).during("find", &path)?.with_file_name("");
        Ok(Kafka::new(&properties.map_err(|error| error.about(path.display()))?, &folder))
    }
}
