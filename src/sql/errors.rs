//! Turns the errors of sqlparser and DataFusion into ours, with their place in the text.

use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Location;

use crate::error::{Error, ErrorKind, Place, did_you_mean};

pub(super) fn place(location: Location) -> Place {
    Place { line: location.line, column: location.column }
}

pub(super) fn from_parser(cause: ParserError) -> Error {
    let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = cause else {
        return Error::invalid("the statement is nested too deeply; split it with views");
    };
    // sqlparser gives the place only as the end of its message.
    let split = message.rsplit_once(" at Line: ").and_then(|(message, at)| {
        let (line, column) = at.split_once(", Column: ")?;
        Some((message, Place { line: line.parse().ok()?, column: column.parse().ok()? }))
    });
    let (message, at) = split.unwrap_or((&message, place(Location::empty())));
    Error::invalid(
        message
            .replace("Expected: ", "expected ")
            .replace("found: EOF", "found the end of the text")
            .replace("found: ", "found "),
    )
    .at(at)
}

/// Carries our error through DataFusion, to come out of [`from_datafusion`] as it was.
pub(crate) fn into_datafusion(error: impl Into<Error>) -> DataFusionError {
    DataFusionError::External(Box::new(error.into()))
}

pub(crate) fn from_datafusion(cause: DataFusionError) -> Error {
    let root = cause.find_root();
    let error = match root {
        DataFusionError::External(ours) if ours.is::<Error>() => {
            ours.downcast_ref::<Error>().cloned().unwrap_or_else(|| Error::internal(ours))
        }
        DataFusionError::SchemaError(fault, _) if matches!(**fault, SchemaError::FieldNotFound { .. }) => {
            unknown_column(fault)
        }
        DataFusionError::SQL(fault, _) => from_parser((**fault).clone()),
        DataFusionError::NotImplemented(what) => Error::invalid(format!("this is not supported: {what}")),
        DataFusionError::ArrowError(fault, _) => Error::new(ErrorKind::Data, fault.to_string()),
        DataFusionError::Execution(message) => Error::new(ErrorKind::Data, message),
        DataFusionError::ResourcesExhausted(_) => Error::new(
            ErrorKind::Unavailable,
            "the query needs more memory than its share of the budget; raise --memory",
        ),
        _ => Error::invalid(plain(&root.message())),
    };
    match cause.diagnostic().and_then(|diagnostic| diagnostic.span) {
        Some(span) => error.at(Place { line: span.start.line, column: span.start.column }),
        None => error,
    }
}

/// A message without the layers that DataFusion puts around a function's own complaint.
fn plain(message: &str) -> String {
    match message.rsplit_once("coercion failed with: ") {
        Some((_, own)) => own
            .trim_start_matches("Error during planning: ")
            .split(" No function matches")
            .next()
            .unwrap_or(own)
            .to_owned(),
        None if let Some((_, call)) = message.split_once("the given name and argument types '")
            && let Some((name, _)) = call.split_once('(') =>
        {
            let given = if call.starts_with(&format!("{name}(Utf8")) {
                "a STRING here"
            } else {
                "arguments of these types"
            };
            format!(
                "the function `{name}` does not take {given}; CAST, or declare the column with another type"
            )
        }
        None => message.replace("Invalid function '", "there is no function '"),
    }
}

fn unknown_column(fault: &SchemaError) -> Error {
    let SchemaError::FieldNotFound { field, valid_fields } = fault else {
        return Error::invalid(fault.to_string());
    };
    let mut known: Vec<_> = valid_fields.iter().map(|column| column.name()).collect();
    let mut seen = std::collections::HashSet::new();
    known.retain(|name| seen.insert(*name));
    let near = did_you_mean(field.name(), &known);
    let way_out = if near.is_empty() && !known.is_empty() {
        format!("; the columns are {}", known.join(", "))
    } else {
        near
    };
    Error::invalid(format!("there is no column `{}`{way_out}", field.flat_name()))
}
