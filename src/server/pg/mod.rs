//! PostgreSQL's protocol. `pgwire` has the messages, TLS and SCRAM. The conversation is ours, since its handlers neither
//! bound a message, nor flush or cancel a result that has no end.

mod catalog;
mod command;
mod connection;
mod decode;
mod encode;
mod extended;
mod portal;
mod settings;
mod startup;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pgwire::api::RandomPidSecretKeyGenerator;
use pgwire::messages::startup::SecretKey;
use tidegate_actors::metrics::Metrics;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio_rustls::TlsAcceptor;

use super::Server;
use super::listen::Listener;

const MAX_SESSIONS: usize = 256;
/// More are accepted than that, to log in, to be told so or to cancel a query.
const MAX_CONNECTIONS: usize = 4 * MAX_SESSIONS;

/// What the sessions share.
struct Postgres {
    server: Arc<Server>,
    metrics: Metrics,
    tls: Option<TlsAcceptor>,
    verifier: Option<Arc<startup::Verifier>>,
    keys: RandomPidSecretKeyGenerator,
    sessions: Semaphore,
    /// By each session's process id: its secret, and what cancels its statement.
    cancels: Mutex<HashMap<i32, (SecretKey, watch::Sender<()>)>>,
    catalogs: catalog::Catalogs,
}

pub(super) async fn serve(listener: Listener, server: Arc<Server>) {
    let postgres = Arc::new(Postgres {
        metrics: server.engine.metrics.labelled("protocol", "postgres"),
        tls: server.options.tls.as_ref().map(|tls| tls.acceptor("postgresql")),
        verifier: server.options.password.as_ref().map(|password| Arc::new(startup::Verifier::of(password))),
        keys: Default::default(),
        sessions: Semaphore::new(MAX_SESSIONS),
        cancels: Mutex::default(),
        catalogs: catalog::Catalogs::default(),
        server,
    });
    let serve = |stream: TcpStream, seat| {
        let (own, stream) = (Arc::clone(&postgres), stream.into_std());
        let seat = (seat, postgres.server.connections.subscribe());
        postgres.server.readers.spawn(async move {
            if let Ok(stream) = stream.and_then(TcpStream::from_std) {
                startup::converse(&own, stream).await;
            }
            drop(seat);
        });
    };
    listener.run(MAX_CONNECTIONS, &postgres.metrics, serve).await
}
