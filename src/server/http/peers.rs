//! The one request that the nodes of a cluster make of each other. It is no part of the API.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use serde::Deserialize;

use super::{Failure, Http, Parsed};

#[derive(Deserialize)]
pub(super) struct Wanted {
    key: Option<String>,
}

pub(super) async fn rows(
    State(http): State<Arc<Http>>,
    partition: Parsed<Path<(u32, u32)>>,
    wanted: Parsed<Query<Wanted>>,
) -> Result<Body, Failure> {
    let place = http.take_place(&http.streams)?;
    let mut frames =
        crate::cluster::serve_partition(&http.server.engine, *partition?, wanted?.key.as_deref(), place)?;
    Ok(Body::from_stream(futures::stream::poll_fn(move |context| {
        frames.poll_recv(context).map(|frame| frame.map(Ok::<_, Infallible>))
    })))
}
