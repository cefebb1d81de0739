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
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, stream};
use tidegate_actors::state::RowCodec;

use super::Chunks;
use super::point::point_read;
use super::scope::Scope;
use crate::catalog::{Column, SqlType, TableInfo};
use crate::error::{Result, refuse};
use crate::plan::StreamPlan;
use crate::sql::{
    Lowering, Relation, SinkNeeds, Target, from_datafusion, has_stream, into_datafusion, needs_flow,
    reshape_to,
};

/// The flow that gives all the rows of `plan`, or why there is none.
pub(super) fn as_flow(scope: &Scope, plan: &LogicalPlan) -> Result<StreamPlan> {
    let columns = plan.schema().fields().iter().map(|field| match SqlType::holding(field.data_type()) {
        Some(sql_type) => Ok(Column::new(field.name(), sql_type)),
        None => refuse!(
            "a flow cannot give `{}`, which has the type {}; CAST it",
            field.name(),
            field.data_type()
        ),
    });
    let flow = Lowering::flow(
        &scope.engine.planner,
        &scope.semantics,
        &[Target::in_order(plan)],
        SinkNeeds::any(columns.collect::<Result<_>>()?),
    )?;
    scope.engine.cluster().map_or(Ok(()), |cluster| cluster.check_inputs(&flow)).map(|()| flow)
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
        matches!(&self.flows[..], [flow] if !flow.updating())
            && self.batch.exists(waits).is_ok_and(|waits| !waits)
    }
}

/// Whether the batch query should do the top of `plan`, though `flow` can. A flow's rows have no order, and an
/// expression above rows that update could fail on a value that is not the final one.
fn is_better_in_batch(plan: &LogicalPlan, flow: &StreamPlan) -> bool {
    fn limits_ranks(plan: &LogicalPlan) -> bool {
        match plan {
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
                limits_ranks(plan.inputs()[0])
            }
            _ => matches!(plan, LogicalPlan::Window(_)),
        }
    }
    match plan {
        LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => true,
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => flow.updating(),
        LogicalPlan::Filter(_) => flow.updating() && !limits_ranks(plan),
        _ => false,
    }
}

/// The scan that takes the place of `plan`, if that is a table or can be a flow.
fn replace(
    scope: &Arc<Scope>,
    plan: &LogicalPlan,
    flows: &mut Vec<Arc<StreamPlan>>,
) -> Result<Option<LogicalPlan>> {
    let scope = Arc::clone(scope);
    let picked = |column: usize| {
        if let LogicalPlan::TableScan(scan) = plan {
            scan.projection.as_ref().map_or(column, |picked| picked[column])
        } else {
            column
        }
    };
    let (name, rows) = match Relation::of(plan) {
        Some(&Relation::System(name, ref schema)) => {
            let types = schema.fields().iter().map(|field| field.data_type().clone()).collect();
            (
                name.to_owned(),
                Rows::numbered(
                    types,
                    Box::new(move || stream::iter([scope.engine.system_table(name)]).boxed()),
                ),
            )
        }
        Some(Relation::Table(table)) if table.keeping.is_some() => {
            return stored_scan(&scope, plan, table, None).map(Some);
        }
        _ if let Some((read, key)) = point_read(plan)? => {
            let scan = stored_scan(&scope, read.scan, read.table, Some(key))?;
            return read.with_scan(scan).map(Some).map_err(from_datafusion);
        }
        _ if !has_stream(plan) => return Ok(None),
        _ => match as_flow(&scope, plan) {
            Ok(flow) if is_better_in_batch(plan, &flow) => return Ok(None),
            Ok(flow) => {
                let (types, flow) =
                    (flow.columns.iter().map(|column| column.sql_type.arrow()).collect(), Arc::new(flow));
                flows.push(Arc::clone(&flow));
                let rows = Rows::numbered(types, Box::new(move || scope.final_rows(Arc::clone(&flow))));
                return rows
                    .scan_as(&format!("flow_{}", flows.len()), plan, |column| Ok(ident(format!("c{column}"))))
                    .map(Some);
            }
            Err(refusal) if needs_flow(plan) => return Err(refusal),
            Err(_) => return Ok(None),
        },
    };
    rows.scan_as(&name, plan, |column| Ok(ident(format!("c{}", picked(column))))).map(Some)
}

