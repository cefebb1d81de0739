//! Rewrites that give DataFusion's expressions Flink's meaning, in flows and batch queries alike.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, TryCast, WindowFunctionDefinition, case,
    cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use tidegate_actors::operator::time::Zone;

use super::expression::{fixed_nanos, is_subquery};
use super::functions::{
    as_text, checked, checked_operator, divide_decimals, exact_aggregate, reshape_to, round,
};
use super::zone::in_zone;

/// The most nodes in a condition that is repeated as a guard. Without a bound, a chain of guards would double at each.
const MAX_GUARD_NODES: usize = 200;

pub(super) fn analyzer_rules(zone: Option<(String, Zone)>) -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let typing: [Arc<dyn AnalyzerRule + Send + Sync>; 6] = [
        each("nulls_in_lists", nulls_in_lists),
        each("fractions_of_seconds", fractions_of_seconds),
        each("floats_over_decimals", floats_over_decimals),
        each("decimal_division", decimal_division),
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(TypeCoercion::new()),
    ];
    let zone = zone.map(|zone| each("time_zone", move |expr, schema| in_zone(expr, schema, &zone)));
    typing
        .into_iter()
        .chain(zone)
        .chain([
            each("checked_arithmetic", checked_arithmetic),
            each("casts_to_text", casts_to_text),
            each("guards", guards),
        ])
        .collect()
}

/// Gives the casts that a query wrote Flink's rules. It runs before the other rules, which add casts of their own.
///
/// One between a number and a timestamp is refused, since nobody could guess its unit. A nested value is spelled as text, or
/// goes by position. A float is rounded by its decimal digits.
pub(super) fn flink_casts(plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
    let check = |expr: Expr, schema: &DFSchema| {
        if let Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) = &expr
        {
            match (value.get_type(schema).unwrap_or(DataType::Null), field.data_type()) {
                (from, DataType::Timestamp(..)) if from.is_numeric() => {
                    return plan_err!(
                        "a number cannot be CAST to a timestamp; use TO_TIMESTAMP_LTZ(n, 0) for seconds, or 3 for milliseconds"
                    );
                }
                (DataType::Timestamp(..), to) if to.is_numeric() => {
                    return plan_err!(
                        "a timestamp cannot be CAST to a number; use EXTRACT(EPOCH FROM ts) for seconds"
                    );
                }
                (from, to)
                    if from.is_nested()
                        && to.is_string()
                        && let Some(spell) = as_text(&from) =>
                {
                    return Ok(Transformed::yes(spell.call(vec![(**value).clone()])));
                }
                (DataType::Float32 | DataType::Float64, &DataType::Decimal128(_, scale)) => {
                    let rounded =
                        |value| Ok(Transformed::yes(round().call(vec![value, lit(i64::from(scale))])));
                    return expr.map_children(rounded);
                }
                (from, to) if to.is_nested() && matches!(expr, Expr::Cast(_)) => {
                    if from.is_string() {
                        return plan_err!(
                            "a string cannot be CAST to a nested type; declare its column with that type, or use JSON_VALUE"
                        );
                    }
                    return Ok(Transformed::yes(reshape_to(to).call(vec![(**value).clone()])));
                }
                _ => {}
            }
        }
        Ok(Transformed::no(expr))
    };
    each("flink_casts", check).analyze(plan, options)
}

/// Takes what may be NULL out of an `IN` list. DataFusion merges the lists of one value as if they were sets of constants.
fn nulls_in_lists(expr: Expr, _: &DFSchema) -> Result<Transformed<Expr>> {
    let is_constant = |item: &Expr| {
        let is_open = |part: &Expr| {
            Ok(matches!(part, Expr::Column(_)) || part.as_literal().is_some_and(|value| value.is_null()))
        };
        !item.exists(is_open).unwrap_or(true)
    };
    match expr {
        Expr::InList(InList { expr: value, list, negated })
            if !list.iter().all(is_constant) && !value.is_volatile() =>
        {
            let (constants, others): (Vec<_>, Vec<_>) = list.into_iter().partition(is_constant);
            // The simplifier would make a list again of plain equalities.
            let any = others.into_iter().map(|item| {
                case((*value).clone().eq(item)).when(lit(true), lit(true)).when(lit(false), lit(false)).end()
            });
            let listed = (!constants.is_empty()).then(|| Ok((*value).clone().in_list(constants, false)));
            let any = listed
                .into_iter()
                .chain(any)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .reduce(Expr::or)
                .unwrap_or(lit(false));
            Ok(Transformed::yes(if negated { !any } else { any }))
        }
        expr => Ok(Transformed::no(expr)),
    }
}

type Rewrite = Box<dyn Fn(Expr, &DFSchema) -> Result<Transformed<Expr>> + Send + Sync>;

