//! Expressions as operators evaluate them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable, binary_expr, col, ident};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use tidegate_actors::operator::Expression;

use super::errors::from_datafusion;
use super::functions::checked_operator;
use crate::catalog::{Column, SqlType};
use crate::error::{Result, refuse};
use crate::format::reshape;
use crate::plan::Scalar;

/// The deepest expression that a flow evaluates. Views can nest one deeper than any statement may.
const MAX_DEPTH: usize = 2048;
/// Enough stack to evaluate one level of an expression, also in a debug build.
const STACK_BYTES_PER_LEVEL: usize = 32 << 10;

type Evaluated = tidegate_actors::Result<ArrayRef>;

/// An expression without its aliases.
pub(super) fn unaliased(expr: &Expr) -> &Expr {
    if let Expr::Alias(alias) = expr { unaliased(&alias.expr) } else { expr }
}

/// Whether the top of an expression is a subquery, or a column of the query around one.
pub(super) fn is_subquery(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Exists(_)
            | Expr::InSubquery(_)
            | Expr::ScalarSubquery(_)
            | Expr::SetComparison(_)
            | Expr::OuterReferenceColumn(..)
    )
}

/// An expression as SQL, near to how it was written.
pub(super) fn show(expr: &Expr) -> String {
    let text = |expr: &Expr| expr.human_display().to_string();
    let nested = |expr: &Expr| {
        if matches!(expr, Expr::BinaryExpr(_)) { ident(format!("({})", text(expr))) } else { expr.clone() }
    };
    let plain = unaliased(expr).clone().transform_up(|expr| {
        Ok(Transformed::yes(match expr {
            Expr::Alias(alias) => *alias.expr,
            Expr::Column(column) => ident(column.name),
            Expr::Literal(ScalarValue::Utf8(Some(value)) | ScalarValue::Utf8View(Some(value)), _) => {
                ident(format!("'{value}'"))
            }
            Expr::Literal(value, _)
                if let Some(nanos) = fixed_nanos(&value).filter(|nanos| nanos % 1_000_000 == 0) =>
            {
                ident(crate::plan::duration((nanos / 1_000_000) as i64))
            }
            Expr::Literal(value, _) => ident(
                value
                    .to_array()
                    .ok()
                    .filter(|_| !value.is_null())
                    .and_then(|array| array_value_to_string(&array, 0).ok())
                    .unwrap_or_else(|| "NULL".to_owned()),
            ),
            Expr::Cast(cast) => {
                ident(format!("CAST({} AS {})", text(&cast.expr), SqlType::name_of(cast.field.data_type())))
            }
            Expr::BinaryExpr(binary) => binary_expr(nested(&binary.left), binary.op, nested(&binary.right)),
            Expr::ScalarFunction(call) => match checked_operator(call.name()) {
                Some(operator) => binary_expr(nested(&call.args[0]), operator, nested(&call.args[1])),
                None => ident(format!(
                    "{}({})",
                    call.name().to_uppercase(),
                    call.args.iter().map(text).collect::<Vec<_>>().join(", ")
                )),
            },
            other => other,
        }))
    });
    text(&plain.map_or_else(|_| col("?"), |plain| plain.data))
}

/// One column of the input, as it is.
#[derive(Debug)]
struct Pick(usize);

impl Expression for Pick {
    fn evaluate(&self, batch: &RecordBatch) -> Evaluated {
        Ok(Arc::clone(batch.column(self.0)))
    }
}

pub(super) fn pick(column: usize, name: &str) -> Scalar {
    Scalar { expression: Arc::new(Pick(column)), sql: name.to_owned(), reads: vec![column], is_column: true }
}

/// The nanoseconds of an interval that has no months.
pub(super) fn fixed_nanos(interval: &ScalarValue) -> Option<i128> {
    let (days, nanos) = match *interval {
        ScalarValue::IntervalMonthDayNano(Some(interval)) if interval.months == 0 => {
            (interval.days, interval.nanoseconds)
        }
        ScalarValue::IntervalDayTime(Some(interval)) => {
            (interval.days, i64::from(interval.milliseconds) * 1_000_000)
        }
        _ => return None,
    };
    Some(i128::from(days) * 86_400_000_000_000 + i128::from(nanos))
}

