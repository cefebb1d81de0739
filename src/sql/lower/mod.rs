//! Lowers a logical plan to a stream plan, or says why a flow cannot run it.
//!
//! On the way it tracks whether a stream retracts rows, and which columns carry event time or window bounds.

mod aggregate;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use tidegate_actors::operator::window::Windows;

use super::errors::from_datafusion;
use super::expression::{compile, conform, is_subquery, pick, unaliased};
use super::window::{BOUND_COLUMNS, WindowNode};
use super::{Planner, Relation};
use crate::catalog::{Column, SqlType, TableKind};
use crate::connector::Connector;
use crate::connector::scan::TimeColumn;
use crate::error::{Error, Result, refuse};
use crate::plan::{FIRST_OPERATOR_STATE, Node, Scalar, ScanNode, Step, StreamPlan};

/// What a column means for time.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Role {
    Plain,
    /// The watermark is about this column.
    EventTime,
    /// One of the [`BOUND_COLUMNS`], by its place there.
    Bound(Windows, usize),
}

/// The places of `window_start`, `window_end` and `window_time` in [`BOUND_COLUMNS`].
const START: usize = 0;
const END: usize = 1;
const TIME: usize = 2;

struct Stream {
    node: Node,
    roles: Vec<Role>,
    /// Whether it retracts rows. If so, its encoded key follows the columns that have roles.
    updating: bool,
}

impl Stream {
    fn then(self, step: Step) -> Self {
        Self { node: Node { step, inputs: vec![self.node] }, ..self }
    }

    fn project(self, mut columns: Vec<Scalar>, roles: Vec<Role>) -> Self {
        if self.updating {
            columns.push(pick(self.roles.len(), "(key)"));
        }
        Self { roles, ..self.then(Step::Project(columns)) }
    }

    fn role_of(&self, expr: &Expr, schema: &DFSchema) -> Role {
        column_index(expr, schema).map_or(Role::Plain, |index| self.roles[index])
    }
}

/// The column that an expression is, if it is no more than that.
fn column_index(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    if let Expr::Column(column) = unaliased(expr) { schema.maybe_index_of_column(column) } else { None }
}

/// Whether only a flow can run the top of `plan`: a scan, a window function, or the aggregate of one,
/// which a batch query would give the late rows too.
pub(crate) fn needs_flow(plan: &LogicalPlan) -> bool {
    fn is_windowed(plan: &LogicalPlan) -> bool {
        WindowNode::of(plan).is_some()
            || (!matches!(plan, LogicalPlan::Aggregate(_)) && plan.inputs().into_iter().any(is_windowed))
    }
    match plan {
        LogicalPlan::Aggregate(aggregate) => is_windowed(&aggregate.input),
        _ => Relation::of(plan).is_some() || WindowNode::of(plan).is_some(),
    }
}

/// One query's part in a flow: for each of the sink's columns, the query's column that fills it.
pub(crate) struct Target<'a> {
    pub(crate) plan: &'a LogicalPlan,
    pub(crate) sources: Vec<Option<usize>>,
}

impl<'a> Target<'a> {
    /// Fills a sink's columns in order.
    pub(crate) fn in_order(plan: &'a LogicalPlan) -> Self {
        Self { plan, sources: (0..plan.schema().fields().len()).map(Some).collect() }
    }
}

/// The lowering of one flow.
pub(crate) struct Lowering<'a> {
    planner: &'a Planner,
    next_state: u32,
}

