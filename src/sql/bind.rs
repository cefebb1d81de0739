//! Binds queries to the catalog, and optimizes them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, EmptyRelation, Expr, ExprSchemable, HigherOrderUDF, LogicalPlan, LogicalPlanBuilder,
    ScalarUDF, TableSource, WindowUDF, cast,
};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::rewrite_set_comparison::RewriteSetComparison;
use datafusion::optimizer::scalar_subquery_to_join::ScalarSubqueryToJoin;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Analyzer, Optimizer, OptimizerContext, OptimizerRule};
use datafusion::prelude::SessionConfig;
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;
use tidegate_actors::operator::time::Zone;

use super::errors::{from_datafusion, into_datafusion};
use super::expansion::{BoundFilters, Expansion};
use super::functions::{flink_functions, native_aggregates};
use super::node::CustomOperator;
use super::relation::Relations;
use super::statement::ColumnValue;
use super::text::parse_expr;
use super::types::FlinkTypes;
use super::{Query, TableDefinition, expression, pattern, rules, subquery};
use crate::catalog::{Catalog, Column, SqlType, StoredQuery, TableInfo, TableKind, TableName, ViewInfo};
use crate::error::{Error, Result, did_you_mean, refuse};

/// The schema of the system tables, in every catalog.
pub(crate) const SYSTEM_SCHEMA: &str = "system";

/// What a name in `FROM` stands for.
#[derive(Debug)]
pub(crate) enum Relation {
    /// A table or a materialized view.
    Table(Arc<TableInfo>),
    System(&'static str, SchemaRef),
    View(LogicalPlan),
}

impl Relation {
    pub(crate) fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::TableScan(scan) = plan {
            (&*scan.source as &dyn std::any::Any).downcast_ref()
        } else {
            None
        }
    }
}

fn schema_of(columns: &[Column]) -> Schema {
    Schema::new(
        columns
            .iter()
            .map(|column| Field::new(column.folded_name(), column.sql_type.arrow(), true))
            .collect::<Vec<_>>(),
    )
}

impl TableSource for Relation {
    fn schema(&self) -> SchemaRef {
        match self {
            Self::Table(table) => Arc::new(schema_of(&table.columns)),
            Self::System(_, schema) => Arc::clone(schema),
            Self::View(plan) => Arc::clone(plan.schema().inner()),
        }
    }

    fn get_logical_plan(&self) -> Option<std::borrow::Cow<'_, LogicalPlan>> {
        if let Self::View(plan) = self { Some(std::borrow::Cow::Borrowed(plan)) } else { None }
    }
}

/// How the names of tables are understood.
#[derive(Clone, Copy)]
pub(crate) enum Names<'a> {
    /// As they are now, from a session's catalog and schema.
    Current { catalog: &'a str, schema: &'a str },
    /// As they were when a query was stored.
    Stored(&'a BTreeMap<String, u32>),
}

/// A query that is bound and optimized.
pub(crate) struct Bound {
    pub(crate) plan: LogicalPlan,
    /// Its columns' names, as they were written.
    pub(crate) names: Vec<String>,
    pub(crate) stored: StoredQuery,
    /// The tables and views that it reads, also through views.
    pub(crate) sources: BTreeSet<u32>,
}

impl Bound {
    /// Its columns as those of a new table or view, under `names` if any are given.
    pub(crate) fn columns(&self, names: &[String]) -> Result<Vec<Column>> {
        if !names.is_empty() && names.len() != self.names.len() {
            refuse!(
                "{} column names are listed, and the query has {} columns",
                names.len(),
                self.names.len()
            );
        }
        let mut columns: Vec<Column> = Vec::new();
        for (name, field) in
            if names.is_empty() { &self.names } else { names }.iter().zip(self.plan.schema().fields())
        {
            let Some(sql_type) = SqlType::holding(field.data_type()) else {
                refuse!(
                    "column `{name}` has the type {}, which a table cannot hold; CAST it",
                    field.data_type()
                )
            };
            if columns.iter().any(|column| column.folded_name() == name.to_lowercase()) {
                refuse!("the query has two columns called `{name}`; rename one with AS");
            }
            columns.push(Column::new(name, sql_type));
        }
        Ok(columns)
    }
}

