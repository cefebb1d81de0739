//! `UPDATE` and `DELETE`, each as the query for the rows that it changes.

use datafusion::sql::sqlparser::ast::{Expr, Ident, SelectItem, SetExpr, TableFactor};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::Script;
use crate::error::Result;
use crate::sql::errors::from_parser;
use crate::sql::prepare::prepare;
use crate::sql::{Action, Name, Query};

impl Script<'_> {
    pub(super) fn update(&mut self) -> Result<Action> {
        let target = self.target()?;
        self.needs("SET")?;
        let mut assignments = Vec::new();
        while assignments.is_empty() || self.parser.consume_token(&Token::Comma) {
            let column = self.identifier()?;
            self.expect(&Token::Eq)?;
            assignments.push((column, self.expr()?));
        }
        self.change(target, assignments)
    }

    pub(super) fn delete(&mut self) -> Result<Action> {
        let target = self.target()?;
        self.change(target, Vec::new())
    }

    /// The table, and as a query reads it, with its alias.
    fn target(&mut self) -> Result<(Name, TableFactor)> {
        let (place, relation) = (self.place(), self.parser.parse_table_factor().map_err(from_parser)?);
        let TableFactor::Table { name, args: None, version: None, .. } = &relation else {
            return Err(crate::Error::invalid("expected a table's name").at(place));
        };
        Ok((Name(name.0.iter().filter_map(|part| Some(part.as_ident()?.value.clone())).collect()), relation))
    }

    fn change(
        &mut self,
        (table, relation): (Name, TableFactor),
        assignments: Vec<(String, Expr)>,
    ) -> Result<Action> {
        let (mut query, (columns, values)): (_, (Vec<_>, Vec<_>)) =
            (Query::parse("SELECT * FROM t")?, assignments.into_iter().unzip());
        if let SetExpr::Select(select) = &mut *query.ast.body {
            select.from[0].relation = relation;
            select.selection = self.takes("WHERE").then(|| self.expr()).transpose()?;
            let named = |(place, expr)| SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('`', format!("NEW VALUE {place}")),
            };
            select.projection.extend(values.into_iter().enumerate().map(named));
        }
        prepare(&mut query.ast)?;
        Ok(Action::Change { table, columns, query })
    }
}