/// Applies a rewrite to every expression, from the leaves up, and keeps the columns' names.
struct EachExpression(&'static str, Rewrite);

fn each(
    name: &'static str,
    rewrite: impl Fn(Expr, &DFSchema) -> Result<Transformed<Expr>> + Send + Sync + 'static,
) -> Arc<dyn AnalyzerRule + Send + Sync> {
    Arc::new(EachExpression(name, Box::new(rewrite)))
}

impl std::fmt::Debug for EachExpression {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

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

/// A `TIMESTAMP(0)` gains milliseconds from an interval that has some.
fn fractions_of_seconds(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) = &mut expr else {
        return Ok(Transformed::no(expr));
    };
    let has_fraction = |interval: &Expr| {
        interval.exists(|part| {
            Ok(part.as_literal().and_then(fixed_nanos).is_some_and(|nanos| nanos % 1_000_000_000 != 0))
        })
    };
    let time = if has_fraction(right)? {
        left
    } else if has_fraction(left)? {
        right
    } else {
        return Ok(Transformed::no(expr));
    };
    let Ok(DataType::Timestamp(TimeUnit::Second, zone)) = time.get_type(schema) else {
        return Ok(Transformed::no(expr));
    };
    **time = cast(std::mem::take(time), DataType::Timestamp(TimeUnit::Millisecond, zone));
    Ok(Transformed::yes(expr))
}

fn decimal_division(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) = &expr else {
        return Ok(Transformed::no(expr));
    };
    let as_decimal = |operand: &Expr| {
        let digits = match (operand, operand.get_type(schema).ok()?) {
            (_, DataType::Decimal128(..)) => return Some((operand.clone(), true)),
            (&Expr::Literal(ScalarValue::Int64(Some(value)), _), _) if i32::try_from(value).is_ok() => 10,
            (_, DataType::Int8) => 3,
            (_, DataType::Int16) => 5,
            (_, DataType::Int32) => 10,
            (_, DataType::Int64) => 19,
            _ => return None,
        };
        Some((cast(operand.clone(), DataType::Decimal128(digits, 0)), false))
    };
    Ok(match as_decimal(left).zip(as_decimal(right)) {
        Some(((dividend, left_was), (divisor, right_was))) if left_was || right_was => {
            Transformed::yes(divide_decimals().call(vec![dividend, divisor]))
        }
        _ => Transformed::no(expr),
    })
}

fn casts_to_text(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if let Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) = &expr
        && field.data_type().is_string()
        && let Some(function) = value.get_type(schema).ok().as_ref().and_then(as_text)
    {
        return Ok(Transformed::yes(cast(function.call(vec![(**value).clone()]), field.data_type().clone())));
    }
    Ok(Transformed::no(expr))
}

/// In `b <> 0 AND a / b > 1`, DataFusion may divide in every row. This keeps a division, or a cast of
/// a string, from the rows that the left side decides.
fn guards(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) = &mut expr
    else {
        return Ok(Transformed::no(expr));
    };
    let may_fail = right.exists(|part| {
        Ok(match part {
            Expr::BinaryExpr(BinaryExpr { op: Operator::Divide | Operator::Modulo, right, .. }) => {
                right.any_column_refs()
            }
            Expr::ScalarFunction(call) => checked_operator(call.name()) == Some(Operator::Divide),
            Expr::Cast(cast) => {
                cast.expr.any_column_refs()
                    && !cast.field.data_type().is_string()
                    && cast.expr.get_type(schema).is_ok_and(|from| from.is_string())
            }
            _ => false,
        })
    })?;
    let mut nodes = 0;
    let cannot_repeat = |part: &Expr| {
        nodes += 1;
        Ok(nodes > MAX_GUARD_NODES || part.is_volatile_node() || is_subquery(part))
    };
    if !may_fail
        || matches!(&**right, Expr::Case(guarded) if guarded.expr.as_ref() == Some(left))
        || left.exists(cannot_repeat)?
        || right.exists(|part| Ok(is_subquery(part)))?
    {
        return Ok(Transformed::no(expr));
    }
    let decides = lit(*op == Operator::Or);
    **right = case((**left).clone()).when(decides.clone(), decides).otherwise(std::mem::take(right))?;
    Ok(Transformed::yes(expr))
}

/// DataFusion's integer `+`, `-`, `*`, negation and `SUM` wrap around. This runs before constant folding.
fn checked_arithmetic(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let integer_type = |expr: &Expr| expr.get_type(schema).ok().filter(DataType::is_integer);
    let exact = |function: &_, arguments: &[Expr]| {
        exact_aggregate(function, &arguments.first()?.get_type(schema).ok()?)
    };
    match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if let Some(function) = checked(*op) => {
            let may_overflow = match (left.get_type(schema), right.get_type(schema)) {
                // Below the greatest precision, a decimal result has room for any value.
                (Ok(left), Ok(right)) if left.is_decimal() && right.is_decimal() => matches!(
                    BinaryTypeCoercer::new(&left, op, &right).get_result_type()?,
                    DataType::Decimal128(38, _)
                ),
                (Ok(left), Ok(right)) => left.is_integer() && left == right,
                _ => false,
            };
            if may_overflow {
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
