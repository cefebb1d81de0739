//! Checks a parsed query against the limits, and rewrites it for DataFusion.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, SetExpr, TableFactor, Visit, VisitMut, VisitorMut};

use super::errors::place;
use super::expansion::check_copies;
use super::{group_window, syntax};
use crate::error::{Error, Result};

/// The deepest nesting of operators and calls, the longest chain of set operations, and the most tables in one statement.
const MAX_DEPTH: usize = 256;
pub(super) const MAX_GROUPING_SETS: usize = 256;

/// Whether a statement that another parser has read is within the depth that ours allows.
pub(crate) fn is_shallow(statement: &ast::Statement) -> bool {
    struct Depth(usize, usize);
    impl ast::Visitor for Depth {
        type Break = ();

        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 += 1;
            if self.0 > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }

        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
            self.1 += 1 + select.from.iter().map(|from| 1 + from.joins.len()).sum::<usize>();
            if self.1 > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    Visit::visit(statement, &mut Depth(0, 0)).is_continue() && check_copies(statement).is_ok()
}

/// Mends or refuses what DataFusion would read otherwise than Flink.
pub(super) fn prepare(tree: &mut (impl Visit + VisitMut)) -> Result<()> {
    check_copies(tree)?;
    VisitMut::visit(tree, &mut Prepare::default()).break_value().map_or(Ok(()), Err)
}

#[derive(Default)]
struct Prepare {
    depth: usize,
    tables: usize,
}

fn within_limit(count: usize, what: &str, way_out: &str) -> ControlFlow<Error> {
    if count <= MAX_DEPTH {
        return ControlFlow::Continue(());
    }
    ControlFlow::Break(Error::invalid(format!(
        "the statement is nested too deeply, with over {MAX_DEPTH} {what}; {way_out}"
    )))
}

impl VisitorMut for Prepare {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let chain = std::iter::successors(Some(&*query.body), |body| {
            if let SetExpr::SetOperation { left, .. } = body { Some(left) } else { None }
        });
        within_limit(chain.count(), "queries in one set operation", "split it with views")?;
        if let Some(fetch) = query.fetch.take_if(|fetch| !fetch.with_ties && !fetch.percent) {
            let offset = match query.limit_clause.take() {
                Some(ast::LimitClause::LimitOffset { limit: None, offset, .. }) => offset,
                Some(_) => {
                    return ControlFlow::Break(Error::invalid(
                        "the query has both LIMIT and FETCH; remove one",
                    ));
                }
                None => None,
            };
            let limit = fetch.quantity.or(Some(syntax::number(1)));
            query.limit_clause = Some(ast::LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
        }
        group_window::rewrite(query).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn pre_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
        self.depth += 1;
        within_limit(
            self.depth,
            "operators in a chain",
            "write a list as IN (...), or group the terms with parentheses",
        )
    }

    fn pre_visit_table_factor(&mut self, _: &mut TableFactor) -> ControlFlow<Error> {
        self.tables += 1;
        within_limit(self.tables, "tables", "split it with views")
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        match expr {
            Expr::Function(function) if group_window::is_group_window(function) => {
                let name = function.name.to_string().to_uppercase();
                let error = Error::invalid(format!(
                    "{name} is out of place: a SELECT has one window in its GROUP BY, and that window's _START, _END and _ROWTIME repeat its arguments"
                ));
                return ControlFlow::Break(error.at(place(ast::Spanned::span(&function.name).start)));
            }
            Expr::Cube(keys) if keys.len() > MAX_GROUPING_SETS.ilog2() as usize => {
                let error = Error::invalid(format!(
                    "the CUBE has over {MAX_GROUPING_SETS} grouping sets; list those that you need in GROUPING SETS"
                ));
                return ControlFlow::Break(error.at(place(ast::Spanned::span(expr).start)));
            }
            _ => match syntax::rewrite(expr) {
                Ok(Some(rewritten)) => *expr = rewritten,
                Ok(None) => {}
                Err(error) => return ControlFlow::Break(error.at(place(ast::Spanned::span(expr).start))),
            },
        }
        ControlFlow::Continue(())
    }
}
