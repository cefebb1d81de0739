//! What a statement's parameters should be, for clients that ask before they bind them.

use std::collections::BTreeMap;

use super::Session;
use crate::catalog::{Column, SqlType};
use crate::sql::{Action, Names};

impl Session {
    /// One for each parameter, from the column that it fills or what it is compared with. It is `None` where nothing tells.
    pub(crate) fn parameter_types(&self, action: &Action) -> Vec<Option<SqlType>> {
        self.engine.catalog.refresh_if_up();
        let named = |columns: &[Column], name: &String| {
            columns
                .iter()
                .find(|column| column.folded_name() == name.to_lowercase())
                .map(|column| column.sql_type.clone())
        };
        let columns_of =
            |table| self.existing_table(table).map(|table| table.physical_columns()).unwrap_or_default();
        let (query, filled): (_, Vec<Option<SqlType>>) = match action {
            Action::Query(query) => (query, Vec::new()),
            Action::Subscribe(_, None) => return vec![Some(SqlType::BigInt)],
            Action::Explain(action) => return self.parameter_types(action),
            Action::Insert(inserts) if let [insert] = &inserts[..] => {
                let columns = columns_of(&insert.table);
                let filled = match &insert.columns[..] {
                    [] => columns.into_iter().map(|column| Some(column.sql_type)).collect(),
                    listed => listed.iter().map(|name| named(&columns, name)).collect(),
                };
                (&insert.query, filled)
            }
            // Its new values follow a `*`.
            Action::Change { table, columns: assigned, query } => {
                let columns = columns_of(table);
                (query, [None].into_iter().chain(assigned.iter().map(|name| named(&columns, name))).collect())
            }
            _ => return Vec::new(),
        };
        let names = Names::Current { catalog: &self.catalog, schema: &self.schema };
        let mut types: BTreeMap<_, _> =
            self.engine.planner.parameter_types(&self.engine.catalog, names, query);
        types.extend(query.stated_parameter_types(&filled));
        (0..query.parameter_count()).map(|place| types.remove(&place)).collect()
    }
}
