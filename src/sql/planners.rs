//! Plans the arguments of aggregates and the fields of rows as Flink spells them.

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawAggregateExpr, RawFieldAccessExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, lit};

use super::expression::show;
use super::functions::element_at;

/// Gives an aggregate's computed argument a name that is its own. DataFusion's leaves out casts and
/// parentheses, and so takes `SUM((a + b) * c)` and `SUM(a + b * c)` for one column.
#[derive(Debug)]
pub(super) struct NamedArguments;

impl ExprPlanner for NamedArguments {
    fn plan_aggregate(&self, mut call: RawAggregateExpr) -> Result<PlannerResult<RawAggregateExpr>> {
        for argument in call
            .args
            .iter_mut()
            .chain(call.filter.as_deref_mut())
            .filter(|argument| argument.any_column_refs() && !matches!(argument, Expr::Column(_)))
        {
            let name = argument.to_string();
            *argument = std::mem::take(argument).alias(name);
        }
        Ok(PlannerResult::Original(call))
    }
}

/// Finds a row's field by its name in any case, an array's element and a map's value.
#[derive(Debug)]
pub(super) struct FieldNames;

fn field_of(row: Expr, data_type: &DataType, name: &str) -> Result<(Expr, DataType)> {
    let DataType::Struct(fields) = data_type else {
        return plan_err!("`{}` is not a ROW, so it has no field `{name}`", show(&row));
    };
    match fields.iter().find(|field| field.name().to_lowercase() == name.to_lowercase()) {
        Some(field) => Ok((row.field(field.name()), field.data_type().clone())),
        None => plan_err!(
            "`{}` has no field `{name}`; it has {}",
            show(&row),
            fields.iter().map(|field| &field.name()[..]).collect::<Vec<_>>().join(", ")
        ),
    }
}

impl ExprPlanner for FieldNames {
    fn plan_compound_identifier(
        &self,
        field: &Field,
        table: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let column = (Expr::Column((table, field).into()), field.data_type().clone());
        Ok(PlannerResult::Planned(
            names.iter().try_fold(column, |(row, data_type), name| field_of(row, &data_type, name))?.0,
        ))
    }

    fn plan_field_access(
        &self,
        access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        Ok(match (&access.field_access, access.expr.get_type(schema)) {
            (GetFieldAccess::NamedStructField { name }, Ok(row @ DataType::Struct(_))) => {
                PlannerResult::Planned(field_of(access.expr, &row, &name.to_string())?.0)
            }
            (GetFieldAccess::NamedStructField { name }, Ok(DataType::Map(..))) => {
                PlannerResult::Planned(element_at(true).call(vec![access.expr, lit(name.clone())]))
            }
            (GetFieldAccess::ListIndex { key }, Ok(whole)) => PlannerResult::Planned(
                element_at(matches!(whole, DataType::Map(..))).call(vec![access.expr, (**key).clone()]),
            ),
            _ => PlannerResult::Original(access),
        })
    }
}
