//! Plans `MATCH_RECOGNIZE`.
//!
//! Whatever a measure or a definition reads from a match's rows becomes a call of one helper, a [`Navigation`].
//! So both are plain expressions over the input, and DataFusion types them.

use std::ops::ControlFlow;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::sql::sqlparser::ast::{
    self, AfterMatchSkip, FunctionArg, FunctionArgExpr, FunctionArguments, MatchRecognizePattern,
    MatchRecognizeSymbol, RepetitionQuantifier, RowsPerMatch, TableFactor, VisitMut, VisitorMut,
};
use tidegate_actors::operator::pattern::{Condition, Skip, Variable};

use super::errors::from_datafusion;
use super::node::{FlowNode, Kind, derived_time};
use super::relation::plan_exprs;
use super::syntax::{call, number, plain_arguments};
use super::tokens::WITHIN;
use super::types::interval_ms;
use crate::error::{Error, Place, Result, refuse};
use crate::plan::duration;

/// Each takes a value, a variable's number from 1 or else 0, and an offset.
const FIRST: &str = "FIRST OF";
const LAST: &str = "LAST OF";
/// Takes the time column.
const MATCH_TIME: &str = "TIME OF MATCH";

/// Stands in a plan for what only the operator can evaluate.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Helper(&'static str, Signature);

pub(super) fn helpers() -> impl Iterator<Item = ScalarUDF> {
    [FIRST, LAST, MATCH_TIME]
        .into_iter()
        .map(|name| Helper(name, Signature::variadic_any(Volatility::Volatile)).into())
}

impl ScalarUDFImpl for Helper {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, given: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(if self.0 == MATCH_TIME { derived_time(&given[0]) } else { given[0].clone() })
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        internal_err!("{} is evaluated outside a match", self.0)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    First(usize),
    Last(usize),
}

/// A value of one of a variable's rows or, if it is an aggregate, of all.
pub(super) struct Navigation<'a> {
    pub(super) value: &'a Expr,
    pub(super) variable: Option<usize>,
    pub(super) step: Step,
}

impl<'a> Navigation<'a> {
    pub(super) fn of(expr: &'a Expr) -> Option<Self> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let [
            value,
            Expr::Literal(ScalarValue::Int64(Some(variable)), _),
            Expr::Literal(ScalarValue::Int64(Some(offset)), _),
        ] = &call.args[..]
        else {
            return None;
        };
        let step = [(FIRST, Step::First(*offset as usize)), (LAST, Step::Last(*offset as usize))]
            .into_iter()
            .find(|(name, _)| *name == call.name())?
            .1;
        Some(Self { value, variable: (*variable as usize).checked_sub(1), step })
    }
}

pub(super) fn is_match_time(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == MATCH_TIME)
}

pub(super) struct PatternSpec {
    keys: usize,
    pub(super) order: Vec<SortOptions>,
    measures: usize,
    /// Their conditions are yet to be filled in.
    pub(super) variables: Vec<Variable>,
    pub(super) within_ms: Option<i64>,
    pub(super) skip: Skip,
}

impl PatternSpec {
    /// Its node's expressions: the partition keys, the sort keys, the measures, and each variable's condition.
    pub(super) fn split<'a>(&self, mut exprs: &'a [Expr]) -> [&'a [Expr]; 4] {
        [self.keys, self.order.len(), self.measures, self.variables.len()]
            .map(|count| exprs.split_off(..count).unwrap_or_default())
    }

    pub(super) fn describe(&self) -> String {
        let variable = |Variable { name, least, most, is_greedy, .. }: &Variable| match (least, *most) {
            (1, 1) => name.clone(),
            (_, most) => format!(
                "{name}{{{least},{}}}{}",
                if most == u32::MAX { String::new() } else { most.to_string() },
                if *is_greedy { "" } else { "?" }
            ),
        };
        let within =
            self.within_ms.map_or_else(String::new, |within_ms| format!(" within {}", duration(within_ms)));
        format!("({}){within}", self.variables.iter().map(variable).collect::<Vec<_>>().join(" "))
    }
}

