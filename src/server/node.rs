//! Opens a server's engine, by itself or as a node of a cluster.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Options;
#[cfg(feature = "cluster")]
use crate::cluster::Node;
use crate::engine::{Config, Engine};
use crate::error::{Error, Result};

/// In a build with no clusters there is none.
#[cfg(not(feature = "cluster"))]
pub(super) struct Node(Arc<Engine>);

#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
pub(super) fn open(
    config: Config,
    options: &Options,
    scheme: &str,
    bound: SocketAddr,
) -> Result<(Arc<Engine>, Option<Node>)> {
    #[cfg(feature = "cluster")]
    if let Some(cluster) = &options.cluster {
        let address = cluster
            .advertise
            .as_ref()
            .map_or_else(|| format!("{scheme}://{bound}"), |url| url.origin().ascii_serialization());
        let node = Node::start(
            cluster,
            config,
            address,
            options.password.as_ref().map(|password| password.0.clone()),
        )?;
        return Ok((node.engine(), Some(node)));
    }
    Ok((Engine::open(config)?, None))
}

/// Waits until a node cannot go on.
#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
pub(super) async fn failure(node: &mut Option<Node>) -> Error {
    #[cfg(feature = "cluster")]
    if let Some(node) = node {
        return node.failure().await;
    }
    std::future::pending().await
}
