//! Plans what DataFusion cannot in a `FROM`: table functions, `MATCH_RECOGNIZE`, and the joins whose right side depends on their left.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, NullHandling, UnnestOptions};
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_nested::expr_fn::{array_length, gen_series, map_entries};
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{
    Expr, ExprSchemable, JoinType, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArguments, Join, JoinConstraint, JoinOperator, Spanned,
    TableAlias, TableFactor, TableVersion, TableWithJoins,
};
use tidegate_actors::operator::join::JoinKind;

use super::dialect::table_argument;
use super::errors::{from_datafusion, into_datafusion, place};
use super::lookup::plan_as_of;
use super::node::{CustomOperator, FlowNode, Kind};
use super::pattern;
use super::tokens::ROWS_OF;
use super::window::{descriptor, plan_window};
use crate::error::{Error, Place, Result, did_you_mean, refuse};

/// A right or a full join on shared names, whose shared columns DataFusion would take from the left side alone.
fn outer_using(join: &Join) -> Option<(JoinType, &JoinConstraint)> {
    match &join.join_operator {
        JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => {
            Some((JoinType::Right, constraint))
        }
        JoinOperator::FullOuter(constraint) => Some((JoinType::Full, constraint)),
        _ => None,
    }
    .filter(|(_, constraint)| matches!(constraint, JoinConstraint::Using(_) | JoinConstraint::Natural))
}

fn depends_on_left(join: &Join) -> bool {
    matches!(join.relation, TableFactor::UNNEST { .. } | TableFactor::Table { version: Some(_), .. })
        || outer_using(join).is_some()
}

fn nested(table: TableWithJoins) -> TableFactor {
    if table.joins.is_empty() {
        table.relation
    } else {
        TableFactor::NestedJoin { table_with_joins: Box::new(table), alias: None }
    }
}

/// Puts each join whose right side depends on its left in parentheses of its own, where [`Relations`] gets to see both sides.
pub(super) fn isolate_dependent_joins(from: &mut Vec<TableWithJoins>) {
    while let Some(last) = from
        .iter()
        .rposition(|table| matches!(table.relation, TableFactor::UNNEST { .. }))
        .filter(|&last| last > 0)
    {
        let TableWithJoins { relation, joins } = from.remove(last);
        let cross = |relation| Join {
            relation,
            global: false,
            join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
        };
        let between: Vec<_> = from.drain(1..last).map(nested).collect();
        from[0].joins.extend(between.into_iter().chain([relation]).map(cross).chain(joins));
    }
    for table in from {
        for join in std::mem::take(&mut table.joins) {
            if depends_on_left(&join) {
                let left = TableWithJoins {
                    relation: table.relation.clone(),
                    joins: std::mem::take(&mut table.joins),
                };
                table.relation = nested(TableWithJoins { relation: nested(left), joins: vec![join] });
            } else {
                table.joins.push(join);
            }
        }
    }
}

/// With the program's operators, by name.
pub(super) struct Relations(pub(super) HashMap<String, Arc<CustomOperator>>);

impl std::fmt::Debug for Relations {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

type Context<'a> = &'a mut dyn RelationPlannerContext;

/// Plans a query as a table, whose columns keep their tables' names.
pub(super) fn plan_query(query: &ast::Query, context: Context<'_>) -> Result<LogicalPlan> {
    context
        .plan(TableFactor::Derived {
            lateral: false,
            subquery: Box::new(query.clone()),
            alias: None,
            sample: None,
        })
        .map_err(from_datafusion)
}

pub(super) fn plan_exprs<'a>(
    exprs: impl IntoIterator<Item = &'a ast::Expr>,
    input: &LogicalPlan,
    context: Context<'_>,
) -> Result<Vec<Expr>> {
    exprs
        .into_iter()
        .map(|expr| context.sql_to_expr(expr.clone(), input.schema()).map_err(from_datafusion))
        .collect()
}

impl RelationPlanner for Relations {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> datafusion::error::Result<RelationPlanning> {
        let (at, planned, alias) = match &relation {
            TableFactor::TableFunction {
                expr:
                    ast::Expr::Function(ast::Function {
                        name,
                        args: FunctionArguments::List(ast::FunctionArgumentList { args, .. }),
                        ..
                    }),
                alias,
            }
            | TableFactor::Table { name, args: Some(ast::TableFunctionArgs { args, .. }), alias, .. } => {
                let at = place(name.span().start);
                (at, self.function(&name.to_string(), args, at, context), alias)
            }
            TableFactor::MatchRecognize { table, alias, .. } => {
                let at = place(table.span().start);
                (at, pattern::plan(&relation, at, context), alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias }
                if let [join] = &table_with_joins.joins[..]
                    && depends_on_left(join) =>
            {
                let at = place(join.relation.span().start);
                (at, dependent_join(&table_with_joins.relation, join, at, context), alias)
            }
            TableFactor::UNNEST { .. } => {
                let one_row = LogicalPlanBuilder::empty(true).build()?;
                (place(relation.span().start), unnest(one_row, &relation, false, context), &None)
            }
            TableFactor::Derived { lateral: true, .. } | TableFactor::Function { lateral: true, .. } => (
                place(relation.span().start),
                Err(Error::invalid(
                    "LATERAL is not supported; move the condition into a JOIN ... ON, or use UNNEST",
                )),
                &None,
            ),
            TableFactor::Table { version: Some(_), name, .. } => (
                place(name.span().start),
                Err(Error::invalid("FOR SYSTEM_TIME AS OF goes on the right side of a JOIN ... ON")),
                &None,
            ),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
            planned.map_err(|error| into_datafusion(error.at(at)))?,
            alias.clone(),
        ))))
    }
}