fn variables(pattern: &MatchRecognizePattern) -> Result<Vec<Variable>> {
    use MatchRecognizePattern::{Concat, Repetition, Symbol};
    let variable = |part: &MatchRecognizePattern| {
        let (part, is_greedy) = match part {
            Repetition(inner, RepetitionQuantifier::AtMostOne) if matches!(**inner, Repetition(..)) => {
                (&**inner, false)
            }
            part => (part, true),
        };
        let (part, (least, most)) = match part {
            Repetition(inner, quantifier) => (
                &**inner,
                match *quantifier {
                    RepetitionQuantifier::ZeroOrMore => (0, u32::MAX),
                    RepetitionQuantifier::OneOrMore => (1, u32::MAX),
                    RepetitionQuantifier::AtMostOne => (0, 1),
                    RepetitionQuantifier::Exactly(count) => (count, count),
                    RepetitionQuantifier::AtLeast(least) => (least, u32::MAX),
                    RepetitionQuantifier::AtMost(most) => (0, most),
                    RepetitionQuantifier::Range(least, most) => (least, most),
                },
            ),
            part => (part, (1, 1)),
        };
        match part {
            Symbol(MatchRecognizeSymbol::Named(name)) if most >= least.max(1) => Ok(Variable {
                name: name.value.clone(),
                least,
                most,
                // As in Flink, a row that an optional variable can take is offered to the next too.
                is_greedy: is_greedy && (least, most) != (0, 1),
                condition: Condition::Column(0),
            }),
            Symbol(MatchRecognizeSymbol::Named(name)) => {
                refuse!("`{name}` can take no row; raise the end of its quantifier")
            }
            _ => refuse!(
                "a PATTERN is a sequence of variables, each with one quantifier or none, and `{part}` is not; for alternatives, put OR in a definition"
            ),
        }
    };
    let variables: Vec<_> =
        if let Concat(parts) = pattern { &parts[..] } else { std::slice::from_ref(pattern) }
            .iter()
            .map(variable)
            .collect::<Result<_>>()?;
    if let Some(twice) = variables
        .iter()
        .enumerate()
        .find(|(place, variable)| variables[..*place].iter().any(|other| other.name == variable.name))
    {
        refuse!(
            "`{}` is in the PATTERN twice; give the second another name and the same definition",
            twice.1.name
        );
    } else if variables.iter().all(|variable| variable.least == 0) {
        refuse!("the PATTERN matches no rows too; make one variable take a row");
    } else if let Some(Variable { name, .. }) = variables
        .iter()
        .rev()
        .enumerate()
        .take_while(|&(back, _)| variables[variables.len() - back..].iter().all(|later| later.least == 0))
        .map(|(_, variable)| variable)
        .find(|variable| variable.is_greedy && variable.least < variable.most)
    {
        refuse!(
            "the PATTERN ends with the greedy `{name}`, so a match would never be certain; add a variable for the row that ends it, or make it reluctant with ?"
        );
    }
    Ok(variables)
}

/// Turns what an expression reads from a match into navigations.
struct Navigator<'a> {
    variables: &'a [Variable],
    time: &'a ast::Expr,
    is_aggregate: &'a dyn Fn(&str) -> bool,
    /// Inside a navigation: how deep, and the variables that its columns have named.
    depth: usize,
    named: Vec<Option<usize>>,
}

impl Navigator<'_> {
    fn variable(&self, name: &ast::Ident) -> Option<usize> {
        self.variables.iter().position(|variable| variable.name == name.value)
    }

    fn is_navigation(&self, function: &ast::Function) -> bool {
        let name = function.name.to_string();
        ["first", "last"].contains(&&*name) || (self.is_aggregate)(&name)
    }

    fn navigation(&mut self, name: &str, value: ast::Expr, offset: ast::Expr) -> Result<ast::Expr> {
        self.named.dedup();
        match std::mem::take(&mut self.named)[..] {
            [] | [None] => Ok(call(name, [value, number(0), offset])),
            [Some(variable)] => Ok(call(name, [value, number(variable + 1), offset])),
            _ => refuse!(
                "`{value}` reads the rows of two variables; use FIRST, LAST or an aggregate on each apart"
            ),
        }
    }

    fn leave(&mut self, expr: &mut ast::Expr) -> Result<()> {
        match expr {
            ast::Expr::Identifier(_) => self.named.push(None),
            ast::Expr::CompoundIdentifier(parts) => {
                let variable = self.variable(&parts[0]);
                self.named.push(variable);
                parts.drain(..usize::from(variable.is_some()));
                if let [column] = &parts[..] {
                    *expr = ast::Expr::Identifier(column.clone());
                }
            }
            ast::Expr::Function(function) if self.is_navigation(function) => {
                self.depth -= 1;
                if let FunctionArguments::List(list) = &mut function.args
                    && let [FunctionArg::Unnamed(all @ FunctionArgExpr::QualifiedWildcard(_))] =
                        &mut list.args[..]
                {
                    self.named.push(
                        self.variables
                            .iter()
                            .position(|variable| format!("{}.*", variable.name) == all.to_string()),
                    );
                    *all = FunctionArgExpr::Wildcard;
                }
                let name = function.name.to_string();
                let helper = if name == "first" { FIRST } else { LAST };
                *expr = match plain_arguments(function).as_deref() {
                    _ if self.depth > 0 => refuse!("FIRST, LAST and aggregates cannot be inside each other"),
                    _ if (self.is_aggregate)(&name) => self.navigation(LAST, expr.clone(), number(0))?,
                    Some(&[value]) => self.navigation(helper, value.clone(), number(0))?,
                    Some(&[value, offset]) if offset.to_string().parse::<u32>().is_ok() => {
                        self.navigation(helper, value.clone(), offset.clone())?
                    }
                    _ => refuse!("FIRST and LAST take a value, and perhaps a constant number of rows"),
                };
                return Ok(());
            }
            ast::Expr::Function(function) => {
                match &*function.name.to_string() {
                    "match_rowtime" => *expr = call(MATCH_TIME, [self.time.clone()]),
                    "match_proctime" => *expr = call("proctime", []),
                    "prev" | "next" => refuse!(
                        "PREV and NEXT are not supported; LAST(a.x, 1) is the row of `a` before its last"
                    ),
                    _ => {}
                }
                return Ok(());
            }
            _ => return Ok(()),
        }
        if self.depth == 0 {
            *expr = self.navigation(LAST, expr.clone(), number(0))?;
        }
        Ok(())
    }
}

