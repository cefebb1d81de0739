//! Binds queries to the catalog, and optimizes them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::{ExprPlanner, RelationPlanner};
use datafusion::logical_expr::{AggregateUDF, LogicalPlan, ScalarUDF, TableSource};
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
use tidegate_actors::operator::time::Zone;

use super::binder::Binder;
use super::errors::from_datafusion;
use super::expansion::BoundFilters;
use super::functions::{flink_functions, native_aggregates};
use super::node::CustomOperator;
use super::planners::{FieldNames, NamedArguments};
use super::relation::Relations;
use super::{Query, expression, pattern, rules, subquery};
use crate::catalog::{Catalog, Column, SqlType, StoredQuery, TableInfo};
use crate::error::{Error, Result, refuse};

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

pub(super) fn schema_of(columns: &[Column]) -> Schema {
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
    pub(super) expr_planners: Vec<Arc<dyn ExprPlanner>>,
    pub(super) relation_planners: Vec<Arc<dyn RelationPlanner>>,
    pub(super) system_tables: Vec<(&'static str, SchemaRef)>,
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
        let own: [Arc<dyn ExprPlanner>; 2] = [Arc::new(NamedArguments), Arc::new(FieldNames)];
        let expr_planners = [&own, state.expr_planners()].concat();
        Ok(Self {
            state,
            expr_planners,
            relation_planners: vec![Arc::new(Relations(extensions.operators))],
            system_tables,
        })
    }

    pub(super) fn analyze(&self, plan: LogicalPlan, semantics: &Semantics) -> Result<LogicalPlan> {
        let (options, analyzer) = (
            self.state.config_options(),
            Analyzer::with_rules(rules::analyzer_rules(semantics.zone.clone())),
        );
        let analyzed = || {
            analyzer.execute_and_check(
                subquery::rewrite(rules::flink_casts(plan, options)?)?,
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
}
