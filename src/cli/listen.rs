//! Serves `/metrics`.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};

/// Starts the server, which lasts as long as the Tokio runtime.
pub(super) async fn serve_metrics(address: SocketAddr, engine: &Arc<Engine>) -> Result<()> {
    let refusal = |cause| {
        Error::new(
            ErrorKind::Unavailable,
            format!("cannot listen on {address}: {cause}; give --listen another address"),
        )
    };
    let listener = TcpListener::bind(address).await.map_err(refusal)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr().map_err(refusal)?);
    let engine = Arc::downgrade(engine);
    let metrics = move || async move {
        let engine = Weak::upgrade(&engine).ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
        Ok::<_, StatusCode>((
            [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
            engine.render_metrics(),
        ))
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/metrics", get(metrics))).into_future());
    Ok(())
}
