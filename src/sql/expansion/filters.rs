//! A condition that moves towards the tables gets each column's expression in the place of its name.

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::MAX_COPIED_TERMS;
use crate::error::Error;
use crate::sql::errors::into_datafusion;

/// How many terms each column of `plan` has, with those of its inputs put in. It fails at a condition that has too many.
fn terms_of_columns(plan: &LogicalPlan) -> Result<Vec<usize>> {
    let inputs = plan.inputs();
    let below = inputs.iter().map(|input| terms_of_columns(input)).collect::<Result<Vec<_>>>()?;
    let of_column = |column: &Column| {
        let mut inputs = inputs.iter().zip(&below);
        inputs
            .find_map(|(input, terms)| Some(terms[input.schema().maybe_index_of_column(column)?]))
            .unwrap_or(1)
    };
    let of_expr = |expr: &Expr| {
        let mut terms = 0usize;
        let add = |part: &Expr| {
            terms = terms.saturating_add(part.try_as_col().map_or(1, of_column));
            Ok(TreeNodeRecursion::Continue)
        };
        expr.apply(add).map(|_| terms)
    };
    if matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
        for condition in plan.expressions() {
            if of_expr(&condition)? > MAX_COPIED_TERMS {
                return Err(into_datafusion(Error::invalid(format!(
                    "with its views put in, a condition has over {MAX_COPIED_TERMS} terms; compute its columns in a MATERIALIZED VIEW"
                ))));
            }
        }
    }
    let columns = plan.schema().columns();
    match plan {
        LogicalPlan::Projection(projection) => projection.expr.iter().map(of_expr).collect(),
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
            let most = |place| below.iter().filter_map(|terms| terms.get(place).copied()).max().unwrap_or(1);
            Ok((0..columns.len()).map(most).collect())
        }
        _ => Ok(columns.iter().map(of_column).collect()),
    }
}

/// A rule that changes nothing, to run before filters are pushed down.
#[derive(Debug)]
pub(in crate::sql) struct BoundFilters;

impl OptimizerRule for BoundFilters {
    fn name(&self) -> &str {
        "bound_filters"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        terms_of_columns(&plan).map(|_| Transformed::no(plan))
    }
}