/// The settings that change what a query means.
#[derive(Default)]
pub(crate) struct Semantics {
    /// With its name, unless it is UTC.
    pub(crate) zone: Option<(String, Zone)>,
    pub(crate) ttl_ms: Option<i64>,
    pub(crate) idle_timeout: Option<Duration>,
}

/// What a program has added to the SQL.
#[derive(Clone, Default)]
pub(crate) struct Extensions {
    pub(crate) functions: Vec<ScalarUDF>,
    pub(crate) aggregates: Vec<AggregateUDF>,
    pub(crate) operators: HashMap<String, Arc<CustomOperator>>,
}

/// DataFusion, set up for Flink's SQL.
pub(crate) struct Planner {
    pub(crate) state: SessionState,
    expr_planners: Vec<Arc<dyn ExprPlanner>>,
    relation_planners: Vec<Arc<dyn RelationPlanner>>,
    system_tables: Vec<(&'static str, SchemaRef)>,
}

impl Planner {
    /// Batch queries sort and join within `batch_memory_bytes`.
    pub(crate) fn new(
        system_tables: Vec<(&'static str, SchemaRef)>,
        batch_memory_bytes: usize,
        extensions: Extensions,
    ) -> Result<Self> {
        let mut config = SessionConfig::new()
            .with_target_partitions(1)
            .with_create_default_catalog_and_schema(false)
            .with_sort_spill_reservation_bytes(batch_memory_bytes / 8);
        // It fails on a field of a column that a projection has renamed, and no scan here could use it.
        config.options_mut().optimizer.enable_leaf_expression_pushdown = false;
        let parser = &mut config.options_mut().sql_parser;
        parser.parse_float_as_decimal = true;
        parser.collect_spans = true;
        parser.default_null_ordering = "nulls_min".to_owned();
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_limit(batch_memory_bytes, 1.0)
            .build_arc()
            .map_err(from_datafusion)?;
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime)
            .with_default_features()
            .with_analyzer_rules(rules::analyzer_rules(None))
            .build();
        for function in flink_functions().chain(pattern::helpers()) {
            state.register_udf(Arc::new(function)).map_err(from_datafusion)?;
        }
        for function in native_aggregates() {
            state.register_udaf(Arc::new(function)).map_err(from_datafusion)?;
        }
        // A program's function wins over a built-in one, also one that a later release adds.
        for function in extensions.functions {
            state.register_udf(Arc::new(function)).map_err(from_datafusion)?;
        }
        for function in extensions.aggregates {
            state.deregister_udf(function.name()).map_err(from_datafusion)?;
            state.register_udaf(Arc::new(function)).map_err(from_datafusion)?;
        }
        let own: [Arc<dyn ExprPlanner>; 2] = [Arc::new(rules::NamedArguments), Arc::new(rules::FieldNames)];
        let expr_planners = [&own, state.expr_planners()].concat();
        Ok(Self {
            state,
            expr_planners,
            relation_planners: vec![Arc::new(Relations(extensions.operators))],
            system_tables,
        })
    }

    fn analyze(&self, plan: LogicalPlan, semantics: &Semantics) -> Result<LogicalPlan> {
        let (options, analyzer) = (
            self.state.config_options(),
            Analyzer::with_rules(rules::analyzer_rules(semantics.zone.clone())),
        );
        let analyzed = || {
            analyzer.execute_and_check(
                subquery::rewrite(rules::check_casts(plan, options)?)?,
                options,
                |_, _| {},
            )
        };
        analyzed().map_err(from_datafusion)
    }

