//! `CREATE TABLE`.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::Script;
use crate::catalog::{Metadata, WatermarkSpec};
use crate::error::{Error, Place, Result, did_you_mean};
use crate::sql::prepare::prepare;
use crate::sql::statement::ColumnValue;
use crate::sql::types::interval_ms;
use crate::sql::{Action, Name, TableDefinition};

/// A column's name where a key or a watermark uses it, which may be before its definition.
type Mention = (String, Place);

#[derive(Default)]
struct Elements {
    columns: Vec<(String, ColumnValue)>,
    primary_key: Vec<Mention>,
    watermark: Option<(Mention, i64)>,
}

impl Elements {
    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|(column, _)| column.to_lowercase() == name.to_lowercase())
    }

    fn resolve(&self, (name, place): &Mention) -> Result<usize> {
        let unknown = || {
            Error::invalid(format!(
                "there is no column `{name}`{}",
                did_you_mean(name, self.columns.iter().map(|(column, _)| column))
            ))
        };
        self.position(name).ok_or_else(|| unknown().at(*place))
    }
}

impl Script<'_> {
    pub(super) fn create_table(&mut self, name: Name) -> Result<Action> {
        let mut elements = Elements::default();
        if self.is_at(&Token::LParen) {
            self.list(|script| script.element(&mut elements))?;
        }
        self.skip_comment()?;
        let folders = if self.takes("PARTITIONED BY") { self.list(Self::mention)? } else { Vec::new() };
        let partitioned_by =
            folders.iter().map(|mention| elements.resolve(mention)).collect::<Result<_>>()?;
        let options = self.options()?;
        if self.sees("LIKE") {
            return Err(
                self.refusal("LIKE is not supported yet; list the columns, which SHOW CREATE TABLE prints")
            );
        }
        match (self.sees("AS"), elements.columns.is_empty()) {
            (true, true) => return Ok(Action::CreateTableAs { name, options, query: self.as_query()? }),
            (true, false) => return Err(self.refusal(
                "CREATE TABLE ... AS takes its columns from the query; remove the list, or use INSERT INTO",
            )),
            (false, _) => {}
        }
        let primary_key =
            elements.primary_key.iter().map(|mention| elements.resolve(mention)).collect::<Result<_>>()?;
        let watermark = elements.watermark.as_ref().map(|(mention, delay_ms)| {
            elements.resolve(mention).map(|column| WatermarkSpec { column, delay_ms: *delay_ms })
        });
        Ok(Action::CreateTable {
            name,
            definition: TableDefinition {
                primary_key,
                partitioned_by,
                watermark: watermark.transpose()?,
                columns: elements.columns,
            },
            options,
        })
    }

    fn mention(&mut self) -> Result<Mention> {
        let place = self.place();
        Ok((self.identifier()?, place))
    }

    fn element(&mut self, elements: &mut Elements) -> Result<()> {
        if self.takes("CONSTRAINT") {
            self.identifier()?;
        }
        if self.takes("PRIMARY KEY") {
            let key = self.list(Self::mention)?;
            self.primary_key(elements, key)
        } else if self.takes("WATERMARK FOR") {
            self.watermark(elements)
        } else {
            self.column(elements)
        }
    }

    fn primary_key(&mut self, elements: &mut Elements, key: Vec<Mention>) -> Result<()> {
        if !std::mem::replace(&mut elements.primary_key, key).is_empty() {
            return Err(self.refusal("the table has two primary keys; list the columns in one"));
        }
        self.takes("NOT ENFORCED");
        Ok(())
    }

    fn watermark(&mut self, elements: &mut Elements) -> Result<()> {
        let mention = self.mention()?;
        self.needs("AS")?;
        let place = self.place();
        let is_column =
            |expr: &Expr| matches!(expr, Expr::Identifier(name) if name.value == mention.0.to_lowercase());
        let delay_ms = match self.expr()? {
            expr if is_column(&expr) => Some(0),
            Expr::BinaryOp { left, op: BinaryOperator::Minus, right } if is_column(&left) => {
                Some(interval_ms(&right).map_err(|error| error.at(place))?)
            }
            _ => None,
        };
        let Some(delay_ms) = delay_ms.filter(|&delay_ms| delay_ms >= 0) else {
            return Err(Error::invalid(format!(
                "a watermark is `{0}` or `{0} - INTERVAL '5' SECOND`, with any delay that is not negative",
                mention.0
            ))
            .at(place));
        };
        match elements.watermark.replace((mention, delay_ms)) {
            Some(_) => Err(Error::invalid("the table has two watermarks; keep one").at(place)),
            None => Ok(()),
        }
    }

    /// What follows the word `METADATA` for the column `name`.
    fn metadata(&mut self, name: &str) -> Result<Metadata> {
        let key = if self.takes("FROM") { self.string()? } else { name.to_lowercase() };
        Ok(Metadata { key, is_virtual: self.takes("VIRTUAL") })
    }

    fn column(&mut self, elements: &mut Elements) -> Result<()> {
        let (name, place) = self.mention()?;
        if elements.position(&name).is_some() {
            return Err(Error::invalid(format!(
                "the table has two columns called `{name}` (names ignore case); rename one"
            ))
            .at(place));
        }
        let value = if self.takes("AS") {
            let start = self.parser.index();
            let mut expr = Box::new(self.expr()?);
            prepare(&mut expr)?;
            ColumnValue::Computed { expr, sql: self.text.slice(start..self.parser.index()).to_owned() }
        } else {
            let sql_type = self.data_type()?;
            let nullable = self.takes("NULL") || !self.takes("NOT NULL");
            let metadata = self.takes("METADATA").then(|| self.metadata(&name)).transpose()?;
            ColumnValue::Physical { sql_type, nullable: nullable || metadata.is_some(), metadata }
        };
        if self.takes("PRIMARY KEY") {
            self.primary_key(elements, vec![(name.clone(), place)])?;
        }
        elements.columns.push((name, value));
        self.skip_comment()
    }
}