impl<'a> Lowering<'a> {
    /// The plan that writes the rows of all `targets` to a sink with `columns`.
    pub(crate) fn flow(
        planner: &'a Planner,
        targets: &[Target<'_>],
        columns: Vec<Column>,
    ) -> Result<StreamPlan> {
        let mut lowering = Self { planner, next_state: FIRST_OPERATOR_STATE };
        let streams =
            targets.iter().map(|target| lowering.target(target, &columns)).collect::<Result<_>>()?;
        let Stream { mut node, updating, .. } = union(streams)?;
        drop_unused_watermarks(&mut node);
        Ok(StreamPlan { root: node, columns, updating })
    }

    fn state(&mut self) -> u32 {
        self.next_state += 1;
        self.next_state - 1
    }

    fn target(&mut self, Target { plan, sources }: &Target<'_>, columns: &[Column]) -> Result<Stream> {
        let stream = self.lower(plan, false)?;
        let mut is_as_it_is = sources.len() == stream.roles.len();
        for (place, (source, column)) in sources.iter().zip(columns).enumerate() {
            let given = source.map_or(&DataType::Null, |source| plan.schema().field(source).data_type());
            let wanted = column.sql_type.arrow();
            let fits = match SqlType::holding(given) {
                _ if given.is_null() || (given.is_numeric() && wanted.is_numeric()) => true,
                Some(SqlType::Date | SqlType::Timestamp(_) | SqlType::TimestampLtz(_))
                    if column.sql_type.is_timestamp() =>
                {
                    true
                }
                given => given == Some(column.sql_type),
            };
            if !fits {
                refuse!(
                    "the sink's column `{}` is a {}, and the query gives it a {}; columns go by position, so reorder them or CAST",
                    column.name,
                    column.sql_type,
                    SqlType::name_of(given)
                );
            }
            is_as_it_is &= *source == Some(place) && *given == wanted && column.nullable;
        }
        if is_as_it_is {
            return Ok(stream);
        }
        Ok(stream.project(
            sources.iter().zip(columns).map(|(source, column)| conform(*source, column)).collect(),
            vec![Role::Plain; columns.len()],
        ))
    }

    /// With `shares_panes`, the window function below is only grouped by, so its rows need not be copied.
    fn lower(&mut self, plan: &LogicalPlan, shares_panes: bool) -> Result<Stream> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(Relation::of(plan), scan),
            LogicalPlan::SubqueryAlias(alias) => self.lower(&alias.input, shares_panes),
            LogicalPlan::Filter(filter) => {
                let input = self.lower(&filter.input, shares_panes)?;
                let predicate = self.scalar(&filter.predicate, filter.input.schema(), &input)?;
                Ok(input.then(Step::Filter(predicate)))
            }
            LogicalPlan::Projection(projection) => {
                let (input, schema) =
                    (self.lower(&projection.input, shares_panes)?, projection.input.schema());
                if projection
                    .expr
                    .iter()
                    .map(|expr| column_index(expr, schema))
                    .eq((0..input.roles.len()).map(Some))
                {
                    return Ok(input);
                }
                let columns = projection
                    .expr
                    .iter()
                    .map(|expr| self.scalar(expr, schema, &input))
                    .collect::<Result<_>>()?;
                let roles = projection.expr.iter().map(|expr| input.role_of(expr, schema)).collect();
                Ok(input.project(columns, roles))
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Union(all) => {
                union(all.inputs.iter().map(|input| self.lower(input, false)).collect::<Result<_>>()?)
            }
            LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => {
                refuse!("a flow's result has no order; put ORDER BY and LIMIT in the SELECT that reads it")
            }
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => refuse!(
                "a flow must read a connector table; VALUES and a SELECT with no FROM work only as queries"
            ),
            LogicalPlan::Join(_) => {
                refuse!("a flow cannot join yet; a SELECT can join tables and materialized views")
            }
            LogicalPlan::Window(_) => refuse!(
                "a flow cannot run OVER windows yet; a SELECT can run them on tables and materialized views"
            ),
            _ => match WindowNode::of(plan) {
                Some(window) => self.window(window, shares_panes),
                None => refuse!("a flow cannot run this part of the query yet: {}", plan.display()),
            },
        }
    }

    fn scalar(&self, expr: &Expr, schema: &DFSchema, input: &Stream) -> Result<Scalar> {
        if expr.exists(|part| Ok(is_subquery(part))).map_err(from_datafusion)? {
            refuse!(
                "a flow cannot run subqueries in expressions yet; a SELECT can run them on tables and materialized views"
            );
        } else if input.updating && expr.is_volatile() {
            refuse!(
                "the clock or a random number cannot be used on a result that updates, since a retraction must repeat the row; use it before the GROUP BY"
            );
        }
        compile(expr, schema, &self.planner.state)
    }

