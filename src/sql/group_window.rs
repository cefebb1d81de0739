//! The older spelling of a window, `GROUP BY TUMBLE(ts, size)`, rewritten to the table function.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr, Ident, OrderBy,
    Select, SetExpr, Spanned, TableFactor, TableWithJoins, VisitMut, visit_expressions_mut,
};
use datafusion::sql::sqlparser::parser::Parser;

use super::dialect::{Flink, PARTITION_BY};
use super::errors::{from_parser, place};
use super::naming::name_columns;
use super::relation::isolate_dependent_joins;
use super::syntax::call;
use super::window::BOUND_COLUMNS;
use crate::error::{Error, Result, refuse};

/// What follows the window's name in the function that gives each of the [`BOUND_COLUMNS`].
const BOUND_SUFFIXES: [&str; 3] = ["_start", "_end", "_rowtime"];

fn is_window(name: &str) -> bool {
    ["tumble", "hop", "session"].contains(&name)
}

/// Whether a function is a window of this spelling, or one of its bounds.
pub(super) fn is_group_window(function: &Function) -> bool {
    let name = function.name.to_string();
    let has_table = ast::visit_expressions(&function.args, |expr| {
        if matches!(expr, Expr::Subquery(_)) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
    .is_break();
    (is_window(&name) && !has_table)
        || BOUND_SUFFIXES.iter().filter_map(|suffix| name.strip_suffix(suffix)).any(is_window)
}

/// Rewrites each `SELECT` of `query` itself. Subqueries are left to their own call.
pub(super) fn rewrite(query: &mut ast::Query) -> Result<()> {
    let mut pending = vec![(&mut *query.body, query.order_by.as_mut())];
    while let Some((body, order)) = pending.pop() {
        match body {
            SetExpr::Select(select) => {
                name_columns(select);
                rewrite_select(select, order)?;
                isolate_dependent_joins(&mut select.from);
            }
            SetExpr::SetOperation { left, right, .. } => {
                pending.extend([(&mut **left, None), (&mut **right, None)])
            }
            _ => {}
        }
    }
    Ok(())
}

fn rewrite_select(select: &mut Select, order: Option<&mut OrderBy>) -> Result<()> {
    let GroupByExpr::Expressions(keys, _) = &mut select.group_by else { return Ok(()) };
    let found = keys
        .extract_if(
            ..,
            |key| matches!(key, Expr::Function(function) if is_window(&function.name.to_string())),
        )
        .next();
    let Some(Expr::Function(mut window)) = found else { return Ok(()) };
    let partition = keys.clone();
    keys.extend(BOUND_COLUMNS.map(|name| Expr::Identifier(Ident::new(name))));
    replace_bounds(&mut select.projection, &window);
    replace_bounds(&mut select.having, &window);
    order.into_iter().for_each(|order| replace_bounds(order, &window));

    let at = place(window.name.span().start);
    let mut input = Parser::new(&Flink)
        .try_with_sql("SELECT * FROM t")
        .and_then(|mut parser| parser.parse_query())
        .map_err(from_parser)?;
    if let SetExpr::Select(input) = &mut *input.body {
        (input.from, input.selection) = (std::mem::take(&mut select.from), select.selection.take());
    }
    let table = match window.name.to_string() == "session" {
        true => call(PARTITION_BY, [Expr::Subquery(input)].into_iter().chain(partition)),
        false => Expr::Subquery(input),
    };
    pass_table(&mut window, table).map_err(|error: Error| error.at(at))?;
    let relation = TableFactor::TableFunction { expr: Expr::Function(window), alias: None };
    select.from = vec![TableWithJoins { relation, joins: Vec::new() }];
    Ok(())
}

/// Turns the arguments `(ts, ...)` into `(table, DESCRIPTOR(ts), ...)`.
fn pass_table(window: &mut Function, table: Expr) -> Result<()> {
    let intervals = if window.name.to_string() == "hop" { 2 } else { 1 };
    if let FunctionArguments::List(list) = &mut window.args
        && list.args.len() == 1 + intervals
        && let FunctionArg::Unnamed(FunctionArgExpr::Expr(time)) = &mut list.args[0]
    {
        *time = call("descriptor", [time.clone()]);
        list.args.insert(0, FunctionArg::Unnamed(FunctionArgExpr::Expr(table)));
        return Ok(());
    }
    refuse!(
        "write GROUP BY TUMBLE(ts, size), HOP(ts, slide, size) or SESSION(ts, gap); an offset needs the table function, FROM TABLE(TUMBLE(...))"
    )
}

/// Replaces `TUMBLE_START(...)` and its like, where they have the arguments of `window`.
fn replace_bounds(tree: &mut impl VisitMut, window: &Function) {
    let name = window.name.to_string();
    let ControlFlow::<std::convert::Infallible>::Continue(()) = visit_expressions_mut(tree, |expr| {
        if let Expr::Function(function) = expr
            && function.args == window.args
            && let Some(bound) = BOUND_SUFFIXES
                .iter()
                .position(|suffix| function.name.to_string().strip_suffix(suffix) == Some(&name))
        {
            *expr = Expr::Identifier(Ident::new(BOUND_COLUMNS[bound]));
        }
        ControlFlow::Continue(())
    });
}
