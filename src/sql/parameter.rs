//! The values that are bound to `$1`, `$2` and so on. Each becomes a literal of the parsed query, so it is never read as SQL.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{
    DataType, ExactNumberInfo, Expr, LimitClause, SelectItem, SetExpr, TimezoneInfo, UnaryOperator, Value,
    Visit, VisitMut, visit_expressions, visit_expressions_mut, visit_relations,
};

use super::syntax::cast;
use super::types::sql_type;
use super::{Name, Query};
use crate::catalog::SqlType;
use crate::error::{Result, refuse};

/// PostgreSQL's protocol counts them in 16 bits.
const MAX_PARAMETERS: usize = u16::MAX as usize;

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
    /// A value of a plain type by its text, or that type's NULL.
    Typed(Option<String>, SqlType),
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
            Self::Text(value) | Self::Typed(Some(value), SqlType::String) => text(value.clone()),
            Self::Typed(value, own) => {
                cast(value.clone().map_or(Expr::value(Value::Null), text), written(own))
            }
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

fn written(own: &SqlType) -> DataType {
    match *own {
        SqlType::Boolean => DataType::Boolean,
        SqlType::TinyInt => DataType::TinyInt(None),
        SqlType::SmallInt => DataType::SmallInt(None),
        SqlType::Int => DataType::Int(None),
        SqlType::BigInt => DataType::BigInt(None),
        SqlType::Float => DataType::Float(ExactNumberInfo::None),
        SqlType::Double => DataType::Double(ExactNumberInfo::None),
        SqlType::Decimal(precision, scale) => {
            DataType::Decimal(ExactNumberInfo::PrecisionAndScale(precision.into(), scale.into()))
        }
        SqlType::Date => DataType::Date,
        SqlType::Time => DataType::Time(None, TimezoneInfo::None),
        SqlType::Timestamp(digits) => DataType::Timestamp(Some(digits.into()), TimezoneInfo::None),
        SqlType::TimestampLtz(digits) => DataType::Timestamp(Some(digits.into()), TimezoneInfo::WithTimeZone),
        SqlType::Bytes => DataType::Bytes(None),
        SqlType::String | SqlType::Array(_) | SqlType::Map(..) | SqlType::Row(_) => DataType::Varchar(None),
    }
}

fn placeholder(expr: &Expr) -> Option<&str> {
    if let Expr::Value(value) = expr
        && let Value::Placeholder(name) = &value.value
    {
        Some(name)
    } else {
        None
    }
}

/// 0 for `$1`.
fn place_of(name: &str) -> Option<usize> {
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1).filter(|&place| place < MAX_PARAMETERS)
}

/// The number of the last parameter in a tree.
pub(crate) fn parameter_count(tree: &impl Visit) -> usize {
    let mut count = 0;
    _ = visit_expressions(tree, |expr| {
        count = count.max(placeholder(expr).and_then(place_of).map_or(0, |place| place + 1));
        ControlFlow::<()>::Continue(())
    });
    count
}

/// The types that DataFusion has found for a plan's parameters, by their places.
pub(crate) fn parameter_types(plan: &LogicalPlan) -> BTreeMap<usize, SqlType> {
    let types = plan.get_parameter_types().unwrap_or_default();
    types
        .iter()
        .filter_map(|(name, found)| Some((place_of(name)?, SqlType::holding(found.as_ref()?)?)))
        .collect()
}

/// Puts `parameters` in their places. The tree must use them all.
pub(crate) fn bind_parameters(tree: &mut impl VisitMut, parameters: &[Parameter]) -> Result<()> {
    let mut used = BTreeSet::new();
    let unbound = visit_expressions_mut(tree, |expr| {
        if let Some(name) = placeholder(expr) {
            let place = place_of(name);
            let Some(parameter) = place.and_then(|place| parameters.get(place)) else {
                return ControlFlow::Break(name.to_owned());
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
    Ok(())
}

impl Query {
    pub(crate) fn with_parameters(&self, parameters: &[Parameter]) -> Result<Self> {
        let mut query = self.clone();
        bind_parameters(&mut query.ast, parameters).map(|()| query)
    }

    pub(crate) fn parameter_count(&self) -> usize {
        parameter_count(&self.ast)
    }

    /// The type of each parameter that is cast, is a limit, or is a whole column of those that have the types `columns`.
    pub(crate) fn stated_parameter_types(&self, columns: &[Option<SqlType>]) -> BTreeMap<usize, SqlType> {
        let mut types = BTreeMap::new();
        let mut state =
            |expr: &Expr, own: Option<SqlType>| types.extend(placeholder(expr).and_then(place_of).zip(own));
        _ = visit_expressions(&self.ast, |expr| {
            if let Expr::Cast { expr, data_type, .. } = expr {
                state(expr, sql_type(data_type).ok());
            }
            ControlFlow::<()>::Continue(())
        });
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &self.ast.limit_clause {
            limit
                .iter()
                .chain(offset.iter().map(|offset| &offset.value))
                .for_each(|count| state(count, Some(SqlType::BigInt)));
        }
        match &*self.ast.body {
            SetExpr::Values(values) => values
                .rows
                .iter()
                .flat_map(|row| row.iter().zip(columns))
                .for_each(|(value, own)| state(value, own.clone())),
            SetExpr::Select(select) => {
                for (item, own) in select.projection.iter().zip(columns) {
                    if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
                        state(expr, own.clone());
                    }
                }
            }
            _ => {}
        }
        types
    }

    /// The names in every `FROM`.
    pub(crate) fn tables(&self) -> Vec<Name> {
        let mut names = Vec::new();
        _ = visit_relations(&self.ast, |name| {
            names.push(Name(name.0.iter().filter_map(|part| Some(part.as_ident()?.value.clone())).collect()));
            ControlFlow::<()>::Continue(())
        });
        names
    }

    pub(crate) fn reads_tables(&self) -> bool {
        !self.tables().is_empty()
    }
}
