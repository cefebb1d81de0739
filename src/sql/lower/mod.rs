//! Lowers a logical plan to a stream plan, or says why a flow cannot run it.
//!
//! A changelog is a bag of rows, so any operator takes any other's output. [`stream`] tracks what more is known of one.

mod aggregate;
mod call;
mod join;
mod lookup;
mod over;
mod pattern;
mod predicate;
mod rank;
mod scan;
mod sink;
mod stream;
mod window;

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, NullHandling};
use datafusion::logical_expr::{self, Expr, ExprSchemable, Filter, LogicalPlan, Projection, SortExpr};
pub(crate) use sink::{SinkNeeds, Target};
use tidegate_actors::operator::{Calc, Map, Unnest};

use self::rank::RankLimit;
use self::stream::{Op, Role, Stream, Value, output};
use super::errors::from_datafusion;
use super::expression::{compile, is_subquery, unaliased};
use super::node::{FlowNode, Kind};
use super::{Planner, Relation, Semantics};
use crate::catalog::TableKind;
use crate::error::{Error, Place, Result, refuse};
use crate::plan::{Step, Timing};

/// The column that an expression is, if it is no more than that.
fn column_index(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    if let Expr::Column(column) = unaliased(expr) { schema.maybe_index_of_column(column) } else { None }
}

fn columns_in<'e>(expr: &'e Expr, schema: &'e DFSchema) -> impl Iterator<Item = usize> + 'e {
    expr.column_refs().into_iter().filter_map(|column| schema.maybe_index_of_column(column))
}

/// Points an error at the first column that `exprs` name, unless it has a place.
fn placed<'e>(error: Error, exprs: impl IntoIterator<Item = &'e Expr>) -> Error {
    let spans = exprs.into_iter().flat_map(Expr::column_refs).filter_map(|column| column.spans().first());
    match spans.map(|span| (span.start.line, span.start.column)).min() {
        Some((line, column)) => error.at(Place { line, column }),
        None => error,
    }
}

fn is_connector(plan: &LogicalPlan) -> bool {
    matches!(Relation::of(plan), Some(Relation::Table(table)) if table.kind == TableKind::Connector)
}

/// Whether only a flow can run the top of `plan`: a scan of a connector, a function of a table, or the aggregate
/// of a window, which a batch query would give the late rows too.
pub(crate) fn needs_flow(plan: &LogicalPlan) -> bool {
    fn is_windowed(plan: &LogicalPlan) -> bool {
        FlowNode::of(plan).is_some_and(|node| matches!(*node.kind, Kind::Window(_)))
            || (!matches!(plan, LogicalPlan::Aggregate(_)) && plan.inputs().into_iter().any(is_windowed))
    }
    match plan {
        LogicalPlan::Aggregate(aggregate) => is_windowed(&aggregate.input),
        _ => is_connector(plan) || FlowNode::of(plan).is_some(),
    }
}

/// Whether any part of `plan` needs a flow.
pub(crate) fn has_stream(plan: &LogicalPlan) -> bool {
    plan.exists(|part| Ok(is_connector(part) || FlowNode::of(part).is_some())).unwrap_or(true)
}

/// What the steps above want of a stream. It reaches down through filters and projections.
#[derive(Clone, Default)]
struct Want {
    /// The window function below is only grouped by, so its rows need not be copied.
    shares_panes: bool,
    /// Each change stands for a version of its key, as the right side of a temporal join needs.
    versions: bool,
    /// The greatest values that some columns may have.
    ranks: Vec<RankLimit>,
    /// The columns that nothing reads.
    unused: Vec<usize>,
    /// An `OFFSET` and a `LIMIT`, for the sort below.
    page: Option<(usize, usize)>,
}

/// The lowering of one flow.
pub(crate) struct Lowering<'a> {
    planner: &'a Planner,
    semantics: &'a Semantics,
    /// Whether what can be had either way should only gain rows: a stored table with no key, and a key's first row by event time.
    prefers_appends: bool,
    warnings: Vec<String>,
}

