//! Who gets in, and with how much.
//!
//! A page on another site can make a browser send requests to the loopback port. Three things stop it: the browser says where
//! a request comes from, a name that was pointed at 127.0.0.1 shows in `Host`, and no body's type is one that a form can send.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Failure, Http, MAX_REQUESTS};
use crate::server::listen::Refusal;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn names_this_machine(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host();
    name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn is_from_another_site(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            origin.split_once("://").is_none_or(|(_, own)| Some(own) != text(headers, "host"))
        }
        (None, None) => false,
    }
}

pub(super) async fn admit(
    State(http): State<Arc<Http>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let headers = request.headers();
    let token = text(headers, "authorization").and_then(|value| value.split_once(' '));
    let token =
        token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    match &http.server.options.password {
        _ if is_from_another_site(headers) => {
            Err(http.refuse(Refusal::Origin, "the request comes from a page of another site, and only this server's own page may send one"))
        }
        None if !text(headers, "host").is_none_or(names_this_machine) => Err(http.refuse(
            Refusal::Origin,
            "with no password the server answers only to localhost and loopback addresses; use one, or give it --password-file",
        )),
        Some(password) if !token.is_some_and(|token| password.is(token.as_bytes())) => {
            Err(http.refuse(Refusal::Password, "the password is missing or wrong; send it as `Authorization: Bearer PASSWORD`"))
        }
        _ => Ok(next.run(request).await),
    }
}

/// Keeps the page from loading anything from elsewhere, and from being framed.
pub(super) async fn confine(mut response: Response) -> Response {
    let headers: [(HeaderName, _); 3] = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// A request's whole body. It holds one of the places for requests.
pub(super) struct Body {
    pub(super) kind: &'static str,
    pub(super) bytes: Vec<u8>,
    pub(super) place: OwnedSemaphorePermit,
}

impl Http {
    fn refuse(&self, refusal: Refusal, message: impl Into<String>) -> Failure {
        refusal.counter(&self.metrics).increment(1);
        let status = match refusal {
            Refusal::Password => StatusCode::UNAUTHORIZED,
            Refusal::Origin => StatusCode::FORBIDDEN,
            Refusal::Size => StatusCode::PAYLOAD_TOO_LARGE,
            Refusal::Busy => StatusCode::SERVICE_UNAVAILABLE,
        };
        Failure::new(status, message)
    }

    pub(super) fn take_place(&self, places: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Failure> {
        let busy = |_| {
            self.refuse(Refusal::Busy, format!("{MAX_REQUESTS} such requests are under way; try again later"))
        };
        Arc::clone(places).try_acquire_owned().map_err(busy)
    }

    /// Reads a body that has one of the types `kinds`.
    pub(super) async fn body(&self, request: Request, kinds: &[&'static str]) -> Result<Body, Failure> {
        let given = text(request.headers(), "content-type")
            .and_then(|kind| kind.split(';').next())
            .unwrap_or_default();
        let Some(kind) = kinds.iter().find(|kind| kind.eq_ignore_ascii_case(given.trim())) else {
            return Err(Failure::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                format!("set Content-Type to {}", kinds.join(" or ")),
            ));
        };
        if text(request.headers(), "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(Failure::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the body is compressed; send it as it is",
            ));
        }
        let (place, most) = (self.take_place(&self.requests)?, self.server.options.max_request_bytes);
        let too_large = || {
            self.refuse(
                Refusal::Size,
                format!("the request has over {most} bytes; split it, or raise --max-request-size"),
            )
        };
        if text(request.headers(), "content-length").and_then(|length| length.parse().ok()) > Some(most) {
            return Err(too_large());
        }
        let read = async {
            let (mut pieces, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
            while let Some(piece) = pieces.next().await {
                bytes.extend_from_slice(&piece.map_err(|_| {
                    Failure::new(StatusCode::BAD_REQUEST, "the body was cut off; send it again")
                })?);
                if bytes.len() > most {
                    return Err(too_large());
                }
            }
            Ok(Body { kind, bytes, place })
        };
        let slow =
            |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute; send smaller ones");
        tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(slow)?
    }
}
