//! Binds the computed columns of a table.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;

use super::bind::{Planner, Semantics, schema_of};
use super::binder::Binder;
use super::errors::from_datafusion;
use super::statement::ColumnValue;
use super::text::parse_expr;
use super::{TableDefinition, expression};
use crate::catalog::{Column, SqlType, TableInfo};
use crate::error::{Error, Result, refuse};

impl Planner {
    /// Binds the expression of a computed column to the `physical` columns.
    fn bind_computed(
        &self,
        expr: ast::Expr,
        physical: &[Column],
        semantics: &Semantics,
    ) -> Result<(Expr, Arc<DFSchema>)> {
        let schema = Arc::new(DFSchema::try_from(schema_of(physical)).map_err(from_datafusion)?);
        let expr = SqlToRel::new(&Binder::new(self, None))
            .sql_to_expr(expr, &schema, &mut PlannerContext::new())
            .map_err(from_datafusion)?;
        let input =
            LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: Arc::clone(&schema) });
        let plan = self.analyze(
            LogicalPlanBuilder::from(input)
                .project([expr])
                .and_then(LogicalPlanBuilder::build)
                .map_err(from_datafusion)?,
            semantics,
        )?;
        let plan = Optimizer::with_rules(vec![Arc::new(SimplifyExpressions::new())])
            .optimize(plan, &self.state, |_, _| {})
            .map_err(from_datafusion)?;
        Ok((
            plan.expressions().pop().ok_or_else(|| Error::internal("a computed column has no expression"))?,
            schema,
        ))
    }

    /// The expression of one of a table's columns over its physical ones.
    pub(crate) fn column_expr(
        &self,
        table: &TableInfo,
        column: &Column,
        semantics: &Semantics,
    ) -> Result<Expr> {
        let Some(sql) = &column.computed else {
            return Ok(datafusion::logical_expr::ident(column.folded_name()));
        };
        let (expr, schema) = self
            .bind_computed(parse_expr(sql)?, &table.physical_columns(), semantics)
            .map_err(Error::unplaced)?;
        Ok(if expr.get_type(&schema).ok() == Some(column.sql_type.arrow()) {
            expr
        } else {
            cast(expr, column.sql_type.arrow())
        })
    }

    /// The columns of a `CREATE TABLE`, with the types of the computed ones worked out.
    pub(crate) fn table_columns(&self, definition: &TableDefinition) -> Result<Vec<Column>> {
        let physical = |(name, value): &(String, ColumnValue)| match value {
            ColumnValue::Physical { sql_type, nullable, metadata } => Some(Column {
                nullable: *nullable,
                metadata: metadata.clone(),
                ..Column::new(name, sql_type.clone())
            }),
            ColumnValue::Computed { .. } => None,
        };
        let inputs: Vec<_> = definition.columns.iter().filter_map(physical).collect();
        if inputs.is_empty() {
            refuse!("the table has only computed columns; declare one that its records hold");
        }
        let mut physical = inputs.iter().cloned();
        let column = |(name, value): &(String, ColumnValue)| {
            let ColumnValue::Computed { expr, sql } = value else {
                return physical.next().ok_or_else(|| Error::internal("a column went missing"));
            };
            let (expr, schema) = self.bind_computed((**expr).clone(), &inputs, &Semantics::default())?;
            expression::compile(&expr, &schema, &self.state).map_err(|_| {
                Error::invalid(format!("column `{name}` must be computed from its own row alone"))
            })?;
            let data_type = expr.get_type(&schema).map_err(from_datafusion)?;
            let Some(sql_type) = SqlType::holding(&data_type) else {
                refuse!("column `{name}` has the type {data_type}, which a table cannot hold; CAST it")
            };
            Ok(Column { computed: Some(sql.clone()), ..Column::new(name, sql_type) })
        };
        let columns = definition.columns.iter().map(column).collect::<Result<Vec<_>>>()?;
        if let Some(Column { name, sql_type, .. }) = definition
            .watermark
            .map(|watermark| &columns[watermark.column])
            .filter(|column| !column.sql_type.is_timestamp())
        {
            refuse!(
                "the WATERMARK is for `{name}`, a {sql_type}, and needs a TIMESTAMP; add a computed column such as `ts AS TO_TIMESTAMP_LTZ({name}, 3)`"
            );
        }
        Ok(columns)
    }
}
