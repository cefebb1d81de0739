//! `METADATA` columns: checks them against what a connector knows of its records.

use crate::catalog::{Column, Metadata, SqlType, TableInfo};
use crate::error::{Result, did_you_mean, refuse};

/// A key, and its type.
pub(super) type Known = (&'static str, SqlType);

pub(super) fn key_of(column: &Column) -> Option<&str> {
    column.metadata.as_ref().map(|metadata| metadata.key.as_str())
}

/// Refuses a column whose key is not `known`, or whose type would lose some of its value.
pub(super) fn check(table: &TableInfo, known: &[Known]) -> Result<()> {
    for Column { name, sql_type, metadata, .. } in &table.columns {
        let Some(Metadata { key, .. }) = metadata else { continue };
        let keys = Vec::from_iter(known.iter().map(|(key, _)| *key));
        let Some((_, own)) = known.iter().find(|(known, _)| known == key) else {
            let keys_are = if keys.is_empty() { "none".to_owned() } else { keys.join(", ") };
            refuse!(
                "column `{name}`: there is no METADATA '{key}'; this table has {keys_are}{}",
                did_you_mean(key, keys)
            )
        };
        let fits = match (own, sql_type) {
            (SqlType::Int, SqlType::BigInt) => true,
            (SqlType::Map(..), SqlType::Map(key, value)) => {
                **key == SqlType::String && matches!(**value, SqlType::String | SqlType::Bytes)
            }
            _ => own == sql_type || (own.is_timestamp() && sql_type.is_timestamp()),
        };
        if !fits {
            refuse!("column `{name}` is a {sql_type}, and the METADATA '{key}' is a {own}; declare it so");
        }
    }
    Ok(())
}
