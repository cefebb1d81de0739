//! Finds a filter that names one row of a table by its whole key.

use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Operator};
use tidegate_actors::state::RowCodec;
use tidegate_actors::state::shared::Keeping;

use crate::catalog::TableInfo;
use crate::error::Result;
use crate::format::reshape;
use crate::sql::Relation;

pub(super) struct PointRead<'a> {
    filter: &'a Filter,
    pub(super) scan: &'a LogicalPlan,
    pub(super) table: &'a TableInfo,
}

impl PointRead<'_> {
    /// The same filter over another scan.
    pub(super) fn with_scan(&self, scan: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        let input = match &*self.filter.input {
            LogicalPlan::SubqueryAlias(alias) => LogicalPlanBuilder::from(scan).alias(alias.alias.clone())?,
            _ => LogicalPlanBuilder::from(scan),
        };
        input.filter(self.filter.predicate.clone())?.build()
    }
}

/// The read that `plan` is, with its encoded key.
pub(super) fn point_read(plan: &LogicalPlan) -> Result<Option<(PointRead<'_>, Vec<u8>)>> {
    let LogicalPlan::Filter(filter) = plan else { return Ok(None) };
    let scan =
        if let LogicalPlan::SubqueryAlias(alias) = &*filter.input { &alias.input } else { &filter.input };
    let Some(Relation::Table(table)) = Relation::of(scan) else { return Ok(None) };
    let key: Vec<_> = table.primary_key.iter().map(|&column| &table.columns[column]).collect();
    let value = |column: &&crate::catalog::Column| {
        let is_key = |expr: &Expr| expr.try_as_col().is_some_and(|named| named.name == column.folded_name());
        split_conjunction(&filter.predicate).into_iter().find_map(|part| match part {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
                let (_, value) =
                    [(left, right), (right, left)].into_iter().find(|(named, _)| is_key(named))?;
                reshape(&value.as_literal()?.to_array().ok()?, &column.sql_type.arrow()).ok()
            }
            _ => None,
        })
    };
    match (table.keeping, key.iter().map(value).collect::<Option<Vec<_>>>()) {
        (Some(Keeping::Keyed | Keeping::Direct), Some(values)) if !values.is_empty() => {
            let codec =
                RowCodec::for_keys(&key.iter().map(|column| column.sql_type.arrow()).collect::<Vec<_>>())?;
            Ok(Some((PointRead { filter, scan, table }, codec.encode(&values, 1)?.value(0).to_vec())))
        }
        _ => Ok(None),
    }
}
