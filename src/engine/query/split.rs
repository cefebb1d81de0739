//! Splits a query's plan into temporary flows and the batch query that reads them.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, stream};

use super::Chunks;
use super::scope::Scope;
use crate::catalog::{Column, SqlType, TableKind};
use crate::engine::flows::rows_of;
use crate::error::{Result, refuse};
use crate::plan::StreamPlan;
use crate::sql::{Lowering, Planner, Relation, Target, from_datafusion, into_datafusion, needs_flow};

/// The flow that gives all the rows of `plan`, or why there is none.
pub(super) fn as_flow(planner: &Planner, plan: &LogicalPlan) -> Result<StreamPlan> {
    let columns = plan.schema().fields().iter().map(|field| match SqlType::holding(field.data_type()) {
        Some(sql_type) => Ok(Column::new(field.name(), sql_type)),
        None => refuse!(
            "a flow cannot give `{}`, which has the type {}; CAST it",
            field.name(),
            field.data_type()
        ),
    });
    Lowering::flow(planner, &[Target::in_order(plan)], columns.collect::<Result<_>>()?)
}

pub(super) struct Split {
    pub(super) batch: LogicalPlan,
    pub(super) flows: Vec<Arc<StreamPlan>>,
}

impl Split {
    /// Nothing is read until the batch query runs.
    pub(super) fn of(scope: &Arc<Scope>, plan: LogicalPlan) -> Result<Self> {
        let mut flows = Vec::new();
        let batch = plan.transform_down_with_subqueries(|plan| {
            Ok(match replace(scope, &plan, &mut flows).map_err(into_datafusion)? {
                Some(scan) => Transformed::new(scan, true, TreeNodeRecursion::Jump),
                None => Transformed::no(plan),
            })
        });
        Ok(Self { batch: batch.map_err(from_datafusion)?.data, flows })
    }

    /// Whether the batch query passes each row on without waiting for the last.
    pub(super) fn streams(&self) -> bool {
        let waits = |plan: &LogicalPlan| {
            Ok(!matches!(
                plan,
                LogicalPlan::Projection(_)
                    | LogicalPlan::SubqueryAlias(_)
                    | LogicalPlan::Limit(_)
                    | LogicalPlan::TableScan(_)
            ))
        };
        matches!(&self.flows[..], [flow] if !flow.updating)
            && self.batch.exists(waits).is_ok_and(|waits| !waits)
    }
}

/// The scan that takes the place of `plan`, if that is a table or can be a flow.
fn replace(
    scope: &Arc<Scope>,
    plan: &LogicalPlan,
    flows: &mut Vec<Arc<StreamPlan>>,
) -> Result<Option<LogicalPlan>> {
    let scope = Arc::clone(scope);
    let types_of =
        |columns: &[Column]| columns.iter().map(|column| column.sql_type.arrow()).collect::<Vec<_>>();
    let (name, types, open): (_, Vec<_>, Open) = match Relation::of(plan) {
        Some(&Relation::System(name, ref schema)) => {
            let types = schema.fields().iter().map(|field| field.data_type().clone()).collect();
            (
                name.to_owned(),
                types,
                Box::new(move || stream::iter([scope.engine.system_table(name)]).boxed()),
            )
        }
        Some(Relation::Table(view)) if view.kind == TableKind::MaterializedView => {
            let (table, types) = (rows_of(view.id), types_of(&view.columns));
            (view.label(), types.clone(), Box::new(move || scope.stored_rows(table, types.clone())))
        }
        _ => match as_flow(&scope.engine.planner, plan) {
            // Above an aggregate, an expression could fail on a total that is not the final one.
            Ok(flow) if flow.updating && !matches!(plan, LogicalPlan::Aggregate(_)) => return Ok(None),
            Ok(flow) => {
                let flow = Arc::new(flow);
                flows.push(Arc::clone(&flow));
                let rows =
                    Rows::new(types_of(&flow.columns), Box::new(move || scope.final_rows(Arc::clone(&flow))));
                return rows
                    .scan_as(&format!("flow_{}", flows.len()), plan, None)
                    .map(Some)
                    .map_err(from_datafusion);
            }
            Err(refusal) if needs_flow(plan) && matches!(plan, LogicalPlan::Aggregate(_)) => {
                return Err(refusal.about("the aggregate of a window runs as a flow"));
            }
            Err(refusal) if needs_flow(plan) => return Err(refusal),
            Err(_) => return Ok(None),
        },
    };
    let picked = if let LogicalPlan::TableScan(scan) = plan { scan.projection.as_deref() } else { None };
    Rows::new(types, open).scan_as(&name, plan, picked).map(Some).map_err(from_datafusion)
}

type Open = Box<dyn Fn() -> Chunks + Send + Sync>;

/// Chunks as a table of DataFusion's, with the columns `c0`, `c1` and so on.
struct Rows {
    schema: SchemaRef,
    open: Open,
}

impl Rows {
    fn new(types: Vec<DataType>, open: Open) -> Self {
        let fields = types
            .into_iter()
            .enumerate()
            .map(|(index, data_type)| Field::new(format!("c{index}"), data_type, true));
        Self { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), open }
    }

    /// A scan of the `picked` columns, or else of all, with the names and types that `original` has.
    fn scan_as(
        self,
        name: &str,
        original: &LogicalPlan,
        picked: Option<&[usize]>,
    ) -> datafusion::error::Result<LogicalPlan> {
        let schema = Arc::clone(&self.schema);
        let columns = original.schema().iter().enumerate().map(|(place, (qualifier, wanted))| {
            let given = schema.field(picked.map_or(place, |picked| picked[place]));
            let value = match wanted.data_type() {
                DataType::Null => lit(ScalarValue::Null),
                same if same == given.data_type() => ident(given.name()),
                other => cast(ident(given.name()), other.clone()),
            };
            value.alias_qualified(qualifier.cloned(), wanted.name())
        });
        let table = StreamingTable::try_new(Arc::clone(&schema), vec![Arc::new(self)])?;
        LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(Arc::new(table)), None)?
            .project(columns.collect::<Vec<_>>())?
            .build()
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("schema", &self.schema).finish_non_exhaustive()
    }
}

impl PartitionStream for Rows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.schema);
        let batches = (self.open)().map(move |chunk| {
            let chunk = chunk.map_err(into_datafusion)?;
            let options = RecordBatchOptions::new().with_row_count(Some(chunk.len()));
            Ok(RecordBatch::try_new_with_options(Arc::clone(&schema), chunk.columns().to_vec(), &options)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}
