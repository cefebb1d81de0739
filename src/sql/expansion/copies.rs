//! The arguments that planning copies, as `COALESCE(a, b)` becomes `CASE WHEN a IS NOT NULL THEN a ELSE b END`.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Visit, Visitor};

use super::MAX_COPIED_TERMS;
use crate::error::{Error, Result};
use crate::sql::syntax::plain_arguments;

/// A few copies of each term do no harm, however many rows a `VALUES` has.
const FREE_COPIES: usize = 8;

/// The parts of `expr` that are planned more than once, and about how often.
fn copied_parts(expr: &Expr) -> (Vec<&Expr>, usize) {
    match expr {
        Expr::Between { expr, .. } => (vec![expr], 2),
        Expr::InList { expr, list, .. } => {
            (vec![expr], 3 + list.iter().filter(|item| !matches!(item, Expr::Value(_))).count())
        }
        Expr::Case { conditions, .. } => (conditions.iter().map(|case| &case.condition).collect(), 2),
        Expr::Tuple(fields) => (fields.iter().collect(), 2),
        Expr::Function(function) => {
            let name = function.name.0.last().and_then(|part| part.as_ident());
            let mut arguments = plain_arguments(function).unwrap_or_default();
            match &*name.map(|name| name.value.to_lowercase()).unwrap_or_default() {
                "sign" => return (arguments, 3),
                "row" | "struct" | "named_struct" => {}
                "coalesce" | "ifnull" | "nvl" => drop(arguments.pop()),
                "if" | "nvl2" => arguments.truncate(1),
                _ => arguments.clear(),
            }
            (arguments, 2)
        }
        _ => (Vec::new(), 1),
    }
}

#[derive(Default)]
struct Counter {
    /// How often each part that is yet to be visited is copied within its parent. It is known by its address.
    ahead: HashMap<*const Expr, usize>,
    /// How many copies there are of each expression that the visit is in.
    copies: Vec<usize>,
    added: usize,
}

impl Visitor for Counter {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        let is_subquery = matches!(expr, Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. });
        let own = self.ahead.remove(&std::ptr::from_ref(expr)).unwrap_or(1) << usize::from(is_subquery);
        let copies = own * self.copies.last().unwrap_or(&1);
        self.added += copies.saturating_sub(FREE_COPIES);
        if self.added > MAX_COPIED_TERMS {
            return ControlFlow::Break(Error::invalid(format!(
                "the statement is nested too deeply: COALESCE, CASE, IN, subqueries and the like copy their parts, to over {MAX_COPIED_TERMS} terms; compute an inner part in a view"
            )));
        }
        self.copies.push(copies);
        let (parts, times) = copied_parts(expr);
        self.ahead.extend(parts.into_iter().map(|part| (std::ptr::from_ref(part), times)));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.copies.pop();
        ControlFlow::Continue(())
    }
}

pub(in crate::sql) fn check_copies(tree: &impl Visit) -> Result<()> {
    tree.visit(&mut Counter::default()).break_value().map_or(Ok(()), Err)
}
