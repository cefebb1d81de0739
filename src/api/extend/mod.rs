//! What a program can add to the SQL, through an [`EngineBuilder`](crate::EngineBuilder).
//!
//! Rows cross as serde values, by the rules of [`IntoRows`](crate::IntoRows) and [`Rows::deserialize`](crate::Rows::deserialize).
//! State is stored as MessagePack with field names, so a state type can gain a field that has a `#[serde(default)]`.
//! All but sinks run on the workers, so they should not block for long. A panic fails the one flow, or the one query, that it happens in.

mod connector;
mod function;
mod operator;
mod side_input;

pub use connector::Source;
pub(super) use connector::{sink, source};
pub use function::Aggregate;
pub(super) use function::{aggregate, column_function, row_function};
pub(super) use operator::operator;
pub use operator::{Context, KeyedOperator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::{Error, Result, blame_panic};

/// Any error of a program's own.
///
/// ```
/// let error: tidegate::extend::BoxError = "no such account".into();
/// ```
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Runs a program's code, or its types' serde. `culprit` names it in an error.
fn call<T>(culprit: &str, work: impl FnOnce() -> Result<T, BoxError>) -> Result<T> {
    blame_panic(culprit, work).map_err(|cause| Error::Input(format!("{culprit}: {cause}")))
}

fn save(state: &impl Serialize) -> Result<Vec<u8>, BoxError> {
    rmp_serde::to_vec_named(state).map_err(|cause| format!("its state cannot be saved: {cause}").into())
}

fn load<T: DeserializeOwned>(saved: &[u8]) -> Result<T, BoxError> {
    rmp_serde::from_slice(saved).map_err(|cause| {
        format!("its stored state does not fit its type: {cause}; restore the type, or DROP the flow").into()
    })
}