impl VisitorMut for Navigator<'_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        self.depth +=
            usize::from(matches!(expr, ast::Expr::Function(function) if self.is_navigation(function)));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        self.leave(expr).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

pub(super) fn plan(
    relation: &TableFactor,
    at: Place,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let TableFactor::MatchRecognize {
        table,
        partition_by,
        order_by,
        measures,
        rows_per_match,
        after_match_skip,
        pattern,
        symbols,
        ..
    } = relation
    else {
        return Err(Error::internal("a pattern is not a MATCH_RECOGNIZE"));
    };
    let variables = variables(pattern)?;
    let variable = |name: &ast::Ident| {
        variables.iter().position(|variable| variable.name == name.value).ok_or_else(|| {
            Error::invalid(format!("`{name}` is not in the PATTERN; add it there, or remove it"))
        })
    };
    let Some(time) = order_by.first().filter(|time| time.options.asc != Some(false)) else {
        refuse!("MATCH_RECOGNIZE needs an ORDER BY that starts with the event time, ascending")
    };
    if matches!(rows_per_match, Some(RowsPerMatch::AllRows(_))) {
        refuse!(
            "ALL ROWS PER MATCH is not supported; use ONE ROW PER MATCH, with ARRAY_AGG for the rows' values"
        );
    }
    let skip = match after_match_skip {
        Some(AfterMatchSkip::PastLastRow) => Skip::PastLastRow,
        Some(AfterMatchSkip::ToNextRow) | None => Skip::ToNextRow,
        Some(AfterMatchSkip::ToFirst(name)) => Skip::ToFirst(variable(name)?),
        Some(AfterMatchSkip::ToLast(name)) => Skip::ToLast(variable(name)?),
    };
    let (mut within_ms, mut conditions) =
        (None, vec![ast::Expr::value(ast::Value::Boolean(true)); variables.len()]);
    for symbol in symbols {
        match &*symbol.symbol.value {
            WITHIN => within_ms = Some(interval_ms(&symbol.definition)?),
            _ => conditions[variable(&symbol.symbol)?] = symbol.definition.clone(),
        }
    }
    if within_ms.is_some_and(|within_ms| within_ms <= 0) {
        refuse!("WITHIN must be above zero");
    }
    let mut navigated: Vec<_> =
        measures.iter().map(|measure| measure.expr.clone()).chain(conditions).collect();
    let is_aggregate = |name: &str| context.context_provider().get_aggregate_meta(name).is_some();
    let mut navigator = Navigator {
        variables: &variables,
        time: &time.expr,
        is_aggregate: &is_aggregate,
        depth: 0,
        named: Vec::new(),
    };
    navigated.visit(&mut navigator).break_value().map_or(Ok(()), Err)?;

    let input = context.plan((**table).clone()).map_err(from_datafusion)?;
    let mut exprs = plan_exprs(
        partition_by.iter().chain(order_by.iter().map(|order| &order.expr)).chain(&navigated),
        &input,
        context,
    )?;
    for (expr, measure) in exprs[partition_by.len() + order_by.len()..].iter_mut().zip(measures) {
        *expr = std::mem::take(expr).alias(&measure.alias.value);
    }
    let order = order_by.iter().map(|order| {
        let descending = order.options.asc == Some(false);
        SortOptions::new(descending, order.options.nulls_first.unwrap_or(!descending))
    });
    let spec = PatternSpec {
        keys: partition_by.len(),
        order: order.collect(),
        measures: measures.len(),
        variables,
        within_ms,
        skip,
    };
    FlowNode::plan(Kind::Pattern(spec), vec![input], exprs, at).map_err(from_datafusion)
}
