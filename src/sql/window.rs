//! The table functions `TUMBLE`, `HOP`, `CUMULATE` and `SESSION`.

use arrow::datatypes::DataType;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr};
use tidegate_actors::operator::window::Windows;

use super::dialect::table_argument;
use super::errors::from_datafusion;
use super::node::{FlowNode, Kind};
use super::relation::{plan_exprs, plan_query};
use super::syntax::plain_arguments;
use super::types::interval_ms;
use crate::error::{Error, Place, Result, refuse};

/// The columns that a window function adds, in order.
pub(super) const BOUND_COLUMNS: [&str; 3] = ["window_start", "window_end", "window_time"];
/// The most windows that one row may be in.
const MAX_WINDOWS_PER_ROW: i64 = 100_000;

pub(super) struct WindowSpec {
    /// For sessions, every millisecond can end one.
    pub(super) windows: Windows,
    pub(super) gap_ms: Option<i64>,
}

/// The arguments in the order of `parameters`, whether they were given by position or by name.
fn in_order<'a>(arguments: &'a [FunctionArg], parameters: &[&str]) -> Option<Vec<&'a ast::Expr>> {
    let mut ordered = vec![None; arguments.len()];
    for (position, argument) in arguments.iter().enumerate() {
        let (position, value) = match argument {
            FunctionArg::Unnamed(value) => (position, value),
            FunctionArg::Named { name, arg, .. } => {
                (parameters.iter().position(|parameter| *parameter == name.value)?, arg)
            }
            FunctionArg::ExprNamed { .. } => return None,
        };
        let FunctionArgExpr::Expr(value) = value else { return None };
        *ordered.get_mut(position)? = Some(value);
    }
    let least = parameters.len() - usize::from(parameters.last() == Some(&"offset"));
    ordered
        .into_iter()
        .collect::<Option<Vec<_>>>()
        .filter(|ordered| (least..=parameters.len()).contains(&ordered.len()))
}

/// The column of `DESCRIPTOR(column)`.
pub(super) fn descriptor(expr: &ast::Expr) -> Option<&ast::Expr> {
    match expr {
        ast::Expr::Function(function)
            if function.name.to_string() == "descriptor"
                && let [column] = plain_arguments(function)?[..] =>
        {
            Some(column)
        }
        _ => None,
    }
}

pub(super) fn plan_window(
    function: &str,
    arguments: &[FunctionArg],
    at: Place,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let (parameters, usage): (&[&str], _) = match function {
        "tumble" => {
            (&["data", "timecol", "size", "offset"], "TUMBLE(TABLE t, DESCRIPTOR(ts), size [, offset])")
        }
        "hop" => (
            &["data", "timecol", "slide", "size", "offset"],
            "HOP(TABLE t, DESCRIPTOR(ts), slide, size [, offset])",
        ),
        "cumulate" => (
            &["data", "timecol", "step", "size", "offset"],
            "CUMULATE(TABLE t, DESCRIPTOR(ts), step, size [, offset])",
        ),
        _ => (&["data", "timecol", "gap"], "SESSION(TABLE t [PARTITION BY key], DESCRIPTOR(ts), gap)"),
    };
    let misuse = || Error::invalid(format!("the arguments do not fit {usage}"));
    let arguments = in_order(arguments, parameters).ok_or_else(misuse)?;
    let ((query, keys), time) =
        table_argument(arguments[0]).zip(descriptor(arguments[1])).ok_or_else(misuse)?;
    if !keys.is_empty() && function != "session" {
        refuse!("only SESSION takes a PARTITION BY; put the key in the GROUP BY");
    }
    let mut intervals =
        arguments[2..].iter().map(|interval| interval_ms(interval)).collect::<Result<Vec<_>>>()?;
    if intervals.len() < 2 || function == "tumble" {
        intervals.insert(0, intervals[0]);
    }
    let windows = Windows {
        slide_ms: intervals[0],
        size_ms: intervals[1],
        offset_ms: intervals.get(2).copied().unwrap_or(0),
        cumulates: function == "cumulate",
    };
    if windows.size_ms <= 0 || windows.slide_ms <= 0 {
        refuse!("a window's size and slide must be above zero");
    } else if windows.cumulates && windows.size_ms % windows.slide_ms != 0 {
        refuse!("the size must be a multiple of the step, which comes before it");
    } else if windows.size_ms / windows.slide_ms > MAX_WINDOWS_PER_ROW {
        refuse!(
            "each row would be in over {MAX_WINDOWS_PER_ROW} windows; lengthen the slide, which comes before the size"
        );
    }
    let input = plan_query(query, context)?;
    if let Some(name) =
        BOUND_COLUMNS.into_iter().find(|name| input.schema().has_column_with_unqualified_name(name))
    {
        refuse!("the window's input has a column `{name}` already; rename it in a view");
    }
    let exprs = plan_exprs([time].into_iter().chain(keys), &input, context)?;
    match &exprs[0] {
        Expr::Column(_) if matches!(exprs[0].get_type(input.schema()), Ok(DataType::Timestamp(..))) => {}
        Expr::Column(time) => {
            refuse!("`{}` is not a TIMESTAMP; a window needs a time column that has a WATERMARK", time.name)
        }
        _ => return Err(misuse()),
    }
    let spec = match function {
        "session" => WindowSpec {
            windows: Windows { size_ms: 1, slide_ms: 1, ..windows },
            gap_ms: Some(windows.size_ms),
        },
        _ => WindowSpec { windows, gap_ms: None },
    };
    FlowNode::plan(Kind::Window(spec), vec![input], exprs, at).map_err(from_datafusion)
}
