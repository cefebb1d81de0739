//! Turns Flink's special forms, which DataFusion lacks or reads otherwise, into plain calls and operators.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, ExactNumberInfo, Expr,
    Function, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident, UnaryOperator,
    Value,
};

use crate::error::{Result, refuse};

/// A helper's name is several words in capitals. SQL text is folded to lower case, so it cannot call one.
pub(super) fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args =
        arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(Function {
        name: if name.contains(' ') { Ident::with_quote('`', name) } else { Ident::new(name) }.into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

fn text(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
}

fn double(expr: Expr) -> Expr {
    Expr::Cast {
        kind: CastKind::Cast,
        expr: Box::new(expr),
        data_type: DataType::Double(ExactNumberInfo::None),
        array: false,
        format: None,
    }
}

fn case(condition: Expr, result: Expr, otherwise: Expr) -> Expr {
    Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![CaseWhen { condition, result }],
        else_result: Some(Box::new(otherwise)),
    }
}

/// What stands for `expr`, if that is not `expr` itself. Its parts have been rewritten already.
pub(super) fn rewrite(expr: &Expr) -> Result<Option<Expr>> {
    Ok(Some(match expr {
        // `1.5` is a decimal, and `1.5e0` a double.
        Expr::Value(value)
            if let Value::Number(digits, _) = &value.value
                && digits.contains(['e', 'E']) =>
        {
            double(text(digits))
        }
        Expr::Substring { expr, substring_from, substring_for, .. } => {
            let from = substring_from
                .as_deref()
                .cloned()
                .unwrap_or_else(|| Expr::value(Value::Number("1".to_owned(), false)));
            call("substring", [(**expr).clone(), from].into_iter().chain(substring_for.as_deref().cloned()))
        }
        Expr::SimilarTo { escape_char: Some(_), .. } => {
            refuse!("SIMILAR TO takes no ESCAPE; put the character in brackets, as in [%]")
        }
        Expr::SimilarTo { negated, expr, pattern, .. } => {
            match call("SIMILAR TO", [(**expr).clone(), (**pattern).clone()]) {
                matches if *negated => Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(matches) },
                matches => matches,
            }
        }
        // Without ESCAPE, a backslash is plain.
        Expr::Like { negated, any, expr, pattern, escape_char: None } => {
            let pattern = Box::new(call("replace", [(**pattern).clone(), text('\\'), text("\\\\")]));
            Expr::Like { negated: *negated, any: *any, expr: expr.clone(), pattern, escape_char: None }
        }
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(unit) }
            if *unit != DateTimeField::NoDateTime =>
        {
            call("FLOOR TO", [text(unit), (**expr).clone()])
        }
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(unit) }
            if *unit != DateTimeField::NoDateTime =>
        {
            call("CEIL TO", [text(unit), (**expr).clone()])
        }
        Expr::Extract { field: DateTimeField::Dow, expr, .. } => call("dayofweek", [(**expr).clone()]),
        Expr::Extract { field: DateTimeField::Millisecond, expr, .. } => {
            call("EXTRACT MILLISECOND", [(**expr).clone()])
        }
        Expr::Extract { field: DateTimeField::Epoch, expr, .. } => call("EXTRACT EPOCH", [(**expr).clone()]),
        Expr::Function(function) => match rewrite_call(function) {
            None if ["timestampadd", "timestampdiff"].contains(&&*function.name.to_string()) => {
                refuse!(
                    "TIMESTAMPADD and TIMESTAMPDIFF take a unit as a bare word, such as DAY, and two values"
                )
            }
            rewritten => return Ok(rewritten),
        },
        _ => return Ok(None),
    }))
}

fn rewrite_call(function: &Function) -> Option<Expr> {
    let FunctionArguments::List(list) = &function.args else { return None };
    let arguments = list.args.iter().map(|argument| {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None }
    });
    let name = function.name.to_string();
    Some(match (&*name, &arguments.collect::<Option<Vec<_>>>()?[..]) {
        ("if", &[condition, result, otherwise]) => case(condition.clone(), result.clone(), otherwise.clone()),
        ("mod", &[dividend, divisor]) => Expr::BinaryOp {
            left: Box::new(dividend.clone()),
            op: BinaryOperator::Modulo,
            right: Box::new(divisor.clone()),
        },
        ("log", &[value]) => call("ln", [value.clone()]),
        ("power" | "pow", &[base, exponent]) => {
            call("power", [double(base.clone()), double(exponent.clone())])
        }
        ("truncate", arguments) => call("trunc", arguments.iter().copied().cloned()),
        ("unix_timestamp", []) => call("EXTRACT EPOCH", [call("now", [])]),
        ("timestampadd" | "timestampdiff", &[Expr::Identifier(unit), first, second]) => {
            call(&name, [text(&unit.value), first.clone(), second.clone()])
        }
        _ => return None,
    })
}
