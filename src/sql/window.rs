//! The table functions `TUMBLE`, `HOP` and `CUMULATE`, as a node of DataFusion's logical plan.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, DFSchemaRef, internal_err};
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArguments, Spanned, TableFactor,
};
use tidegate_actors::operator::window::{BOUND_TYPE, Windows};

use super::errors::{from_datafusion, into_datafusion, place};
use super::types::interval_ms;
use crate::error::{Error, Place, Result, refuse};

/// The columns that a window function adds, in order.
pub(super) const BOUND_COLUMNS: [&str; 3] = ["window_start", "window_end", "window_time"];
/// The most windows that one row may be in.
const MAX_WINDOWS_PER_ROW: i64 = 100_000;

/// Its input's columns, and then the [`BOUND_COLUMNS`].
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct WindowNode {
    pub(super) input: LogicalPlan,
    pub(super) time: Column,
    pub(super) windows: Windows,
    /// The line and column of the call.
    place: (u64, u64),
    schema: DFSchemaRef,
}

impl WindowNode {
    fn new(
        input: LogicalPlan,
        time: Column,
        windows: Windows,
        place: (u64, u64),
    ) -> datafusion::error::Result<Self> {
        let bounds = BOUND_COLUMNS.map(|name| Field::new(name, BOUND_TYPE, true));
        let schema = input
            .schema()
            .join(&DFSchema::from_unqualified_fields(bounds.to_vec().into(), Default::default())?)?;
        Ok(Self { input, time, windows, place, schema: Arc::new(schema) })
    }

    pub(super) fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(extension) = plan {
            extension.node.as_any().downcast_ref()
        } else {
            None
        }
    }

    pub(super) fn place(&self) -> Place {
        Place { line: self.place.0, column: self.place.1 }
    }
}

impl PartialOrd for WindowNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (&self.input, &self.time, self.windows, self.place).partial_cmp(&(
            &other.input,
            &other.time,
            other.windows,
            other.place,
        ))
    }
}

impl UserDefinedLogicalNodeCore for WindowNode {
    fn name(&self) -> &str {
        "Windows"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![Expr::Column(self.time.clone())]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.windows, self.time)
    }

    fn with_exprs_and_inputs(
        &self,
        _: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion::error::Result<Self> {
        let Some(input) = inputs.pop() else { return internal_err!("a window has no input") };
        Self::new(input, self.time.clone(), self.windows, self.place)
    }

    fn necessary_children_exprs(&self, output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![
            output_columns
                .iter()
                .copied()
                .filter(|&column| column < self.input.schema().fields().len())
                .collect(),
        ])
    }
}

/// Plans `TABLE(TUMBLE(...))`, and `TUMBLE(...)` as Flink 2 also takes it.
#[derive(Debug)]
pub(super) struct WindowPlanner;

impl RelationPlanner for WindowPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> datafusion::error::Result<RelationPlanning> {
        let (name, arguments, alias) = match &relation {
            TableFactor::TableFunction {
                expr: ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }),
                alias,
            } => (name, &list.args, alias),
            TableFactor::Table { name, args: Some(list), alias, .. } => (name, &list.args, alias),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let at = place(name.span().start);
        let node = plan_window(&name.to_string(), arguments, at, context)
            .map_err(|error| into_datafusion(error.at(at)))?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
            LogicalPlan::Extension(Extension { node: Arc::new(node) }),
            alias.clone(),
        ))))
    }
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
    // The last parameter, the offset, may be left out.
    ordered
        .into_iter()
        .collect::<Option<Vec<_>>>()
        .filter(|ordered| (parameters.len() - 1..=parameters.len()).contains(&ordered.len()))
}

/// The column of `DESCRIPTOR(column)`.
fn descriptor(expr: &ast::Expr) -> Option<&ast::Expr> {
    match expr {
        ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. })
            if name.to_string() == "descriptor" =>
        {
            match &list.args[..] {
                [FunctionArg::Unnamed(FunctionArgExpr::Expr(column))] => Some(column),
                _ => None,
            }
        }
        _ => None,
    }
}

fn plan_window(
    function: &str,
    arguments: &[FunctionArg],
    at: Place,
    context: &mut dyn RelationPlannerContext,
) -> Result<WindowNode> {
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
        _ => refuse!(
            "the table function {} is not supported; there are TUMBLE, HOP and CUMULATE",
            function.to_uppercase()
        ),
    };
    let misuse = || Error::invalid(format!("the arguments do not fit {usage}"));
    let arguments = in_order(arguments, parameters).ok_or_else(misuse)?;
    let (ast::Expr::Subquery(subquery), Some(time)) = (arguments[0], descriptor(arguments[1])) else {
        return Err(misuse());
    };
    let mut intervals =
        arguments[2..].iter().map(|interval| interval_ms(interval)).collect::<Result<Vec<_>>>()?;
    if function == "tumble" {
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
    let input = context
        .plan(TableFactor::Derived { lateral: false, subquery: subquery.clone(), alias: None, sample: None })
        .map_err(from_datafusion)?;
    if let Some(name) =
        BOUND_COLUMNS.into_iter().find(|name| input.schema().has_column_with_unqualified_name(name))
    {
        refuse!("the window's input has a column `{name}` already; rename it in a view");
    }
    let Expr::Column(time) = context.sql_to_expr(time.clone(), input.schema()).map_err(from_datafusion)?
    else {
        return Err(misuse());
    };
    if !matches!(
        input.schema().qualified_field_from_column(&time).map_err(from_datafusion)?.1.data_type(),
        DataType::Timestamp(..)
    ) {
        refuse!("`{}` is not a TIMESTAMP; a window needs a time column that has a WATERMARK", time.name);
    }
    WindowNode::new(input, time, windows, (at.line, at.column)).map_err(from_datafusion)
}
