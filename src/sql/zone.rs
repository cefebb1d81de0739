//! `'table.local-time-zone'`. An instant is held in UTC, and this rule shifts it wherever a wall-clock time is made of one, or one of that.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::compute::cast as cast_array;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, TryCast, Volatility, binary_expr, cast, lit, when,
};
use tidegate_actors::operator::time::Zone;

use super::functions::{identified_by_name, now};
use crate::catalog::SqlType;

/// The functions that read the wall clock of a time.
const READS_CLOCK: &str =
    "date_format date_part to_char hour minute second year quarter month week dayofyear dayofmonth dayofweek";
/// Those that also give a time.
const ROUNDS: [&str; 3] = ["FLOOR TO", "CEIL TO", "date_trunc"];
/// Matches the text of a time that says its own offset, and so is in no other zone.
const HAS_OFFSET: &str = r"\d:\d\d[\d:.]*\s*[A-Za-z+-]";

/// Shifts a timestamp, or a number of seconds, to a zone's wall clock or from it.
#[derive(Debug)]
struct Shift {
    name: String,
    zone: Zone,
    to_local: bool,
    signature: Signature,
}

identified_by_name!(Shift);

impl ScalarUDFImpl for Shift {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(match given[0] {
            DataType::Timestamp(unit, _) => {
                DataType::Timestamp(unit, (!self.to_local).then(|| "+00:00".into()))
            }
            _ => DataType::Int64,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let times = call.args[0].to_array(call.number_rows)?;
        let per_second = match times.data_type() {
            DataType::Timestamp(TimeUnit::Millisecond, _) => 1000,
            DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000_000,
            DataType::Timestamp(TimeUnit::Nanosecond, _) => 1_000_000_000,
            _ => 1,
        };
        let shifted: Int64Array =
            cast_array(&times, &DataType::Int64)?.as_primitive::<Int64Type>().unary(|ticks| {
                let millis = ticks.div_euclid(per_second).clamp(-1 << 44, 1 << 44) * 1000;
                let by_ms = if self.to_local {
                    self.zone.offset_ms(millis)
                } else {
                    self.zone.instant(millis) - millis
                };
                ticks.saturating_add(by_ms / 1000 * per_second)
            });
        Ok(ColumnarValue::Array(cast_array(&shifted, call.return_field.data_type())?))
    }
}

/// Runs on typed expressions, from the leaves up.
pub(super) fn in_zone(
    mut expr: Expr,
    schema: &DFSchema,
    (name, zone): &(String, Zone),
) -> Result<Transformed<Expr>> {
    let shift = |time: Expr, to_local: bool| {
        let name = format!("{} {name}", if to_local { "TO ZONE" } else { "FROM ZONE" });
        Arc::new(ScalarUDF::from(Shift {
            name,
            zone: *zone,
            to_local,
            signature: Signature::any(1, Volatility::Immutable),
        }))
        .call(vec![time])
    };
    let is_instant = |expr: &Expr| matches!(expr.get_type(schema), Ok(DataType::Timestamp(_, Some(_))));
    let own_type = expr.get_type(schema).unwrap_or(DataType::Null);
    match &mut expr {
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            match (is_instant(value), &own_type) {
                (true, DataType::Timestamp(_, Some(_))) => {}
                (true, _) => **value = shift(std::mem::take(value), true),
                (false, &DataType::Timestamp(unit, Some(_))) => {
                    let text =
                        value.get_type(schema)?.is_string().then(|| cast((**value).clone(), DataType::Utf8));
                    *field = Arc::new(
                        arrow::datatypes::Field::clone(field).with_data_type(DataType::Timestamp(unit, None)),
                    );
                    let (plain, local) = (expr.clone(), shift(expr, false));
                    expr = match text {
                        Some(text) => {
                            let has_offset = binary_expr(text, Operator::RegexMatch, lit(HAS_OFFSET));
                            when(has_offset, cast(plain, own_type)).otherwise(local)?
                        }
                        None => local,
                    };
                }
                (false, _) => {}
            }
        }
        Expr::ScalarFunction(call) => match call.func.name() {
            "localtimestamp" | "current_date" | "current_time" => {
                expr = cast(shift(cast(now(), SqlType::TimestampLtz(3).arrow()), true), own_type)
            }
            "unix_timestamp" => expr = shift(expr, false),
            "from_unixtime" => call.args[0] = shift(std::mem::take(&mut call.args[0]), true),
            name if ROUNDS.contains(&name) || READS_CLOCK.split(' ').any(|known| known == name) => {
                call.args
                    .iter_mut()
                    .filter(|argument| is_instant(argument))
                    .for_each(|argument| *argument = shift(std::mem::take(argument), true));
                if matches!(own_type, DataType::Timestamp(_, Some(_))) {
                    expr = shift(expr, false);
                }
            }
            _ => {}
        },
        _ => {}
    }
    Ok(Transformed::yes(expr))
}
