//! `tidegate serve`: one engine behind HTTP and PostgreSQL's protocol.
//!
//! Three groups of threads keep its work apart. The caller's runtime accepts connections and answers probes and scrapes.
//! The *readers* plan and compute queries, a few at a time, so that clients leave the flows their cores. The *writers* run the
//! statements that change something, each to its end even if its client has gone.

mod access;
mod client;
mod http;
mod listen;
mod node;
mod notices;
mod pg;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use access::{Password, Tls};
pub(crate) use http::serve_metrics;
pub(crate) use listen::Listener;
pub(crate) use notices::notify;
use tidegate_actors::IoContext;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{RwLock, watch};

use crate::engine::{Config, Engine, PLANNING_STACK_BYTES, Session, UPKEEP_INTERVAL};
use crate::error::{Error, Result};
use crate::sql::Statement;

/// How long the end waits for statements that are under way, and then for threads.
const GRACE: Duration = Duration::from_secs(10);
/// How long it waits for clients to take their last answers.
const FAREWELL: Duration = Duration::from_secs(1);
/// A query has a thread while it waits for its turn, and each of its scans one while its client is slow.
const MAX_WAITING_THREADS: usize = 4096;

pub(crate) struct Options {
    pub(crate) http: SocketAddr,
    pub(crate) postgres: SocketAddr,
    pub(crate) password: Option<Password>,
    pub(crate) tls: Option<Tls>,
    pub(crate) max_request_bytes: usize,
    #[cfg(feature = "cluster")]
    pub(crate) cluster: Option<crate::cluster::Options>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Ready,
    Stopping,
}

/// What all connections share.
struct Server {
    engine: Arc<Engine>,
    options: Options,
    readers: Handle,
    writers: Handle,
    phase: watch::Sender<Phase>,
    /// Each write holds it shared, and the end takes it alone.
    writing: Arc<RwLock<()>>,
    /// Each connection holds a receiver.
    connections: watch::Sender<()>,
}

impl Server {
    /// Resolves once the server is stopping.
    async fn stopping(&self) {
        drop(self.phase.subscribe().wait_for(|phase| *phase == Phase::Stopping).await);
    }
}

fn threads(name: &str, count: usize) -> Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(count).max_blocking_threads(MAX_WAITING_THREADS).thread_name(name).enable_all();
    Ok(builder.thread_stack_size(PLANNING_STACK_BYTES).build().during("start the thread", Path::new(name))?)
}

/// Does the engine's upkeep, and logs each flow that fails for good, once.
async fn keep_up(engine: Arc<Engine>) {
    let mut known = BTreeSet::new();
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        Arc::clone(&engine).keep_up().await;
        let engine = Arc::clone(&engine);
        let Ok(failures) = tokio::task::spawn_blocking(move || engine.failures()).await else { continue };
        failures
            .difference(&known)
            .for_each(|failure| tracing::error!("{failure}. RESTART FLOW tries it again"));
        known = failures;
    }
}

async fn start(engine: &Arc<Engine>, script: &[Statement]) -> Result<()> {
    let mut session = Session::new(engine);
    session.streams = false;
    session.execute_all(script).await?;
    session.refit_stale().await?;
    session.changes.iter().for_each(|change| tracing::info!("the script {}", change.trim_start()));
    engine.resume().await
}

/// Runs the `script` and then the flows, until `stop`. Returns what kept it from starting, or from a last checkpoint.
pub(crate) async fn serve(
    config: Config,
    options: Options,
    script: &[Statement],
    stop: impl Future,
) -> Result<Vec<Error>> {
    let http = Listener::bind(options.http, "--listen").await?;
    let postgres = Listener::bind(options.postgres, "--pg-listen").await?;
    let (query_threads, scheme) =
        (config.query_threads(), if options.tls.is_some() { "https" } else { "http" });
    let (engine, mut node) =
        tokio::task::block_in_place(|| node::open(config, &options, scheme, http.address))?;
    let runtimes = tokio::task::block_in_place(|| {
        Ok::<_, Error>([threads("tidegate-read", query_threads)?, threads("tidegate-write", 2)?])
    })?;
    let [readers, writers] = runtimes.each_ref().map(|runtime| runtime.handle().clone());
    let phase = watch::Sender::new(Phase::Starting);
    let server = Arc::new(Server {
        engine: Arc::clone(&engine),
        options,
        readers,
        writers,
        phase,
        writing: Arc::default(),
        connections: watch::Sender::new(()),
    });
    tracing::info!("the page and the API are at {scheme}://{}/", http.address);
    tracing::info!("PostgreSQL's protocol is at postgresql://{}/tidegate", postgres.address);
    let tasks = [
        tokio::spawn(http::serve(http, Arc::clone(&server))),
        tokio::spawn(pg::serve(postgres, Arc::clone(&server))),
        tokio::spawn(keep_up(Arc::clone(&engine))),
    ];
    let run = async {
        start(&engine, script).await?;
        server.phase.send_replace(Phase::Ready);
        tracing::info!("ready");
        std::future::pending().await
    };
    let outcome: Result<()> = tokio::select! {
        outcome = run => outcome,
        error = node::failure(&mut node) => Err(error),
        _ = stop => Ok(()),
    };

    server.phase.send_replace(Phase::Stopping);
    tasks.iter().for_each(|task| task.abort());
    let _no_writes = tokio::time::timeout(GRACE, server.writing.write()).await;
    tokio::task::block_in_place(|| drop(node));
    let (errors, _) =
        tokio::join!(engine.checkpoint(), tokio::time::timeout(FAREWELL, server.connections.closed()));
    tokio::task::block_in_place(|| runtimes.into_iter().for_each(|runtime| runtime.shutdown_timeout(GRACE)));
    let synced = engine.upkeep();
    tracing::info!("stopped");
    Ok(outcome.err().into_iter().chain(errors).chain(synced.err()).collect())
}