    fn scan(&mut self, relation: Option<&Relation>, scan: &TableScan) -> Result<Stream> {
        let table = match relation {
            Some(Relation::Table(table)) if table.kind == TableKind::Connector => table,
            _ => refuse!(
                "a flow or a window can read only connector tables and views of them so far, and `{}` is not one; read it with a plain SELECT",
                scan.table_name
            ),
        };
        let connector = Connector::of(table)?;
        if let Some(why) = connector.unreadable() {
            refuse!("table `{}` cannot be read: {why}", table.label());
        }
        let projection = scan.projection.clone().unwrap_or_else(|| (0..table.columns.len()).collect());
        let exprs = projection
            .iter()
            .map(|&index| self.planner.column_expr(table, &table.columns[index]))
            .collect::<Result<Vec<_>>>()?;
        let is_used = |column: &Column| {
            exprs.iter().flat_map(Expr::column_refs).any(|used| used.name == column.folded_name())
        };
        let (wanted, fields): (Vec<_>, Vec<_>) = table
            .physical_columns()
            .iter()
            .enumerate()
            .filter(|(_, column)| is_used(column))
            .map(|(index, column)| (index, Field::new(column.folded_name(), column.sql_type.arrow(), true)))
            .unzip();
        let decoded =
            DFSchema::from_unqualified_fields(fields.into(), Default::default()).map_err(from_datafusion)?;
        let columns =
            exprs.iter().map(|expr| compile(expr, &decoded, &self.planner.state)).collect::<Result<_>>()?;
        let time = table.watermark.and_then(|watermark| {
            Some(TimeColumn {
                index: projection.iter().position(|&index| index == watermark.column)?,
                delay_ms: watermark.delay_ms,
            })
        });
        let roles = (0..projection.len())
            .map(
                |index| {
                    if time.is_some_and(|time| time.index == index) { Role::EventTime } else { Role::Plain }
                },
            )
            .collect();
        let scan =
            ScanNode { table: Arc::clone(table), connector, wanted, columns, time, state: self.state() };
        Ok(Stream {
            node: Node { step: Step::Scan(Box::new(scan)), inputs: Vec::new() },
            roles,
            updating: false,
        })
    }

    fn window(&mut self, window: &WindowNode, shares_panes: bool) -> Result<Stream> {
        let (input, schema) = (self.lower(&window.input, false)?, window.input.schema());
        let time = schema.index_of_column(&window.time).map_err(from_datafusion)?;
        if !matches!(input.roles[time], Role::EventTime | Role::Bound(_, TIME)) {
            let name = &window.time.name;
            let message = format!(
                "`{name}` has no watermark, so its windows could never close. Declare WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND in its table, and pass the column on unchanged"
            );
            return Err(Error::invalid(message).at(window.place()));
        }
        let kept = input.roles.iter().map(|&role| {
            if matches!(role, Role::EventTime | Role::Bound(_, TIME)) { Role::EventTime } else { Role::Plain }
        });
        let roles = kept.chain([START, END, TIME].map(|bound| Role::Bound(window.windows, bound))).collect();
        if !shares_panes {
            return Ok(Stream { roles, ..input.then(Step::Expand(window.windows, time)) });
        }
        // The event time stands in for each bound until the aggregate, which makes the real ones.
        let columns = schema
            .fields()
            .iter()
            .enumerate()
            .map(|(index, field)| pick(index, field.name()))
            .chain(BOUND_COLUMNS.map(|name| pick(time, name)));
        Ok(input.project(columns.collect(), roles))
    }
}

fn union(mut streams: Vec<Stream>) -> Result<Stream> {
    if streams.len() == 1 {
        return Ok(streams.remove(0));
    } else if streams.iter().any(|stream| stream.updating) {
        refuse!("a flow cannot unite results that update yet; put the UNION ALL before the GROUP BY");
    }
    let shared = |(index, &role): (usize, &Role)| {
        if streams.iter().all(|stream| stream.roles[index] == role) { role } else { Role::Plain }
    };
    let roles = streams[0].roles.iter().enumerate().map(shared).collect();
    Ok(Stream {
        node: Node { step: Step::UnionAll, inputs: streams.into_iter().map(|stream| stream.node).collect() },
        roles,
        updating: false,
    })
}

/// A scan keeps a watermark only below a window aggregate. Other queries have no late rows and no end.
fn drop_unused_watermarks(node: &mut Node) {
    match &mut node.step {
        Step::Scan(scan) => scan.time = None,
        Step::Aggregate(aggregate) if aggregate.panes.is_some() => {}
        _ => node.inputs.iter_mut().for_each(drop_unused_watermarks),
    }
}