impl Lowering<'_> {
    fn lower(&mut self, plan: &LogicalPlan, want: Want) -> Result<Stream> {
        self.lower_top(plan, want).map_err(|error| match FlowNode::of(plan) {
            Some(node) => error.at(node.place()),
            None => placed(error, &plan.expressions()),
        })
    }

    fn lower_top(&mut self, plan: &LogicalPlan, want: Want) -> Result<Stream> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(Relation::of(plan), scan, want.versions),
            LogicalPlan::SubqueryAlias(alias) => self.lower(&alias.input, want),
            LogicalPlan::Filter(filter) => self.filter(filter, want),
            LogicalPlan::Projection(projection) => self.projection(projection, want),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Window(window) => self.over(window, &want),
            LogicalPlan::Unnest(unnest) => self.unnest(unnest),
            LogicalPlan::Union(all) => {
                Ok(union(all.inputs.iter().map(|input| self.input(input)).collect::<Result<_>>()?))
            }
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Sort(sort) => self.sort(sort, want.page),
            LogicalPlan::Values(values) => self.values(&values.values, &values.schema),
            LogicalPlan::EmptyRelation(empty) => {
                self.values(&vec![Vec::new(); usize::from(empty.produce_one_row)], &empty.schema)
            }
            _ if let Some(node) = FlowNode::of(plan) => match &*node.kind {
                Kind::Window(spec) => self.window(node, spec, want.shares_panes),
                &Kind::Temporal(kind) => self.temporal_join(node, kind),
                Kind::Pattern(spec) => self.pattern(node, spec),
                &Kind::Lookup(kind) => self.lookup_join(node, kind),
                Kind::Operator(operator, has_time, side_keys) => {
                    self.custom(node, operator, *has_time, side_keys)
                }
            },
            _ => refuse!("a flow cannot run this part of the query: {}", plan.display()),
        }
    }

    fn input(&mut self, plan: &LogicalPlan) -> Result<Stream> {
        self.lower(plan, Want::default())
    }

    /// An input of an operator that goes by time.
    fn timed_input(&mut self, plan: &LogicalPlan) -> Result<Stream> {
        let before = std::mem::replace(&mut self.prefers_appends, true);
        let input = self.input(plan);
        self.prefers_appends = before;
        input
    }

    /// Compiles an expression over a stream whose first columns are those of `schema`.
    fn value(&self, expr: &Expr, schema: &DFSchema, input: &Stream) -> Result<Value> {
        if let Some(column) = column_index(expr, schema) {
            let mut value = input.columns[column].clone();
            value.scalar.sql.clone_from(schema.field(column).name());
            return Ok(value);
        } else if input.updating() && expr.is_volatile() {
            refuse!(
                "the clock or a random number cannot be used on rows that update, since a retraction must repeat the row; use it on the rows before they do"
            );
        }
        // A row's number becomes a BIGINT, and still tells rows apart.
        let source =
            rank::rank_column(expr, schema).filter(|&column| input.columns[column].data_type.is_integer());
        Ok(Value { source, ..self.computed(expr, schema)? })
    }

    fn computed(&self, expr: &Expr, schema: &DFSchema) -> Result<Value> {
        if expr.exists(|part| Ok(is_subquery(part))).map_err(from_datafusion)? {
            refuse!(
                "a flow cannot run this subquery. It runs IN, EXISTS, and a subquery for a value that is one aggregate; write others as a JOIN"
            );
        }
        let is_clock = matches!(unaliased(expr), Expr::ScalarFunction(call) if call.name() == "proctime");
        Ok(Value {
            scalar: compile(expr, schema, &self.planner.state)?,
            data_type: expr.get_type(schema).map_err(from_datafusion)?,
            role: if is_clock { Role::ProcessingTime } else { Role::Plain },
            source: None,
        })
    }

    fn values_of<'e>(
        &self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        schema: &DFSchema,
        input: &Stream,
    ) -> Result<Vec<Value>> {
        exprs
            .into_iter()
            .map(|expr| self.value(expr, schema, input).map_err(|error| placed(error, [expr])))
            .collect()
    }

    fn order(
        &self,
        order: &[SortExpr],
        schema: &DFSchema,
        input: &Stream,
    ) -> Result<Vec<(Value, arrow::compute::SortOptions)>> {
        let part = |sort: &SortExpr| {
            Ok((
                self.value(&sort.expr, schema, input)?,
                arrow::compute::SortOptions::new(!sort.asc, sort.nulls_first),
            ))
        };
        order.iter().map(part).collect()
    }

    fn filter(&mut self, Filter { predicate, input, .. }: &Filter, mut want: Want) -> Result<Stream> {
        let (schema, versions) = (input.schema(), want.versions);
        want.page = None;
        rank::add_limits(predicate, schema, &mut want);
        let scan = if let LogicalPlan::SubqueryAlias(alias) = &**input { &alias.input } else { input };
        let mut input = self.lower(input, want)?;
        if let Some(Relation::Table(table)) = Relation::of(scan).filter(|_| is_connector(scan)) {
            input.node.narrow(predicate::predicate(predicate, false, &table.physical_columns()));
        }
        let predicate = self.value(predicate, schema, &input)?;
        let (label, meaning, predicate) = (
            format!("Filter {}", predicate.scalar.sql),
            format!("{:?}", predicate.scalar.reads),
            predicate.expression(),
        );
        let op = match versions {
            true => Op::new(label, Timing::Passes, move |_| Ok(Map::filter_versions(Arc::clone(&predicate)))),
            false => Op::new(label, Timing::Passes, move |_| Ok(Calc::filter(Arc::clone(&predicate)))),
        };
        Ok(input.then(op.meaning(meaning)))
    }

    fn projection(
        &mut self,
        Projection { expr: exprs, input, schema: own, .. }: &Projection,
        mut want: Want,
    ) -> Result<Stream> {
        let schema = input.schema();
        let used = exprs.iter().enumerate().filter(|(place, _)| !want.unused.contains(place));
        let used: Vec<_> = used.flat_map(|(_, expr)| columns_in(expr, schema)).collect();
        want.unused = (0..schema.fields().len()).filter(|column| !used.contains(column)).collect();
        want.ranks.retain_mut(|limit| {
            rank::rank_column(&exprs[limit.column], schema).map(|column| limit.column = column).is_some()
        });
        let input = self.lower(input, want)?;
        let values = self.values_of(exprs, schema, &input)?;
        let mut stream = input.project(values);
        stream
            .columns
            .iter_mut()
            .zip(own.fields())
            .for_each(|(column, field)| column.scalar.sql.clone_from(field.name()));
        Ok(stream)
    }

    fn unnest(&mut self, unnest: &logical_expr::Unnest) -> Result<Stream> {
        let (input, lists) = (self.input(&unnest.input)?, &unnest.list_type_columns);
        if !unnest.struct_type_columns.is_empty() || lists.iter().any(|(_, list)| list.depth != 1) {
            refuse!("a flow can UNNEST only one level of an array; write CROSS JOIN UNNEST(...) for each");
        }
        let (places, nulls): (Vec<_>, _) =
            (lists.iter().map(|&(column, _)| column).collect(), unnest.options.null_handling);
        let columns = input
            .columns
            .iter()
            .zip(unnest.schema.fields())
            .map(|(column, field)| output(field.name(), field.data_type().clone(), column.role));
        let (columns, updating): (Vec<_>, _) = (columns.collect(), input.updating());
        let keeps = (nulls != NullHandling::Drop, nulls == NullHandling::PreserveAndExpandEmpty);
        let op = Op::new("Unnest", Timing::Passes, move |space| {
            Ok(Unnest::new(space.environment, places.clone(), keeps.0, keeps.1))
        });
        Ok(input.becomes(op.meaning(format!("{keeps:?}")), columns, updating))
    }
}

fn union(mut streams: Vec<Stream>) -> Stream {
    if streams.len() == 1 {
        return streams.remove(0);
    }
    let shared = |(index, column): (usize, &Value)| {
        let roles = || streams.iter().map(|stream| stream.columns[index].role);
        column.clone().with_role(match column.role {
            role if roles().all(|other| other == role) => role,
            _ if roles().all(|role| role.as_time() == Role::EventTime) => Role::EventTime,
            _ => Role::Plain,
        })
    };
    let (columns, updating): (Vec<_>, _) =
        (streams[0].columns.iter().enumerate().map(shared).collect(), streams.iter().any(Stream::updating));
    let inputs = streams.into_iter().map(|stream| stream.node).collect();
    Stream::new(Op::of(Step::Union, "Union all".to_owned()).node(inputs, updating), columns)
}
