//! How a definition differs from the one that is stored.

use super::draft::Draft;
use super::settings;
use crate::catalog::{Column, FlowInfo, Insert, StoredQuery, TableInfo, TableKind};
use crate::connector::options::may_change;
use crate::connector::secrets;
use crate::error::{Error, Result, refuse};
use crate::sql::same_sql;

/// How two queries differ, if they do.
pub(super) fn query_difference(stored: &StoredQuery, wanted: &StoredQuery) -> Option<String> {
    if !same_sql(&stored.sql, &wanted.sql) {
        return Some(format!(
            "its query is `{}`",
            stored.sql.split_whitespace().collect::<Vec<_>>().join(" ")
        ));
    }
    let (name, _) = wanted.tables.iter().find(|(name, id)| stored.tables.get(*name) != Some(id))?;
    Some(format!("its `{name}` is another table"))
}

fn same_column(a: &Column, b: &Column) -> bool {
    let same_value = match (&a.computed, &b.computed) {
        (Some(a), Some(b)) => same_sql(a, b),
        (a, b) => a == b,
    };
    same_value
        && (a.folded_name(), &a.sql_type, a.nullable, &a.metadata)
            == (b.folded_name(), &b.sql_type, b.nullable, &b.metadata)
}

/// The first way in which two definitions differ, options that may change aside.
pub(super) fn table_difference(stored: &TableInfo, wanted: &TableInfo) -> Option<String> {
    let option = |table: &TableInfo, name: &str| {
        table
            .options
            .get(name)
            .map_or_else(|| "not set".to_owned(), |value| format!("'{}'", secrets::shown(name, value)))
    };
    let mut options = stored.options.keys().chain(wanted.options.keys());
    Some(if stored.kind != wanted.kind {
        format!(
            "it is a {}",
            if stored.kind == TableKind::Stored { "stored table" } else { stored.kind.name() }
        )
    } else if let Some((was, is)) =
        stored.columns.iter().zip(&wanted.columns).find(|(was, is)| !same_column(was, is))
    {
        format!("it has the column {was} in the place of {is}")
    } else if stored.columns.len() != wanted.columns.len() {
        format!("it has {} columns, not {}", stored.columns.len(), wanted.columns.len())
    } else if stored.watermark != wanted.watermark {
        stored
            .watermark_sql()
            .map_or_else(|| "it has no WATERMARK".to_owned(), |watermark| format!("it has {watermark}"))
    } else if stored.primary_key != wanted.primary_key {
        "its PRIMARY KEY differs".to_owned()
    } else if stored.partitioned_by != wanted.partitioned_by {
        "its PARTITIONED BY differs".to_owned()
    } else {
        let name = options
            .find(|name| !may_change(name) && stored.options.get(*name) != wanted.options.get(*name))?;
        format!("its option '{name}' is {}, and here it is {}", option(stored, name), option(wanted, name))
    })
}

pub(super) fn redefinition(stored: &TableInfo, difference: &str) -> Error {
    let (kind, name) = (stored.kind.name(), stored.label());
    let drop = format!("DROP {} {name} CASCADE", kind.to_uppercase());
    Error::invalid(format!(
        "{kind} `{name}` exists with another definition: {difference}. Nothing was changed. Restore the definition, change it with CREATE OR REPLACE or --replace, or start it afresh with {drop}"
    ))
}

fn flow_difference(stored: &FlowInfo, wanted: &FlowInfo) -> Option<String> {
    if stored.inserts.len() != wanted.inserts.len() {
        return Some(format!("it has {} queries, not {}", stored.inserts.len(), wanted.inserts.len()));
    }
    let folded = |insert: &Insert| insert.columns.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
    let query = stored.inserts.iter().zip(&wanted.inserts).find_map(|(was, is)| {
        query_difference(&was.query, &is.query)
            .or_else(|| (folded(was) != folded(is)).then(|| "it fills other columns".to_owned()))
    });
    query.or_else(|| settings::difference(&stored.options, &wanted.options))
}

/// Refuses a draft whose sink or flow is stored with another definition.
pub(super) fn check_against_stored(
    draft: &Draft,
    sink: Option<&TableInfo>,
    flow: Option<&FlowInfo>,
) -> Result<()> {
    let query = flow.and_then(|flow| match sink {
        Some(sink) if sink.id == flow.sink => flow_difference(flow, &draft.flow),
        _ => Some("it writes to another table".to_owned()),
    });
    match (sink.filter(|_| draft.defines_sink), flow.zip(query)) {
        (Some(sink), Some((flow, difference))) if flow.sink == sink.id && sink.kind == draft.sink.kind => {
            Err(redefinition(sink, &difference))
        }
        (Some(sink), _) if let Some(difference) = table_difference(sink, &draft.sink) => {
            Err(redefinition(sink, &difference))
        }
        (_, Some((flow, difference))) => refuse!(
            "flow `{0}` exists with another definition: {difference}. Nothing was changed. Restore the definition, change its query with CREATE OR REPLACE FLOW or --replace, \
             start it afresh with DROP FLOW {0}, or add a second flow with CREATE FLOW name SINK TO {1} AS ...",
            flow.label(),
            draft.sink.label()
        ),
        _ => Ok(()),
    }
}
