//! An error as HTTP gives it.

use axum::Json;
use axum::extract::FromRequestParts;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};

/// A part of a request, or why it could not be read.
pub(super) type Parsed<T> = Result<T, <T as FromRequestParts<()>>::Rejection>;

pub(super) struct Failure {
    pub(super) status: StatusCode,
    error: Error,
}

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let kind = if status.is_server_error() { ErrorKind::Unavailable } else { ErrorKind::Invalid };
        Self { status, error: Error::new(kind, message) }
    }

    pub(super) fn json(&self) -> Value {
        let (kind, place) = (describe(self.error.kind()).0, self.error.place());
        let mut error = json!({ "kind": kind, "message": self.error.clone().unplaced().to_string() });
        if let Some(place) = place {
            (error["line"], error["column"]) = (place.line.into(), place.column.into());
        }
        error
    }
}

fn describe(kind: ErrorKind) -> (&'static str, StatusCode) {
    match kind {
        ErrorKind::Invalid => ("invalid", StatusCode::BAD_REQUEST),
        ErrorKind::Data => ("data", StatusCode::UNPROCESSABLE_ENTITY),
        ErrorKind::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        ErrorKind::Gone => ("gone", StatusCode::GONE),
        ErrorKind::Unreadable => ("unreadable", StatusCode::INTERNAL_SERVER_ERROR),
        ErrorKind::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { status: describe(error.kind()).1, error }
    }
}

impl From<QueryRejection> for Failure {
    fn from(cause: QueryRejection) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause.body_text())
    }
}

impl From<PathRejection> for Failure {
    fn from(cause: PathRejection) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause.body_text())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(json!({ "error": self.json() }))).into_response()
    }
}
