//! What DataFusion's planner asks for as it binds a query: tables, functions and extensions.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::TableReference;
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TableSource, WindowUDF,
};
use datafusion::sql::planner::SqlToRel;
use datafusion::sql::sqlparser::ast;

use super::Query;
use super::bind::{Names, Planner, Relation, SYSTEM_SCHEMA};
use super::errors::{from_datafusion, into_datafusion};
use super::expansion::Expansion;
use super::types::FlinkTypes;
use crate::catalog::{Catalog, TableKind, TableName, ViewInfo};
use crate::error::{Error, Result, did_you_mean, refuse};

/// What a query turned out to name.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) tables: BTreeMap<String, u32>,
    pub(super) sources: BTreeSet<u32>,
    /// How the tables spell their columns.
    pub(super) spellings: HashMap<String, String>,
}

pub(super) struct Binder<'a> {
    planner: &'a Planner,
    /// Absent for a computed column, which names no table.
    scope: Option<(&'a Catalog, Names<'a>)>,
    pub(super) seen: RefCell<Seen>,
    expansion: RefCell<Expansion>,
}

impl<'a> Binder<'a> {
    pub(super) fn new(planner: &'a Planner, scope: Option<(&'a Catalog, Names<'a>)>) -> Self {
        Self { planner, scope, seen: RefCell::default(), expansion: RefCell::default() }
    }

    pub(super) fn plan(&self, query: &Query) -> Result<LogicalPlan> {
        self.expansion.borrow_mut().count(&query.ast)?;
        SqlToRel::new(self)
            .sql_statement_to_plan(ast::Statement::Query(query.ast.clone()))
            .map_err(from_datafusion)
    }

    fn resolve(&self, reference: &TableReference) -> Result<Relation> {
        let Some((catalog, names)) = self.scope else { refuse!("a computed column cannot read a table") };
        let written = reference.to_quoted_string();
        let table = match names {
            _ if reference.schema() == Some(SYSTEM_SCHEMA) => {
                let tables = &self.planner.system_tables;
                let Some((name, schema)) = tables.iter().find(|(name, _)| *name == reference.table()) else {
                    refuse!(
                        "there is no table `{reference}`; the system tables are {}",
                        tables.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
                    );
                };
                return Ok(Relation::System(name, Arc::clone(schema)));
            }
            Names::Stored(tables) => catalog.tables.get(
                *tables
                    .get(&written)
                    .ok_or_else(|| Error::invalid(format!("there is no table `{reference}`")))?,
            )?,
            Names::Current { catalog: current, schema } => {
                let name = TableName {
                    catalog: reference.catalog().unwrap_or(current).into(),
                    schema: reference.schema().unwrap_or(schema).into(),
                    table: reference.table().into(),
                };
                let Some(table) = catalog.tables.find(&name)? else {
                    let known = catalog.tables.list(&name.catalog, &name.schema)?;
                    refuse!(
                        "there is no table `{name}`{}",
                        did_you_mean(&name.table, known.iter().map(|table| &table.name.table))
                    );
                };
                table
            }
        };
        let mut seen = self.seen.borrow_mut();
        seen.tables.insert(written, table.id);
        seen.sources.insert(table.id);
        for column in &table.columns {
            seen.spellings.entry(column.folded_name()).or_insert_with(|| column.name.clone());
        }
        if table.kind != TableKind::View {
            return Ok(Relation::Table(Arc::new(table)));
        }
        let ViewInfo { query: stored, columns, .. } = catalog.tables.view(table.id)?;
        let inner = Binder::new(self.planner, Some((catalog, Names::Stored(&stored.tables))));
        inner.expansion.replace(self.expansion.borrow_mut().of_view(reference));
        let plan = inner.plan(&Query::parse(&stored.sql)?).map_err(Error::unplaced)?;
        let is_moved = |(place, field): (usize, &Arc<Field>)| {
            columns[place] != *field.name() && columns.contains(field.name())
        };
        if plan.schema().fields().len() != columns.len()
            || plan.schema().fields().iter().enumerate().any(is_moved)
        {
            refuse!(
                "view `{}` no longer has the columns that it was made with, since what it reads was replaced; CREATE OR REPLACE it too, or use --replace",
                table.label()
            );
        }
        seen.sources.extend(inner.seen.into_inner().sources);
        let renamed = plan
            .schema()
            .columns()
            .into_iter()
            .zip(&table.columns)
            .map(|(column, named)| Expr::Column(column).alias(named.folded_name()));
        Ok(Relation::View(
            LogicalPlanBuilder::from(plan)
                .project(renamed.collect::<Vec<_>>())
                .and_then(LogicalPlanBuilder::build)
                .map_err(from_datafusion)?,
        ))
    }
}

impl ContextProvider for Binder<'_> {
    fn get_table_source(&self, reference: TableReference) -> datafusion::error::Result<Arc<dyn TableSource>> {
        Ok(Arc::new(self.resolve(&reference).map_err(into_datafusion)?))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planner.expr_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.planner.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(FlinkTypes))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.planner.state.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.planner.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.planner.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.planner.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.planner.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.planner.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.planner.state.window_functions().keys().cloned().collect()
    }
}
