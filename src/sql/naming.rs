//! Names the columns that a `SELECT` leaves unnamed. DataFusion's names show its inner workings, and may collide.

use std::collections::HashSet;

use datafusion::sql::sqlparser::ast::{Expr, Ident, Select, SelectItem, TableFactor, TableWithJoins};

/// Whether a table in `from` goes by `name`.
fn has_table(from: &TableWithJoins, name: &str) -> bool {
    std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)).any(|table| {
        match table {
            TableFactor::Table { alias: None, name: own, .. } => {
                own.0.last().and_then(|part| part.as_ident()).is_some_and(|own| own.value == name)
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => has_table(table_with_joins, name),
            TableFactor::Table { alias, .. }
            | TableFactor::NestedJoin { alias, .. }
            | TableFactor::Derived { alias, .. }
            | TableFactor::TableFunction { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::MatchRecognize { alias, .. } => {
                alias.as_ref().is_some_and(|alias| alias.name.value == name)
            }
            _ => true,
        }
    })
}

/// A row's field is called as the field is, and any other expression by its text. As in Flink, a name that is taken gets a number.
pub(super) fn name_columns(select: &mut Select) {
    let aliases = select.projection.iter().filter_map(|item| {
        if let SelectItem::ExprWithAlias { alias, .. } = item { Some(alias.value.clone()) } else { None }
    });
    let mut taken: HashSet<_> = aliases.collect();
    for item in &mut select.projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let (name, is_column) = match &*expr {
            Expr::Identifier(name) => (name.value.clone(), true),
            Expr::CompoundIdentifier(parts) if let [.., before, last] = &parts[..] => {
                (last.value.clone(), select.from.iter().any(|from| has_table(from, &before.value)))
            }
            other => (other.to_string().to_lowercase(), false),
        };
        let numbered = (0..).map(|number| format!("{name}{number}"));
        let free = std::iter::once(name.clone())
            .chain(numbered)
            .find(|name| taken.insert(name.clone()))
            .unwrap_or_default();
        if !is_column || free != name {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('`', free) };
        }
    }
}
