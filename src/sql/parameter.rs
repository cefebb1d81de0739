//! The values that are bound to `$1`, `$2` and so on. Each becomes a literal of the parsed query, so it is never read as SQL.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    DataType, ExactNumberInfo, Expr, TimezoneInfo, UnaryOperator, Value, visit_expressions_mut,
    visit_relations,
};

use super::Query;
use super::syntax::cast;
use crate::error::{Result, refuse};

/// A value that is bound.
#[derive(Debug, Clone)]
pub(crate) enum Parameter {
    Null,
    Boolean(bool),
    Integer(i128),
    Double(f64),
    Text(String),
    Bytes(Vec<u8>),
    Instant(std::time::SystemTime),
}

impl Parameter {
    fn literal(&self) -> Expr {
        let text = |text: String| Expr::value(Value::SingleQuotedString(text));
        match self {
            Self::Null => Expr::value(Value::Null),
            &Self::Boolean(value) => Expr::value(Value::Boolean(value)),
            &Self::Integer(value @ ..0) => {
                Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(Self::Integer(-value).literal()) }
            }
            Self::Integer(value) => Expr::value(Value::Number(value.to_string(), false)),
            Self::Double(value) => cast(text(format!("{value:e}")), DataType::Double(ExactNumberInfo::None)),
            Self::Text(value) => text(value.clone()),
            Self::Bytes(value) => {
                Expr::value(Value::HexStringLiteral(value.iter().map(|byte| format!("{byte:02x}")).collect()))
            }
            Self::Instant(time) => {
                let since_1970 = time.duration_since(std::time::UNIX_EPOCH);
                let millis = since_1970.map_or_else(
                    |before| -(before.duration().as_millis() as i128),
                    |after| after.as_millis() as i128,
                );
                cast(
                    super::syntax::call("to_timestamp_ltz", [Self::Integer(millis).literal()]),
                    DataType::Timestamp(Some(3), TimezoneInfo::WithTimeZone),
                )
            }
        }
    }
}

impl Query {
    /// With `parameters` in their places. It must use them all.
    pub(crate) fn with_parameters(&self, parameters: &[Parameter]) -> Result<Self> {
        let (mut query, mut used) = (self.clone(), BTreeSet::new());
        let unbound = visit_expressions_mut(&mut query.ast, |expr| {
            if let Expr::Value(value) = expr
                && let Value::Placeholder(name) = &value.value
            {
                let place =
                    name.strip_prefix('$').and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
                let Some(parameter) = place.and_then(|place| parameters.get(place)) else {
                    return ControlFlow::Break(name.clone());
                };
                used.insert(place);
                // In GROUP BY and ORDER BY, a bare number would be a column's place.
                *expr = match parameter {
                    &Parameter::Integer(value) if i64::try_from(value).is_ok() => {
                        cast(parameter.literal(), DataType::BigInt(None))
                    }
                    _ => parameter.literal(),
                };
            }
            ControlFlow::Continue(())
        });
        if let ControlFlow::Break(name) = unbound {
            refuse!(
                "no value is bound to the parameter {name}. Parameters are $1, $2 and so on, in a SELECT, an UPDATE, a DELETE or an INSERT of VALUES"
            );
        } else if used.len() < parameters.len() {
            refuse!("{} values are bound, and the statement has {} parameters", parameters.len(), used.len());
        }
        Ok(query)
    }

    /// Whether it has a table in any `FROM`.
    pub(crate) fn reads_tables(&self) -> bool {
        visit_relations(&self.ast, |_| ControlFlow::Break(())).is_break()
    }
}