impl Relations {
    fn function(
        &self,
        name: &str,
        arguments: &[FunctionArg],
        at: Place,
        context: Context<'_>,
    ) -> Result<LogicalPlan> {
        if let [FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::Subquery(query)))] = arguments
            && name.contains(ROWS_OF)
        {
            return plan_query(query, context);
        }
        const WINDOWS: [&str; 4] = ["tumble", "hop", "cumulate", "session"];
        if WINDOWS.contains(&name) {
            return plan_window(name, arguments, at, context);
        }
        let Some(operator) = self.0.get(name) else {
            let near = did_you_mean(name, self.0.keys().map(String::as_str).chain(WINDOWS));
            refuse!(
                "there is no table function {}; there are TUMBLE, HOP, CUMULATE and SESSION, and the operators that a program adds{near}",
                name.to_uppercase()
            )
        };
        let misuse = || {
            Error::invalid(format!(
                "the arguments do not fit {name}(TABLE t PARTITION BY key [, DESCRIPTOR(ts)] [, TABLE side_input PARTITION BY key]...)"
            ))
        };
        let arguments = arguments.iter().map(|argument| {
            if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None }
        });
        let arguments = arguments.collect::<Option<Vec<_>>>().ok_or_else(misuse)?;
        let (table, rest) = arguments.split_first().ok_or_else(misuse)?;
        let time = rest.first().and_then(|time| descriptor(time));
        let (query, keys) = table_argument(table).ok_or_else(misuse)?;
        let (mut inputs, mut side_keys) = (vec![plan_query(query, context)?], Vec::new());
        let exprs = plan_exprs(keys.into_iter().chain(time), &inputs[0], context)?;
        for side in &rest[usize::from(time.is_some())..] {
            let (query, keys) = table_argument(side).ok_or_else(misuse)?;
            let side = plan_query(query, context)?;
            let place = |key: &Expr| side.schema().maybe_index_of_column(key.try_as_col()?);
            match plan_exprs(keys, &side, context)?.iter().map(place).collect() {
                Some(places) => side_keys.push(places),
                None => refuse!("a side input's PARTITION BY takes columns; compute others in a view"),
            }
            inputs.push(side);
        }
        FlowNode::plan(Kind::Operator(Arc::clone(operator), time.is_some(), side_keys), inputs, exprs, at)
            .map_err(from_datafusion)
    }
}

/// The shared columns, each from the side that has it, and then the others of both sides.
fn join_using(
    sides: [LogicalPlan; 2],
    kind: JoinType,
    constraint: &JoinConstraint,
) -> datafusion::error::Result<LogicalPlan> {
    let [left, right] = sides;
    let names: Vec<String> = match constraint {
        JoinConstraint::Using(names) => {
            names.iter().filter_map(|name| Some(name.0.last()?.as_ident()?.value.clone())).collect()
        }
        _ => left
            .schema()
            .fields()
            .iter()
            .map(|field| field.name().clone())
            .filter(|name| right.schema().has_column_with_unqualified_name(name))
            .collect(),
    };
    let of = |side: &LogicalPlan| {
        names
            .iter()
            .map(|name| Ok(Expr::from(side.schema().qualified_field_with_unqualified_name(name)?)))
            .collect::<datafusion::error::Result<Vec<_>>>()
    };
    let pairs: Vec<_> = of(&left)?.into_iter().zip(of(&right)?).collect();
    let joined = LogicalPlanBuilder::from(left).join_on(
        right,
        kind,
        pairs.iter().map(|(left, right)| left.clone().eq(right.clone())).chain([lit(true)]),
    )?;
    let shared =
        pairs.into_iter().zip(&names).map(|((left, right), name)| coalesce(vec![left, right]).alias(name));
    let others = joined
        .schema()
        .columns()
        .into_iter()
        .filter(|column| !names.contains(&column.name))
        .map(Expr::Column);
    joined.project(shared.chain(others).collect::<Vec<_>>())?.build()
}

