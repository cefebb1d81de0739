//! HTTP: probes, metrics, the live page, and the API that `openapi.json` describes.

mod changes;
mod failure;
mod guard;
#[cfg(feature = "cluster")]
mod peers;
mod rows;
mod sql;

use std::sync::{Arc, Weak};

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use futures::future::OptionFuture;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde::Deserialize;
use tidegate_actors::metrics::Metrics;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;

use self::failure::{Failure, Parsed};
use super::listen::{GREETING_TIMEOUT, Listener};
use super::{Phase, Server};
use crate::engine::Engine;
use crate::error::Error;

const MAX_CONNECTIONS: usize = 1024;
/// Requests with a body and change streams each have this many places, so that probes and scrapes always get a connection.
const MAX_REQUESTS: usize = 256;

/// The page's files, and the API's description: path, type and content.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/page/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/page/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/page/graph.js", SCRIPT, include_str!("../page/graph.js")),
    ("/page/plot.js", SCRIPT, include_str!("../page/plot.js")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";

struct Http {
    server: Arc<Server>,
    metrics: Metrics,
    requests: Arc<Semaphore>,
    streams: Arc<Semaphore>,
}

fn exposition(engine: &Engine) -> Response {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], engine.render_metrics())
        .into_response()
}

async fn health(State(http): State<Arc<Http>>) -> (StatusCode, &'static str) {
    match http.server.engine.store.is_open() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the state cannot be opened; see the log\n"),
    }
}

async fn readiness(State(http): State<Arc<Http>>) -> (StatusCode, &'static str) {
    let phase = *http.server.phase.borrow();
    match phase {
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Ready => health(State(http)).await,
        Phase::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

#[derive(Deserialize)]
struct Chosen {
    flow: Option<u32>,
}

async fn status(State(http): State<Arc<Http>>, chosen: Parsed<Query<Chosen>>) -> Result<Response, Failure> {
    let (engine, chosen) = (Arc::clone(&http.server.engine), chosen?.flow);
    // It may plan a flow, which takes a reader's stack, and must not wait behind the queries.
    let status = http.server.readers.spawn_blocking(move || engine.status(chosen));
    Ok(Json(status.await.map_err(Error::internal)??).into_response())
}

fn routes(http: &Arc<Http>) -> Router {
    let private = Router::new()
        .route("/metrics", get(async |State(http): State<Arc<Http>>| exposition(&http.server.engine)))
        .route("/page/status", get(status))
        .route("/v1/sql", post(sql::run))
        .route("/v1/tables/{name}/rows", post(rows::append))
        .route("/v1/tables/{name}/changes", get(changes::follow));
    #[cfg(feature = "cluster")]
    let private = private.route("/cluster/views/{view}/{partition}", get(peers::rows));
    let private = private.route_layer(middleware::from_fn_with_state(Arc::clone(http), guard::admit));
    let with_file = |routes: Router<_>, (path, kind, content)| {
        routes.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], content)))
    };
    FILES
        .into_iter()
        .fold(private, with_file)
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .fallback(async || {
            Failure::new(StatusCode::NOT_FOUND, "there is no such route; /openapi.json lists them")
        })
        .method_not_allowed_fallback(async || {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method; see /openapi.json")
        })
        .layer(middleware::map_response(guard::confine))
        .with_state(Arc::clone(http))
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    server: Option<Arc<Server>>,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT).max_buf_size(64 << 10);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)));
    let _open = server.as_ref().map(|server| server.connections.subscribe());
    // A connection that breaks is its client's concern.
    tokio::select! {
        _ = connection.as_mut() => {}
        Some(()) = OptionFuture::from(server.as_deref().map(Server::stopping)) => {
            connection.as_mut().graceful_shutdown();
            drop(connection.await)
        }
    }
}

async fn accept(listener: Listener, routes: Router, server: Option<&Arc<Server>>, metrics: &Metrics) {
    let tls = server.and_then(|server| server.options.tls.as_ref()).map(|tls| tls.acceptor("http/1.1"));
    let serve = |stream, seat| {
        let (routes, tls, server) = (routes.clone(), tls.clone(), server.cloned());
        tokio::spawn(async move {
            match tls {
                None => converse(stream, routes, server).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = tokio::time::timeout(GREETING_TIMEOUT, tls.accept(stream)).await {
                        converse(stream, routes, server).await
                    }
                }
            }
            drop(seat);
        });
    };
    listener.run(MAX_CONNECTIONS, metrics, serve).await
}

pub(super) async fn serve(listener: Listener, server: Arc<Server>) {
    let metrics = server.engine.metrics.labelled("protocol", "http");
    let [requests, streams] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_REQUESTS)));
    let http = Arc::new(Http { server, metrics: metrics.clone(), requests, streams });
    accept(listener, routes(&http), Some(&http.server), &metrics).await
}

/// Serves only `/metrics`, for as long as the Tokio runtime lasts.
pub(crate) fn serve_metrics(listener: Listener, engine: &Arc<Engine>) {
    tracing::info!("metrics are at http://{}/metrics", listener.address);
    let (metrics, engine) = (engine.metrics.labelled("protocol", "http"), Arc::downgrade(engine));
    let page = async |State(engine): State<Weak<Engine>>| {
        engine.upgrade().map(|engine| exposition(&engine)).ok_or(StatusCode::SERVICE_UNAVAILABLE)
    };
    let routes = Router::new().route("/metrics", get(page)).with_state(engine);
    tokio::spawn(async move { accept(listener, routes, None, &metrics).await });
}
