//! Rewrites that keep SQL's meaning where DataFusion's joins would lose it: the NULLs of `IN`, and the copies of `INTERSECT ALL` and `EXCEPT ALL`.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, NullEquality, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprFunctionExt, Filter, Join, LogicalPlan, LogicalPlanBuilder, Operator, Projection,
    exists, ident, lit, scalar_subquery, when,
};

use super::expression::is_subquery;

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Filter(Filter { predicate, input, .. }) => {
            let predicate = with_nulls(predicate, input.schema(), true)?;
            Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(predicate, input)?)))
        }
        LogicalPlan::Projection(Projection { expr, input, .. }) => {
            let values = expr
                .into_iter()
                .map(|expr| Ok(with_nulls(expr, input.schema(), false)?.transform_up(as_count)?.data));
            Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(
                values.collect::<Result<_>>()?,
                input,
            )?)))
        }
        // Only a set operation has such a join before it is optimized.
        LogicalPlan::Join(join)
            if join.null_equality == NullEquality::NullEqualsNull
                && !matches!(*join.left, LogicalPlan::Distinct(_)) =>
        {
            count_copies(join).map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(rewritten?.data)
}

/// A join tells only whether `IN` is true. That is enough where a NULL is as good as false, which `null_is_false` says.
fn with_nulls(expr: Expr, schema: &DFSchema, null_is_false: bool) -> Result<Expr> {
    let Expr::InSubquery(InSubquery { expr: value, subquery, negated }) = &expr else {
        let passes_on = null_is_false
            && matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. }));
        if !expr.exists(|part| Ok(is_subquery(part)))? {
            return Ok(expr);
        }
        return Ok(expr
            .map_children(|child| with_nulls(child, schema, passes_on).map(Transformed::yes))?
            .data);
    };
    if null_is_false && !negated {
        return Ok(expr);
    }
    let outer = value.clone().transform(|part| match part {
        Expr::Column(column) => Ok(Transformed::yes(Expr::OuterReferenceColumn(
            Arc::clone(schema.qualified_field_from_column(&column)?.1),
            column,
        ))),
        other => Ok(Transformed::no(other)),
    })?;
    let first = subquery
        .subquery
        .schema()
        .columns()
        .into_iter()
        .take(1)
        .map(|column| Expr::Column(column).alias("in value"));
    let rows = LogicalPlanBuilder::from(Arc::clone(&subquery.subquery)).project(first)?;
    let any = |condition: Expr| {
        Ok::<_, datafusion::error::DataFusionError>(exists(Arc::new(
            rows.clone().filter(condition)?.build()?,
        )))
    };
    let (matches, has_null, has_row) =
        (any(ident("in value").eq(outer.data))?, any(ident("in value").is_null())?, any(lit(true))?);
    let value = (**value).clone();
    if null_is_false {
        return Ok((!matches).and(!has_null).and(value.is_not_null().or(!has_row)));
    }
    when(matches, lit(!negated))
        .when(has_null.or(value.is_null().and(has_row)), lit(ScalarValue::Boolean(None)))
        .otherwise(lit(*negated))
}

/// Outside a filter, DataFusion makes a join only of a subquery for a value.
fn as_count(expr: Expr) -> Result<Transformed<Expr>> {
    let Expr::Exists(Exists { subquery, negated }) = expr else { return Ok(Transformed::no(expr)) };
    let counted = LogicalPlanBuilder::from(subquery.subquery)
        .aggregate(Vec::<Expr>::new(), [count(lit(1i64))])?
        .build()?;
    let rows = scalar_subquery(Arc::new(counted));
    Ok(Transformed::yes(if negated { rows.eq(lit(0i64)) } else { rows.gt(lit(0i64)) }))
}

/// Numbers the copies of each row on both sides, so that the n-th can match only an n-th.
fn count_copies(join: Join) -> Result<LogicalPlan> {
    let columns =
        |side: &LogicalPlan| side.schema().columns().into_iter().map(Expr::Column).collect::<Vec<_>>();
    let number = |side: &Arc<LogicalPlan>, name: &str| {
        let copy = row_number().partition_by(columns(side)).build()?.alias(name);
        LogicalPlanBuilder::from(Arc::clone(side)).window([copy])?.build().map(Arc::new)
    };
    let on = join.on.iter().cloned().chain([(ident("left copy"), ident("right copy"))]).collect();
    let (left, right) = (number(&join.left, "left copy")?, number(&join.right, "right copy")?);
    let counted = Join::try_new(
        left,
        right,
        on,
        None,
        join.join_type,
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    LogicalPlanBuilder::from(LogicalPlan::Join(counted)).project(columns(&join.left))?.build()
}

/// Whether a subquery for a value could have several rows. As a join, it would then multiply rows in place of failing.
pub(super) fn may_have_several_values(plan: &LogicalPlan) -> bool {
    let mut found = false;
    let is_open = |expr: &Expr| {
        Ok(
            matches!(expr, Expr::ScalarSubquery(query) if query.outer_ref_columns.is_empty() && query.subquery.max_rows().is_none_or(|rows| rows > 1)),
        )
    };
    let visited = plan.apply_with_subqueries(|part| {
        part.apply_expressions(|expr| {
            found |= expr.exists(is_open)?;
            Ok(TreeNodeRecursion::Continue)
        })
    });
    found || visited.is_err()
}