    /// Applies the rules that keep a flow's meaning. A batch query gets DataFusion's others later.
    fn optimize(&self, plan: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        let mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = vec![
            Arc::new(RewriteSetComparison::new()),
            Arc::new(SimplifyExpressions::new()),
            Arc::new(ReplaceDistinctWithAggregate::new()),
        ];
        let joins = |part: &LogicalPlan| {
            Ok(matches!(part, LogicalPlan::Join(_))
                || part
                    .expressions()
                    .iter()
                    .any(|expr| expr.exists(|part| Ok(expression::is_subquery(part))).unwrap_or(true)))
        };
        // Below a projection, a filter computes its values a second time, so filters move only for the sake of a join.
        if plan.exists(joins)? {
            rules.push(Arc::new(DecorrelatePredicateSubquery::new()));
            rules.extend(
                (!subquery::may_have_several_values(&plan))
                    .then(|| Arc::new(ScalarSubqueryToJoin::new()) as _),
            );
            rules.extend([
                Arc::new(ExtractEquijoinPredicate::new()) as Arc<dyn OptimizerRule + Send + Sync>,
                Arc::new(EliminateCrossJoin::new()),
                Arc::new(BoundFilters),
                Arc::new(PushDownFilter::new()),
            ]);
        }
        let mut options = ConfigOptions::clone(self.state.config_options());
        options.optimizer.enable_physical_uncorrelated_scalar_subquery = false;
        let context = OptimizerContext::new_with_config_options(Arc::new(options));
        let plan = Optimizer::with_rules(rules).optimize(plan, &context, |_, _| {})?;
        Optimizer::with_rules(vec![
            Arc::new(CommonSubexprEliminate::new()),
            Arc::new(OptimizeProjections::new()),
        ])
        .optimize(plan, &context, |_, _| {})
    }

    pub(crate) fn bind(
        &self,
        catalog: &Catalog,
        names: Names<'_>,
        query: &Query,
        semantics: &Semantics,
    ) -> Result<Bound> {
        let binder = Binder::new(self, Some((catalog, names)));
        let plan = self.analyze(binder.plan(query)?, semantics)?;
        let seen = binder.seen.into_inner();
        let spell = |field: &Arc<Field>| {
            query
                .spellings
                .get(field.name())
                .or(seen.spellings.get(field.name()))
                .unwrap_or(field.name())
                .clone()
        };
        Ok(Bound {
            names: plan.schema().fields().iter().map(spell).collect(),
            plan: self.optimize(plan).map_err(from_datafusion)?,
            stored: StoredQuery { sql: query.sql.clone(), tables: seen.tables },
            sources: seen.sources,
        })
    }

    /// The types that a query's own expressions give its parameters, by their places.
    pub(crate) fn parameter_types(
        &self,
        catalog: &Catalog,
        names: Names<'_>,
        query: &Query,
    ) -> BTreeMap<usize, SqlType> {
        let plan =
            (query.parameter_count() > 0).then(|| Binder::new(self, Some((catalog, names))).plan(query).ok());
        plan.flatten().as_ref().map(super::parameter_types).unwrap_or_default()
    }

    pub(crate) fn bind_stored(
        &self,
        catalog: &Catalog,
        stored: &StoredQuery,
        semantics: &Semantics,
    ) -> Result<Bound> {
        self.bind(catalog, Names::Stored(&stored.tables), &Query::parse(&stored.sql)?, semantics)
            .map_err(Error::unplaced)
    }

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

/// What a query turned out to name.
#[derive(Default)]
struct Seen {
    tables: BTreeMap<String, u32>,
    sources: BTreeSet<u32>,
    /// How the tables spell their columns.
    spellings: HashMap<String, String>,
}

struct Binder<'a> {
    planner: &'a Planner,
    /// Absent for a computed column, which names no table.
    scope: Option<(&'a Catalog, Names<'a>)>,
    seen: RefCell<Seen>,
    expansion: RefCell<Expansion>,
}

impl<'a> Binder<'a> {
    fn new(planner: &'a Planner, scope: Option<(&'a Catalog, Names<'a>)>) -> Self {
        Self { planner, scope, seen: RefCell::default(), expansion: RefCell::default() }
    }

    fn plan(&self, query: &Query) -> Result<LogicalPlan> {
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
