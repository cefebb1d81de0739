//! Finds what a filter says of single columns, for indexes. It pushes each `NOT` to a comparison, so any part may be left out.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use tidegate_actors::state::RowCodec;

use crate::catalog::Column;
use crate::index::{Predicate, Probe, Values};
use crate::sql::expression::{show, unaliased};

/// Whether a cast from one type to the other keeps every value, and so their order, and the cast back undoes it.
pub(super) fn is_widening(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let digits = |data_type: &DataType| match *data_type {
        Int8 => Some((3, 0)),
        Int16 => Some((5, 0)),
        Int32 => Some((10, 0)),
        Int64 => Some((19, 0)),
        Decimal128(precision, scale) => Some((i16::from(precision) - i16::from(scale), scale)),
        _ => None,
    };
    match (from, to) {
        (Int8 | Int16 | Int32 | Float32, Float64) | (Utf8 | Utf8View, Utf8 | Utf8View) => true,
        (Timestamp(from, from_zone), Timestamp(to, to_zone)) => from <= to && from_zone == to_zone,
        (Decimal128(..), _) if to.is_integer() => false,
        _ => {
            from == to
                || digits(from).zip(digits(to)).is_some_and(|(from, to)| from.0 <= to.0 && from.1 <= to.1)
        }
    }
}

/// A comparison of one of a table's physical columns.
struct Compared {
    column: usize,
    data_type: DataType,
}

impl Compared {
    fn of(expr: &Expr, columns: &[Column]) -> Option<Self> {
        let (named, to) = match unaliased(expr) {
            Expr::Cast(cast) => (cast.expr.try_as_col()?, Some(cast.field.data_type())),
            expr => (expr.try_as_col()?, None),
        };
        let column = columns.iter().position(|column| column.folded_name() == named.name)?;
        let data_type = columns[column].sql_type.arrow();
        (!data_type.is_nested() && to.is_none_or(|to| is_widening(&data_type, to)))
            .then_some(Self { column, data_type })
    }

    fn probe_of(&self, value: ArrayRef) -> Option<Probe> {
        let keys =
            RowCodec::for_keys(std::slice::from_ref(&self.data_type)).ok()?.encode(&[value], 1).ok()?;
        Some(Probe::starting_with(keys.value(0), keys.value(0).len()))
    }

    /// The keys of a literal, if the column's type has just that value.
    fn probe(&self, literal: &Expr) -> Option<Probe> {
        let written = literal.as_literal().filter(|value| !value.is_null())?.to_array().ok()?;
        let value = cast(&written, &self.data_type).ok()?;
        (*cast(&value, written.data_type()).ok()? == *written).then(|| self.probe_of(value))?
    }

    fn null(&self) -> Option<Probe> {
        self.probe_of(new_null_array(&self.data_type, 1))
    }

    /// The rows that have one of `probes`, or with `is_negated`, another value.
    fn among(&self, mut probes: Vec<Probe>, is_negated: bool, sql: String) -> Option<Predicate> {
        if !is_negated {
            return Some(Predicate::In(Values::new(self.column, probes, sql)));
        }
        probes.push(self.null()?);
        // Keys do not tell 0 from -0.
        (!self.data_type.is_floating())
            .then(|| Predicate::Not(Values::new(self.column, probes, format!("{sql}, or NULL"))))
    }

    fn compare(&self, op: Operator, literal: &Expr, name: &str) -> Option<Predicate> {
        let (Probe { keys, .. }, all) = (self.probe(literal)?, Probe::VALUES);
        let is_float = self.data_type.is_floating();
        let keys = match op {
            Operator::Eq | Operator::NotEq => {
                return self.among(
                    vec![self.probe(literal)?],
                    op == Operator::NotEq,
                    format!("{name} = {}", show(literal)),
                );
            }
            Operator::Lt if !is_float => all.start.to_vec()..keys.start,
            Operator::Lt | Operator::LtEq => all.start.to_vec()..keys.end,
            Operator::Gt if !is_float => keys.end..all.end.to_vec(),
            Operator::Gt | Operator::GtEq => keys.start..all.end.to_vec(),
            _ => return None,
        };
        let mut probes = vec![Probe { keys, leading_bytes: None }];
        // Keys have one NaN, which comparisons put at either end.
        if is_float {
            let nan: ArrayRef = Arc::new(Float64Array::from(vec![f64::NAN]));
            probes.push(self.probe_of(cast(&nan, &self.data_type).ok()?)?);
        }
        self.among(probes, false, format!("{name} {op} {}", show(literal)))
    }
}

/// `NULL` is neither true nor false, so it lets no row pass.
fn is_null(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(|value| value.is_null())
}

/// What holds for the rows on which `expr` is true, or with `is_negated`, false.
pub(super) fn predicate(expr: &Expr, is_negated: bool, columns: &[Column]) -> Option<Predicate> {
    let both = |parts: Vec<Option<Predicate>>, needs_all: bool| match needs_all != is_negated {
        true => Predicate::all(parts.into_iter().flatten().collect()),
        false => Predicate::any(parts.into_iter().collect::<Option<_>>()?),
    };
    let compare = |column: &Expr, op: Operator, literal: &Expr| {
        let compared = Compared::of(column, columns)?;
        compared.compare(if is_negated { op.negate()? } else { op }, literal, &columns[compared.column].name)
    };
    match unaliased(expr) {
        Expr::Not(inner) => predicate(inner, !is_negated, columns),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let parts = [left, right].into_iter().filter(|part| !is_null(part));
            both(parts.map(|part| predicate(part, is_negated, columns)).collect(), *op == Operator::And)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            compare(left, *op, right).or_else(|| compare(right, op.swap()?, left))
        }
        Expr::Between(between) if between.negated => both(
            vec![
                compare(&between.expr, Operator::Lt, &between.low),
                compare(&between.expr, Operator::Gt, &between.high),
            ],
            false,
        ),
        Expr::Between(between) => both(
            vec![
                compare(&between.expr, Operator::GtEq, &between.low),
                compare(&between.expr, Operator::LtEq, &between.high),
            ],
            true,
        ),
        Expr::InList(list) => {
            let compared = Compared::of(&list.expr, columns)?;
            let values = list.list.iter().filter(|literal| !is_null(literal));
            let probes = values.map(|literal| compared.probe(literal)).collect::<Option<_>>()?;
            let sql = format!("{} IN ({} values)", columns[compared.column].name, list.list.len());
            compared.among(probes, list.negated != is_negated, sql)
        }
        test @ (Expr::IsNull(column) | Expr::IsNotNull(column))
            if matches!(test, Expr::IsNull(_)) != is_negated =>
        {
            let compared = Compared::of(column, columns)?;
            compared.among(
                vec![compared.null()?],
                false,
                format!("{} IS NULL", columns[compared.column].name),
            )
        }
        _ => None,
    }
}
