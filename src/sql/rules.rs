//! Rewrites that give DataFusion's arithmetic Flink's meaning, in flows and batch queries alike.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, WindowFunctionDefinition, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::functions::{checked, exact_aggregate};

pub(super) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    vec![
        Arc::new(EachExpression("floats_over_decimals", floats_over_decimals)),
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(TypeCoercion::new()),
        Arc::new(EachExpression("checked_arithmetic", checked_arithmetic)),
    ]
}

/// Applies a rewrite to every expression, from the leaves up, and keeps the columns' names.
#[derive(Debug)]
struct EachExpression(&'static str, fn(Expr, &DFSchema) -> Result<Transformed<Expr>>);

impl AnalyzerRule for EachExpression {
    fn name(&self) -> &str {
        self.0
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
            let plan = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|expr| self.1(expr, &schema))?.update_data(|expr| name.restore(expr)))
            })?;
            plan.map_data(LogicalPlan::recompute_schema)
        });
        Ok(rewritten?.data)
    }
}

/// Where a float meets a decimal, DataFusion casts the float to `Decimal(30, 15)`, which can fail
/// and loses digits. Flink casts the decimal.
fn floats_over_decimals(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let groups: Vec<Vec<&mut Expr>> = match &mut expr {
        Expr::BinaryExpr(binary) if binary.op != Operator::StringConcat => {
            vec![vec![&mut binary.left, &mut binary.right]]
        }
        Expr::Between(between) => vec![vec![&mut between.expr, &mut between.low, &mut between.high]],
        Expr::InList(list) => vec![list.list.iter_mut().chain([&mut *list.expr]).collect()],
        Expr::ScalarFunction(call)
            if ["coalesce", "nvl", "nullif", "greatest", "least"].contains(&call.name()) =>
        {
            vec![call.args.iter_mut().collect()]
        }
        Expr::Case(case) => {
            let (mut whens, mut thens): (Vec<_>, Vec<_>) =
                case.when_then_expr.iter_mut().map(|(when, then)| (&mut **when, &mut **then)).unzip();
            whens.extend(case.expr.as_deref_mut());
            thens.extend(case.else_expr.as_deref_mut());
            vec![whens, thens]
        }
        _ => Vec::new(),
    };
    let has_type =
        |expr: &Expr, test: fn(&DataType) -> bool| expr.get_type(schema).is_ok_and(|found| test(&found));
    let mut changed = false;
    for group in
        groups.into_iter().filter(|group| group.iter().any(|member| has_type(member, DataType::is_floating)))
    {
        for member in group.into_iter().filter(|member| has_type(member, DataType::is_decimal)) {
            *member = cast(std::mem::take(member), DataType::Float64);
            changed = true;
        }
    }
    Ok(Transformed::new_transformed(expr, changed))
}

/// DataFusion's integer `+`, `-`, `*`, negation and `SUM` wrap around. This runs before constant folding.
fn checked_arithmetic(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let integer_type = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
    let exact = |function: &_, arguments: &[Expr]| {
        exact_aggregate(function, &arguments.first()?.get_type(schema).ok()?)
    };
    match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            if let Some(function) = checked(*op)
                && integer_type(left).is_some()
                && integer_type(left) == integer_type(right)
            {
                return Ok(Transformed::yes(
                    function.call(vec![std::mem::take(left), std::mem::take(right)]),
                ));
            }
        }
        Expr::Negative(value) => {
            if let Some((function, data_type)) = checked(Operator::Minus).zip(integer_type(value)) {
                return Ok(Transformed::yes(
                    function.call(vec![cast(lit(0), data_type), std::mem::take(value)]),
                ));
            }
        }
        Expr::AggregateFunction(call) => {
            if let Some(exact) = exact(&call.func, &call.params.args) {
                call.func = exact;
                return Ok(Transformed::yes(expr));
            }
        }
        Expr::WindowFunction(call) => {
            if let WindowFunctionDefinition::AggregateUDF(function) = &call.fun
                && let Some(exact) = exact(function, &call.params.args)
            {
                call.fun = WindowFunctionDefinition::AggregateUDF(exact);
                return Ok(Transformed::yes(expr));
            }
        }
        _ => {}
    }
    Ok(Transformed::no(expr))
}