/// The rows of a stored table or a materialized view as of one commit: all, or the one with an encoded `key`.
fn stored_scan(
    scope: &Arc<Scope>,
    scan: &LogicalPlan,
    table: &TableInfo,
    key: Option<Vec<u8>>,
) -> Result<LogicalPlan> {
    let (types, reader) = (table.physical_types(), Arc::clone(scope));
    let shared =
        table.shared(&scope.engine.store).ok_or_else(|| crate::Error::internal("the table holds no rows"))?;
    let name = if key.is_some() { format!("{}, one row by its key", table.label()) } else { table.label() };
    let spread = scope.engine.cluster().map(|cluster| (cluster.clone(), table.clone()));
    let open: Open = Box::new(move || match &key {
        _ if let Some((cluster, view)) = &spread => {
            Arc::clone(&cluster.views).rows(view, cluster.info.partitions, key.clone())
        }
        Some(key) => stream::iter([shared
            .get(key)
            .and_then(|row| row.decode(&RowCodec::for_values(&types)?))
            .map_err(Into::into)])
        .boxed(),
        None => reader.stored_rows(shared.clone(), types.clone()),
    });
    let fields: Vec<_> = table
        .physical_columns()
        .iter()
        .map(|column| Field::new(column.folded_name(), column.sql_type.arrow(), true))
        .collect();
    let column = |place: usize| {
        let column =
            table.columns.iter().find(|column| column.folded_name() == *scan.schema().field(place).name());
        scope.engine.planner.column_expr(
            table,
            column.ok_or_else(|| crate::Error::internal("a scan has a column that its table lacks"))?,
            &scope.semantics,
        )
    };
    Rows { schema: Arc::new(Schema::new(fields)), open }.scan_as(&name, scan, column)
}

type Open = Box<dyn Fn() -> Chunks + Send + Sync>;

/// Chunks as a table of DataFusion's.
struct Rows {
    schema: SchemaRef,
    open: Open,
}

impl Rows {
    /// With the columns `c0`, `c1` and so on.
    fn numbered(types: Vec<DataType>, open: Open) -> Self {
        let fields = types
            .into_iter()
            .enumerate()
            .map(|(index, data_type)| Field::new(format!("c{index}"), data_type, true));
        Self { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), open }
    }

    /// A scan with the names and types that `original` has. `column` gives each one's value.
    fn scan_as(
        self,
        name: &str,
        original: &LogicalPlan,
        column: impl Fn(usize) -> Result<Expr>,
    ) -> Result<LogicalPlan> {
        let values = (0..original.schema().fields().len()).map(column).collect::<Result<Vec<_>>>()?;
        let build = || {
            let table = StreamingTable::try_new(Arc::clone(&self.schema), vec![Arc::new(self)])?;
            let scan = LogicalPlanBuilder::scan(
                TableReference::bare(name),
                provider_as_source(Arc::new(table)),
                None,
            )?;
            let columns = original.schema().iter().zip(values).map(|((qualifier, wanted), value)| {
                let value = match wanted.data_type() {
                    DataType::Null => lit(ScalarValue::Null),
                    same if *same == value.get_type(scan.schema())? => value,
                    other => reshape_to(other).call(vec![value]),
                };
                Ok(value.alias_qualified(qualifier.cloned(), wanted.name()))
            });
            let columns = columns.collect::<datafusion::error::Result<Vec<_>>>()?;
            scan.project(columns)?.build()
        };
        build().map_err(from_datafusion)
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