fn dependent_join(left: &TableFactor, join: &Join, at: Place, context: Context<'_>) -> Result<LogicalPlan> {
    if let Some((kind, constraint)) = outer_using(join) {
        let mut plan = || {
            join_using([context.plan(left.clone())?, context.plan(join.relation.clone())?], kind, constraint)
        };
        return plan().map_err(from_datafusion);
    }
    let (kind, condition) = match &join.join_operator {
        JoinOperator::Join(constraint)
        | JoinOperator::Inner(constraint)
        | JoinOperator::CrossJoin(constraint) => (JoinKind::Inner, constraint),
        JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => (JoinKind::Left, constraint),
        _ => refuse!(
            "UNNEST and FOR SYSTEM_TIME AS OF go in an inner or a left join; swap its sides, or drop its RIGHT or FULL"
        ),
    };
    let (left, mut right) = (context.plan(left.clone()).map_err(from_datafusion)?, join.relation.clone());
    let version = if let TableFactor::Table { version, .. } = &mut right { version.take() } else { None };
    match (version, condition) {
        (Some(TableVersion::ForSystemTimeAsOf(time)), JoinConstraint::On(condition)) => {
            let right = context.plan(right).map_err(from_datafusion)?;
            let both = left.schema().join(right.schema()).map_err(from_datafusion)?;
            let time = context.sql_to_expr(time, left.schema()).map_err(from_datafusion)?;
            let condition = context.sql_to_expr(condition.clone(), &both).map_err(from_datafusion)?;
            plan_as_of(kind, [left, right], time, condition, at)
        }
        (Some(_), _) => refuse!("write a temporal join as JOIN versions FOR SYSTEM_TIME AS OF t.ts ON ..."),
        (None, JoinConstraint::None) => unnest(left, &right, kind == JoinKind::Left, context),
        (None, JoinConstraint::On(ast::Expr::Value(value))) if value.value == ast::Value::Boolean(true) => {
            unnest(left, &right, kind == JoinKind::Left, context)
        }
        (None, JoinConstraint::On(condition)) if kind == JoinKind::Inner => {
            let joined = unnest(left, &right, false, context)?;
            let condition = plan_exprs([condition], &joined, context)?.remove(0);
            LogicalPlanBuilder::from(joined)
                .filter(condition)
                .and_then(LogicalPlanBuilder::build)
                .map_err(from_datafusion)
        }
        _ => refuse!("a LEFT JOIN UNNEST takes ON TRUE; put the condition in a WHERE"),
    }
}

/// The columns of `left`, and then those of each element: a row's fields, a map's key and value, or else the element itself.
fn unnest(
    left: LogicalPlan,
    relation: &TableFactor,
    pads: bool,
    context: Context<'_>,
) -> Result<LogicalPlan> {
    let TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality, .. } = relation else {
        refuse!("UNNEST takes WITH ORDINALITY, and no OFFSET")
    };
    let (mut lists, mut parts) = (Vec::new(), Vec::new());
    for list in plan_exprs(array_exprs, &left, context)? {
        let list = if matches!(list.get_type(left.schema()), Ok(DataType::Map(..))) {
            map_entries(list)
        } else {
            list
        };
        let DataType::List(element) = list.get_type(left.schema()).map_err(from_datafusion)? else {
            refuse!("UNNEST takes an ARRAY or a MAP")
        };
        let column = ident(format!("unnested {}", lists.len()));
        match element.data_type() {
            DataType::Struct(fields) => parts.extend(
                fields.iter().map(|field| (field.name().to_lowercase(), column.clone().field(field.name()))),
            ),
            _ => parts.push((
                alias.as_ref().map_or_else(|| format!("f{}", parts.len()), |alias| alias.name.value.clone()),
                column,
            )),
        }
        lists.push(list);
    }
    if let Some(list) = lists.first().filter(|_| *with_ordinality) {
        parts.push((
            "ordinality".to_owned(),
            cast(ident(format!("unnested {}", lists.len())), DataType::Int32),
        ));
        lists.push(gen_series(lit(1i64), cast(array_length(list.clone()), DataType::Int64), lit(1i64)));
    }
    if let Some(TableAlias { columns, .. }) = alias.as_ref().filter(|alias| !alias.columns.is_empty()) {
        if columns.len() != parts.len() {
            refuse!("UNNEST gives {} columns, and {} are named", parts.len(), columns.len());
        }
        parts.iter_mut().zip(columns).for_each(|((name, _), column)| name.clone_from(&column.name.value));
    }
    let own: Vec<_> = left.schema().columns().into_iter().map(Expr::Column).collect();
    let names: Vec<_> = (0..lists.len()).map(|place| format!("unnested {place}")).collect();
    let table =
        alias.as_ref().map(|alias| datafusion::common::TableReference::bare(alias.name.value.clone()));
    let options = UnnestOptions::new().with_null_handling(if pads {
        NullHandling::PreserveAndExpandEmpty
    } else {
        NullHandling::Drop
    });
    let build = || {
        LogicalPlanBuilder::from(left)
            .project(
                own.iter().cloned().chain(lists.into_iter().zip(&names).map(|(list, name)| list.alias(name))),
            )?
            .unnest_columns_with_options(names.iter().map(Column::from_name).collect(), options)?
            .project(
                own.iter()
                    .cloned()
                    .chain(parts.into_iter().map(|(name, part)| part.alias_qualified(table.clone(), name))),
            )?
            .build()
    };
    build().map_err(from_datafusion)
}