#[derive(Debug)]
struct Compiled {
    physical: Arc<dyn PhysicalExpr>,
    stack_bytes: usize,
    data_type: DataType,
    sql: String,
    /// The place and name of each column that it reads.
    inputs: Vec<(usize, String)>,
}

impl Expression for Compiled {
    fn evaluate(&self, batch: &RecordBatch) -> Evaluated {
        let values =
            stacker::maybe_grow(self.stack_bytes, self.stack_bytes, || self.physical.evaluate(batch))
                .and_then(|values| Ok(reshape(&values.into_array(batch.num_rows())?, &self.data_type)?));
        values.map_err(|cause| {
            let value = |(column, name): &(usize, String)| {
                let values = batch.column(*column);
                let text = array_value_to_string(values, 0).ok().filter(|_| values.is_valid(0));
                format!(
                    "column `{name}` = {}, ",
                    text.map_or_else(
                        || "NULL".to_owned(),
                        |text| format!("{:?}", text.chars().take(80).collect::<String>())
                    )
                )
            };
            let values: String = self.inputs.iter().filter(|_| batch.num_rows() == 1).map(value).collect();
            tidegate_actors::Error::Input(format!("{values}{} fails: {}", self.sql, from_datafusion(cause)))
        })
    }
}

fn depth(expr: &Expr) -> usize {
    let mut deepest = 0;
    let visited = expr.apply_children(|child| {
        deepest = deepest.max(depth(child));
        Ok(TreeNodeRecursion::Continue)
    });
    visited.map_or(usize::MAX, |_| deepest + 1)
}

/// Compiles an expression over chunks whose first columns are those of `schema`.
pub(super) fn compile(expr: &Expr, schema: &DFSchema, state: &SessionState) -> Result<Scalar> {
    let depth = depth(expr);
    if depth > MAX_DEPTH {
        refuse!(
            "with its views put in, an expression is nested too deeply, over {MAX_DEPTH} levels; compute part of it in another flow"
        );
    }
    let compiled = || {
        if let Expr::Column(column) = unaliased(expr) {
            return Ok(pick(schema.index_of_column(column)?, &column.name));
        }
        let physical = create_physical_expr(expr, schema, state.execution_props(), &Default::default())?;
        let mut inputs = expr
            .column_refs()
            .into_iter()
            .map(|column| Ok((schema.index_of_column(column)?, column.name.clone())))
            .collect::<datafusion::error::Result<Vec<_>>>()?;
        inputs.sort();
        let (sql, mut reads) = (show(expr), Vec::new());
        expr.apply(|part| {
            reads.extend(part.try_as_col().and_then(|column| schema.maybe_index_of_column(column)));
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(Scalar {
            expression: Arc::new(Compiled {
                physical,
                stack_bytes: depth * STACK_BYTES_PER_LEVEL,
                data_type: expr.get_type(schema)?,
                sql: sql.clone(),
                inputs,
            }),
            sql,
            reads,
            is_column: false,
        })
    };
    compiled().map_err(from_datafusion)
}

/// A column of the input, or NULL, made to fit a sink's column.
#[derive(Debug)]
struct Conform {
    input: Option<usize>,
    column: Column,
}

impl Expression for Conform {
    fn evaluate(&self, batch: &RecordBatch) -> Evaluated {
        let Column { name, sql_type, nullable, .. } = &self.column;
        let misfit = |why: String| {
            tidegate_actors::Error::Input(format!(
                "the result does not fit the sink's column `{name}` {sql_type}: {why}"
            ))
        };
        let values = match self.input {
            Some(input) => {
                reshape(batch.column(input), &sql_type.arrow()).map_err(|cause| misfit(cause.to_string()))?
            }
            None => new_null_array(&sql_type.arrow(), batch.num_rows()),
        };
        if !nullable && values.null_count() > 0 {
            Err(misfit("it is NULL, and the column is NOT NULL".to_owned()))
        } else {
            Ok(values)
        }
    }
}

pub(super) fn conform(input: Option<usize>, column: &Column) -> Scalar {
    Scalar {
        expression: Arc::new(Conform { input, column: column.clone() }),
        sql: format!("{} {}", column.name, column.sql_type),
        reads: Vec::from_iter(input),
        is_column: false,
    }
}
