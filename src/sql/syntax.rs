//! Turns Flink's special forms, which DataFusion lacks or reads otherwise, into plain calls and operators.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, ExactNumberInfo,
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArgumentList,
    FunctionArguments, Ident, Interval, JsonNullClause, NullTreatment, UnaryOperator, Value,
};

use super::types::interval_words;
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

pub(super) fn number(number: usize) -> Expr {
    Expr::value(Value::Number(number.to_string(), false))
}

/// A call's arguments, if all are expressions with no name.
pub(super) fn plain_arguments(function: &Function) -> Option<Vec<&Expr>> {
    let FunctionArguments::List(list) = &function.args else { return None };
    list.args
        .iter()
        .map(
            |argument| {
                if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument {
                    Some(expr)
                } else {
                    None
                }
            },
        )
        .collect()
}

pub(super) fn text(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
}

pub(super) fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}

fn literal(expr: &Expr) -> Option<String> {
    if let Expr::Value(value) = expr { value.value.clone().into_string() } else { None }
}

fn double(expr: Expr) -> Expr {
    cast(expr, DataType::Double(ExactNumberInfo::None))
}

fn bigint(expr: Expr) -> Expr {
    cast(expr, DataType::BigInt(None))
}

fn array(elements: impl Iterator<Item = Expr>) -> Expr {
    call("make_array", elements)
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
        Expr::InSubquery { expr, .. } if matches!(**expr, Expr::Tuple(_)) => {
            refuse!(
                "IN takes one column; write EXISTS (SELECT 1 FROM ... WHERE ...) with a condition for each"
            )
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
        Expr::Like { negated, any, expr, pattern, escape_char: Some(escape) }
            if let Some(escape) = escape.value.clone().into_string().filter(|escape| escape != "\\") =>
        {
            let Some(written) = literal(pattern).filter(|_| escape.chars().count() == 1) else {
                refuse!("with ESCAPE, the pattern is a constant, and the escape is one character")
            };
            let (mut chars, mut translated) = (written.chars(), String::new());
            while let Some(char) = chars.next() {
                let plain = if escape.starts_with(char) {
                    chars.next()
                } else {
                    Some(char).filter(|&char| char == '\\')
                };
                translated.extend(plain.map(|_| '\\').into_iter().chain(plain.or(Some(char))));
            }
            Expr::Like {
                negated: *negated,
                any: *any,
                expr: expr.clone(),
                pattern: Box::new(text(translated)),
                escape_char: None,
            }
        }
        Expr::Value(value) if let Value::UnicodeStringLiteral(plain) = &value.value => text(plain),
        Expr::Interval(interval) if let Some(words) = interval_words(interval) => Expr::Interval(Interval {
            value: Box::new(text(words)),
            leading_field: None,
            leading_precision: None,
            last_field: None,
            fractional_seconds_precision: None,
        }),
        Expr::BinaryOp { left, op: BinaryOperator::Multiply, right }
            if matches!(**left, Expr::Interval(_)) =>
        {
            call("INTERVAL TIMES", [(**left).clone(), (**right).clone()])
        }
        Expr::BinaryOp { left, op: BinaryOperator::Multiply, right }
            if matches!(**right, Expr::Interval(_)) =>
        {
            call("INTERVAL TIMES", [(**right).clone(), (**left).clone()])
        }
        // After a subscript, DataFusion wants a field's name as a string.
        Expr::CompoundFieldAccess { root, access_chain } => {
            let (mut access_chain, mut is_name) =
                (access_chain.clone(), matches!(**root, Expr::Identifier(_) | Expr::CompoundIdentifier(_)));
            for access in &mut access_chain {
                match access {
                    AccessExpr::Dot(Expr::Identifier(name)) if !is_name => {
                        *access = AccessExpr::Dot(text(&name.value))
                    }
                    AccessExpr::Dot(_) => {}
                    AccessExpr::Subscript(_) => is_name = false,
                }
            }
            Expr::CompoundFieldAccess { root: root.clone(), access_chain }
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
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(_) } => call("floor", [(**expr).clone()]),
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(_) } => call("ceil", [(**expr).clone()]),
        Expr::Extract { field: DateTimeField::Dow, expr, .. } => call("dayofweek", [(**expr).clone()]),
        Expr::Extract {
            field:
                field @ (DateTimeField::Millisecond
                | DateTimeField::Microsecond
                | DateTimeField::Nanosecond
                | DateTimeField::Epoch),
            expr,
            ..
        } => call(&format!("EXTRACT {field}"), [(**expr).clone()]),
        Expr::Extract {
            field: field @ (DateTimeField::Century | DateTimeField::Decade | DateTimeField::Millennium),
            ..
        } => {
            refuse!("EXTRACT has no {field}; work it out from the YEAR")
        }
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
    let (name, arguments) = (function.name.to_string(), plain_arguments(function)?);
    let FunctionArguments::List(list) = &function.args else { return None };
    let every_second =
        |first: usize| arguments.iter().skip(first).step_by(2).map(|&argument| argument.clone());
    let renamed = |name: &str| Function { name: Ident::new(name).into(), ..function.clone() };
    let itself = || Expr::Function(function.clone());
    let keeps_nulls = |default: bool| {
        let stated = list.clauses.iter().find_map(|clause| {
            if let FunctionArgumentClause::JsonNullClause(nulls) = clause { Some(nulls) } else { None }
        });
        Expr::value(Value::Boolean(stated.map_or(default, |nulls| *nulls == JsonNullClause::NullOnNull)))
    };
    // A call of a JSON constructor is JSON already.
    let json = |mut value: Expr| {
        while let Expr::Nested(inner) = value {
            value = *inner;
        }
        if matches!(&value, Expr::Function(inner) if inner.name.to_string() == "`JSON OF`") {
            value
        } else {
            call("json_string", [value])
        }
    };
    Some(match (&*name, &arguments[..]) {
        ("row_number" | "rank" | "dense_rank" | "ntile", _) => bigint(itself()),
        ("first_value" | "last_value", _)
            if function.null_treatment.is_none()
                && !list
                    .clauses
                    .iter()
                    .any(|clause| matches!(clause, FunctionArgumentClause::IgnoreOrRespectNulls(_))) =>
        {
            Expr::Function(Function { null_treatment: Some(NullTreatment::IgnoreNulls), ..function.clone() })
        }
        ("listagg", [_] | [_, _]) => {
            let (mut aggregate, mut list) = (renamed("string_agg"), list.clone());
            list.args.extend(
                (list.args.len() == 1).then(|| FunctionArg::Unnamed(FunctionArgExpr::Expr(text(',')))),
            );
            list.clauses.extend(
                Some(std::mem::take(&mut aggregate.within_group))
                    .filter(|order| !order.is_empty())
                    .map(FunctionArgumentClause::OrderBy),
            );
            Expr::Function(Function { args: FunctionArguments::List(list), ..aggregate })
        }
        ("variance", _) => Expr::Function(renamed("var_samp")),
        ("percentile", _) => Expr::Function(renamed("percentile_cont")),
        ("`MAP OF`", _) => call("map_from_arrays", [array(every_second(0)), array(every_second(1))]),
        ("json_object", _) => {
            call("JSON OF", [array(every_second(0)), array(every_second(1).map(json)), keeps_nulls(true)])
        }
        ("json_array", _) => call(
            "JSON OF",
            [
                Expr::value(Value::Null),
                array(arguments.iter().map(|&value| json(value.clone()))),
                keeps_nulls(false),
            ],
        ),
        ("json_value", _)
            if let [FunctionArgumentClause::JsonReturningClause(returning)] = &list.clauses[..] =>
        {
            let expr = Box::new(call("json_value", arguments.iter().copied().cloned()));
            Expr::Cast {
                kind: CastKind::TryCast,
                expr,
                data_type: returning.data_type.clone(),
                array: false,
                format: None,
            }
        }
        ("sha224" | "sha256" | "sha384" | "sha512", _) => call("encode", [itself(), text("hex")]),
        ("sha2", &[value, Expr::Value(bits)]) => {
            call("encode", [call(&format!("sha{bits}"), [value.clone()]), text("hex")])
        }
        ("sign", &[value]) => {
            let compare =
                |op| Expr::BinaryOp { left: Box::new(value.clone()), op, right: Box::new(number(0)) };
            let minus_one = Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(number(1)) };
            case(
                compare(BinaryOperator::Gt),
                number(1),
                case(compare(BinaryOperator::Lt), minus_one, value.clone()),
            )
        }
        ("e", []) => call("exp", [double(number(1))]),
        ("rand", []) => call("random", []),
        ("if", &[condition, result, otherwise]) => case(condition.clone(), result.clone(), otherwise.clone()),
        ("mod", &[dividend, divisor]) => Expr::BinaryOp {
            left: Box::new(dividend.clone()),
            op: BinaryOperator::Modulo,
            right: Box::new(divisor.clone()),
        },
        ("log", &[value]) => call("ln", [value.clone()]),
        ("grouping_id", _) => Expr::Function(renamed("grouping")),
        ("pow", _) => Expr::Function(renamed("power")),
        ("ifnull", [_, _]) => Expr::Function(renamed("coalesce")),
        ("startswith", _) => Expr::Function(renamed("starts_with")),
        ("endswith", _) => Expr::Function(renamed("ends_with")),
        ("array_prepend", &[array, element]) => call("array_prepend", [element.clone(), array.clone()]),
        ("encode" | "decode", &[value, charset])
            if literal(charset).is_some_and(|charset| charset.eq_ignore_ascii_case("utf-8")) =>
        {
            cast(value.clone(), if name == "encode" { DataType::Bytes(None) } else { DataType::String(None) })
        }
        ("unix_timestamp", []) => call("EXTRACT EPOCH", [call("now", [])]),
        ("timestampadd" | "timestampdiff", &[Expr::Identifier(unit), first, second]) => {
            call(&name, [text(&unit.value), first.clone(), second.clone()])
        }
        _ => return None,
    })
}
