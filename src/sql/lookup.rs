//! Tells a lookup join from a temporal one, and plans it.

use datafusion::logical_expr::{Expr, LogicalPlan};
use tidegate_actors::operator::join::JoinKind;
use tidegate_actors::state::shared::Keeping;

use super::Relation;
use super::errors::from_datafusion;
use super::expression::unaliased;
use super::node::{FlowNode, Kind};
use crate::connector::Connector;
use crate::error::{Place, Result};

#[derive(PartialEq)]
enum Origin {
    /// `PROCTIME()`, as it is.
    Clock,
    /// A table's other computed columns, and what reads the clock or a random number.
    Computed,
    Other,
}

fn is_clock(sql: &str) -> bool {
    let bare = sql.chars().filter(|letter| !letter.is_whitespace() && !"()`".contains(*letter));
    bare.collect::<String>().eq_ignore_ascii_case("proctime")
}

/// Where the value of `expr`, over the output of `plan`, comes from.
fn origin(expr: &Expr, plan: &LogicalPlan) -> Origin {
    match unaliased(expr) {
        Expr::ScalarFunction(call) if call.name() == "proctime" => Origin::Clock,
        Expr::Column(column) => plan
            .schema()
            .maybe_index_of_column(column)
            .map_or(Origin::Other, |place| column_origin(place, plan)),
        expr if expr.is_volatile() => Origin::Computed,
        expr if expr
            .column_refs()
            .into_iter()
            .any(|column| origin(&Expr::Column(column.clone()), plan) != Origin::Other) =>
        {
            Origin::Computed
        }
        _ => Origin::Other,
    }
}

fn column_origin(place: usize, plan: &LogicalPlan) -> Origin {
    match plan {
        LogicalPlan::TableScan(scan) if let Some(Relation::Table(table)) = Relation::of(plan) => {
            match &table.columns[scan.projection.as_ref().map_or(place, |picked| picked[place])].computed {
                Some(sql) if is_clock(sql) => Origin::Clock,
                Some(_) => Origin::Computed,
                None => Origin::Other,
            }
        }
        LogicalPlan::Projection(projection) => origin(&projection.expr[place], &projection.input),
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => column_origin(place, plan.inputs()[0]),
        // Any other passes a column on under its name.
        _ => {
            let column = plan.schema().qualified_field(place).into();
            let passed = plan
                .inputs()
                .into_iter()
                .find_map(|input| Some((input.schema().maybe_index_of_column(&column)?, input)));
            passed.map_or(Origin::Other, |(place, input)| column_origin(place, input))
        }
    }
}

/// Whether `plan` may retract rows. Lowering knows for sure.
fn may_update(plan: &LogicalPlan) -> bool {
    let updates = |part: &LogicalPlan| match (part, Relation::of(part)) {
        (_, Some(Relation::Table(table))) => {
            table.keeping.is_some_and(|keeping| keeping != Keeping::Appended)
                || Connector::of(table).is_ok_and(|connector| connector.is_changelog())
        }
        (
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Union(_),
            _,
        ) => false,
        _ => FlowNode::of(part).is_none(),
    };
    match FlowNode::of(plan) {
        Some(node) if matches!(*node.kind, Kind::Lookup(_)) => may_update(&node.inputs[0]),
        _ => updates(plan) || plan.inputs().into_iter().any(may_update),
    }
}

/// `left JOIN right FOR SYSTEM_TIME AS OF time ON condition`.
pub(super) fn plan_as_of(
    kind: JoinKind,
    [left, right]: [LogicalPlan; 2],
    time: Expr,
    condition: Expr,
    at: Place,
) -> Result<LogicalPlan> {
    if origin(&time, &left) != Origin::Clock {
        return FlowNode::plan(Kind::Temporal(kind), vec![left, right], vec![time, condition], at)
            .map_err(from_datafusion);
    }
    // Two left rows that differ only in a column which nothing reads may have found different rows,
    // and a retraction must withdraw its own.
    let (columns, updates) = (left.schema().columns().into_iter().map(Expr::Column), may_update(&left));
    let identity: Vec<_> =
        columns.filter(|column| updates && origin(column, &left) == Origin::Other).collect();
    let exprs = [condition].into_iter().chain(identity).collect();
    FlowNode::plan(Kind::Lookup(kind), vec![left, right], exprs, at).map_err(from_datafusion)
}
