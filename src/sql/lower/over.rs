//! Lowers `OVER`. Each function is an aggregate over a frame: a rank is a count, and `LAG` the one row of its frame.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    self, Expr, ExprSchemable, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
};
use tidegate_actors::operator::Expression;
use tidegate_actors::operator::aggregate::{Call, Function};
use tidegate_actors::operator::over::{Distance, Edge, Framed, Over, StreamingOver, UpdatingOver};

use super::call::{Inputs, calls_layout};
use super::rank::{MAX_TOP_ROWS, Top};
use super::stream::{
    Op, Order, Role, Stream, Value, key_of, layout_of, list, names, order_layout, output, sort_key_of,
    stored_types,
};
use super::{Lowering, Want};
use crate::error::{Error, Result, refuse};
use crate::plan::{Bound, Timing};
use crate::sql::errors::from_datafusion;
use crate::sql::expression::{fixed_nanos, show, unaliased};

/// Stands for the column that tells whether a row is the first of its peers, until that column's place is known.
const LEADS_PEERS: usize = usize::MAX;

/// A value as a BIGINT that is changed, and then given a type.
#[derive(Debug)]
struct Number(Arc<dyn Expression>, fn(i64) -> i64, DataType);

impl Expression for Number {
    fn evaluate(&self, batch: &RecordBatch) -> tidegate_actors::Result<ArrayRef> {
        let numbers = cast(&self.0.evaluate(batch)?, &DataType::Int64)?;
        Ok(cast(&numbers.as_primitive::<Int64Type>().unary::<_, Int64Type>(self.1), &self.2)?)
    }
}

fn number(value: &Value, change: fn(i64) -> i64, data_type: &DataType) -> Value {
    Value::internal(
        Number(value.expression(), change, data_type.clone()),
        &value.scalar.sql,
        data_type.clone(),
    )
}

/// The second column where the first, a count, is above zero, and else the third.
#[derive(Debug)]
struct OrDefault([usize; 3]);

impl Expression for OrDefault {
    fn evaluate(&self, batch: &RecordBatch) -> tidegate_actors::Result<ArrayRef> {
        let [count, value, default] = self.0.map(|column| batch.column(column));
        Ok(zip(
            &arrow::array::BooleanArray::from_unary(count.as_primitive::<Int64Type>(), |count| count > 0),
            value,
            default,
        )?)
    }
}

/// How a function's result is made of its calls'.
enum Outcome {
    Plain,
    /// A count, changed.
    Count(fn(i64) -> i64),
    /// The first call's, unless the second counts no row. Then this input's.
    OrDefault(usize),
}

fn integer(value: &ScalarValue) -> Option<i64> {
    i64::try_from(value.cast_to(&DataType::Int64).ok()?).ok().filter(|number| number.abs() < 1 << 56)
}

fn nanos_per_tick(data_type: &DataType) -> Option<i128> {
    Some(match data_type {
        DataType::Timestamp(TimeUnit::Second, _) => 1_000_000_000,
        DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1,
        DataType::Date32 => 86_400_000_000_000,
        _ => return None,
    })
}

fn edge(bound: &WindowFrameBound, units: WindowFrameUnits, order: &Order) -> Result<Edge> {
    let (offset, sign) = match (bound, units) {
        (_, WindowFrameUnits::Groups) => refuse!("a flow cannot run a GROUPS frame; use ROWS or RANGE"),
        (WindowFrameBound::CurrentRow, WindowFrameUnits::Rows) => return Ok(Edge::Rows(0)),
        (WindowFrameBound::CurrentRow, _) => return Ok(Edge::Peers),
        _ if bound.is_unbounded() => return Ok(Edge::Unbounded),
        (WindowFrameBound::Preceding(offset), _) => (offset, -1),
        (WindowFrameBound::Following(offset), _) => (offset, 1),
    };
    let edge = match order {
        _ if units == WindowFrameUnits::Rows => integer(offset).map(|rows| Edge::Rows(sign * rows)),
        [(value, _)] if value.data_type.is_integer() => {
            integer(offset).map(|distance| Edge::Range(sign * distance))
        }
        [(value, _)] => (nanos_per_tick(&value.data_type)
            .zip(fixed_nanos(offset))
            .filter(|(tick, nanos)| nanos % tick == 0))
        .and_then(|(tick, nanos)| Some(Edge::Range(sign * i64::try_from(nanos / tick).ok()?))),
        _ => None,
    };
    edge.ok_or_else(|| Error::invalid("in a flow, a RANGE is a whole number over an integer, or a fixed interval over a date or a timestamp that is as precise; use ROWS, or CAST the sort key"))
}

impl Inputs<'_> {
    /// The calls of one function, whose result has the type `result`.
    fn framed(
        &mut self,
        WindowFunction { fun, params }: &WindowFunction,
        result: &DataType,
        order: &Order,
    ) -> Result<(Vec<Framed>, Outcome)> {
        let frame = &params.window_frame;
        let edges = || {
            Ok::<_, Error>((
                edge(&frame.start_bound, frame.units, order)?,
                edge(&frame.end_bound, frame.units, order)?,
            ))
        };
        let name = format!(
            "{}({})",
            fun.name().to_uppercase(),
            params.args.iter().map(show).collect::<Vec<_>>().join(", ")
        );
        let count = |filter, (start, end)| Framed {
            call: Call { name: name.clone(), ..Call::count(filter) },
            start,
            end,
        };
        let ignores_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
        let mut one_of = |function, (start, end)| -> Result<Framed> {
            let call = Call::new(function, vec![self.argument(&params.args[0], None)?], result.clone());
            Ok(Framed { call: Call { keeps_nulls: !ignores_nulls, name: name.clone(), ..call }, start, end })
        };
        Ok(match (fun, fun.name()) {
            (WindowFunctionDefinition::AggregateUDF(function), _) => {
                let call = AggregateFunction::new_udf(
                    Arc::clone(function),
                    params.args.clone(),
                    params.distinct,
                    params.filter.clone(),
                    Vec::new(),
                    params.null_treatment,
                );
                let (start, end) = edges()?;
                (vec![Framed { call: self.call(&call, result.clone())?, start, end }], Outcome::Plain)
            }
            (_, "row_number") => {
                (vec![count(None, (Edge::Unbounded, Edge::Rows(0)))], Outcome::Count(|count| count))
            }
            (_, "rank") => {
                (vec![count(None, (Edge::Unbounded, Edge::BeforePeers))], Outcome::Count(|count| count + 1))
            }
            (_, "dense_rank") => (
                vec![count(Some(LEADS_PEERS), (Edge::Unbounded, Edge::Peers))],
                Outcome::Count(|count| count),
            ),
            (_, "first_value") => (vec![one_of(Function::First, edges()?)?], Outcome::Plain),
            (_, "last_value") => (vec![one_of(Function::Last, edges()?)?], Outcome::Plain),
            (_, "lag" | "lead") => {
                let rows = params.args.get(1).map_or(Some(1), |rows| {
                    if let Expr::Literal(rows, _) = rows { integer(rows) } else { None }
                });
                let Some(rows) = rows.map(|rows| if fun.name() == "lag" { -rows } else { rows }) else {
                    refuse!("the distance of {name} must be a constant")
                };
                let (function, edges) = match (ignores_nulls, rows) {
                    (false, _) => (Function::Last, (Edge::Rows(rows), Edge::Rows(rows))),
                    (true, -1) => (Function::Last, (Edge::Unbounded, Edge::Rows(-1))),
                    (true, 1) => (Function::First, (Edge::Rows(1), Edge::Unbounded)),
                    (true, _) => refuse!("with IGNORE NULLS, a flow can run {name} only at a distance of 1"),
                };
                let value = one_of(function, edges)?;
                let Some(default) = params.args.get(2) else { return Ok((vec![value], Outcome::Plain)) };
                let mut found = count(None, edges);
                found.call.arguments.extend(value.call.arguments.iter().filter(|_| ignores_nulls).cloned());
                (
                    vec![value, found],
                    Outcome::OrDefault(self.place(&logical_expr::cast(default.clone(), result.clone()))?),
                )
            }
            _ => refuse!(
                "a flow cannot run {name} OVER a window; it has the aggregates, ROW_NUMBER, RANK, DENSE_RANK, LAG, LEAD, FIRST_VALUE and LAST_VALUE"
            ),
        })
    }
}

impl Lowering<'_> {
    pub(super) fn over(&mut self, window: &logical_expr::Window, want: &Want) -> Result<Stream> {
        let (mut stream, schema) = (self.input(&window.input)?, window.input.schema());
        let function = |expr| match unaliased(expr) {
            Expr::WindowFunction(function) => {
                Ok((&**function, Expr::get_type(expr, schema).map_err(from_datafusion)?))
            }
            other => Err(Error::internal(format!("{other} is not a window function"))),
        };
        let functions = window.window_expr.iter().map(function).collect::<Result<Vec<_>>>()?;
        let limit =
            want.ranks.iter().filter(|rank| rank.column == stream.columns.len()).map(|rank| rank.limit).min();
        if let ([(function, result)], Some(limit @ ..=MAX_TOP_ROWS)) = (&functions[..], limit)
            && function.fun.name() == "row_number"
        {
            let (keys, order) = (
                self.values_of(&function.params.partition_by, schema, &stream)?,
                self.order(&function.params.order_by, schema, &stream)?,
            );
            let (width, numbers_rows) = (stream.columns.len(), !want.unused.contains(&stream.columns.len()));
            let stream = self.top(
                stream,
                Top { keys: &keys, order: &order, limit, numbers_rows, versions: want.versions },
            )?;
            let place =
                Value { source: Some(width), ..number(&stream.columns[width], |place| place, result) };
            let columns = [&stream.columns[..width], &[place]].concat();
            return Ok(stream.project(columns));
        }
        for functions in functions.chunk_by(|(a, _), (b, _)| {
            (&a.params.partition_by, &a.params.order_by) == (&b.params.partition_by, &b.params.order_by)
        }) {
            stream = self.over_one_order(stream, schema, functions)?;
        }
        Ok(stream)
    }

    /// Adds the results of functions that share their partitions and their order.
    fn over_one_order(
        &self,
        mut input: Stream,
        schema: &DFSchema,
        functions: &[(&WindowFunction, DataType)],
    ) -> Result<Stream> {
        let params = &functions[0].0.params;
        let (keys, mut order, width) = (
            self.values_of(&params.partition_by, schema, &input)?,
            self.order(&params.order_by, schema, &input)?,
            input.columns.len(),
        );
        // The clock is read into a column.
        if let Some((time, _)) =
            order.first_mut().filter(|(time, _)| time.role.is_time() && time.source.is_none())
        {
            let columns = [&input.columns[..], std::slice::from_ref(time)].concat();
            input = input.project(columns);
            *time = input.columns[width].clone();
        }
        let (mut inputs, mut calls, mut outcomes) =
            (Inputs::after_columns(self, &input, schema), Vec::new(), Vec::new());
        for (function, result) in functions {
            let (framed, outcome) = inputs.framed(function, result, &order)?;
            outcomes.push((calls.len(), outcome, result));
            calls.extend(framed);
        }
        let has_range = calls
            .iter()
            .any(|framed| matches!((framed.start, framed.end), (Edge::Range(_), _) | (_, Edge::Range(_))));
        let distance =
            order.first().filter(|_| has_range).map(|(value, SortOptions { descending, nulls_first })| {
                Distance {
                    column: inputs.add(number(
                        value,
                        if *descending { |number| !number } else { |number| number },
                        &DataType::Int64,
                    )),
                    nulls_first: *nulls_first,
                }
            });
        let mut values = inputs.values;
        calls
            .iter_mut()
            .filter_map(|framed| framed.call.filter.as_mut())
            .for_each(|filter| *filter = values.len().min(*filter));
        let over = Over { types: stored_types(&values)?, calls, distance };

        let label = format!(
            "{} over {} by {}",
            list(over.calls.iter().map(|framed| &framed.call.name)),
            names(&keys),
            sort_key_of(&order)?.scalar.sql
        );
        let frames: Vec<_> =
            over.calls.iter().map(|framed| (framed.start, framed.end, framed.call.keeps_nulls)).collect();
        let meaning = format!("{} {frames:?}", names(&values));
        let layout = format!(
            "over keys{} order{} values{} {}",
            layout_of(&keys),
            order_layout(&order),
            layout_of(&values),
            calls_layout(over.calls.iter().map(|framed| &framed.call))?
        );
        let results: Vec<_> = over
            .calls
            .iter()
            .map(|framed| output(&framed.call.name, framed.call.output.clone(), Role::Plain))
            .collect();
        let time = order
            .first()
            .filter(|(time, options)| time.role.is_time() && !options.descending && !over.looks_ahead());
        let stream = if let Some((time, _)) = time {
            let column;
            (input, column) = self.timed(input, time.source, &time.scalar.sql, "OVER")?;
            values.iter_mut().enumerate().for_each(|(place, value)| {
                value.role = if place == column { Role::EventTime } else { Role::Plain }
            });
            let reach = over
                .reach()
                .zip(nanos_per_tick(&time.data_type))
                .map(|(ticks, tick)| (column, (i128::from(ticks) * tick / 1_000_000 + 1) as i64));
            let keeps_peers = over.needs_peers();
            let bound = match (reach, &keys[..]) {
                (Some(_), _) => Bound::Watermark("a row is removed once no frame can reach it"),
                _ => Bound::Grows(format!("the running results and the last rows of each {}", names(&keys))),
            };
            let op = Op::new(label, Timing::Needs, move |space| StreamingOver::new(space, &over, reach))
                .meaning(meaning)
                .state(format!("streaming {layout}"), bound);
            self.sorted(input, &keys, &order, &values, column, keeps_peers)?.becomes(
                op,
                [&values[..], &results].concat(),
                false,
            )
        } else {
            let op = Op::new(label, Timing::Drops, move |space| UpdatingOver::new(space, &over))
                .waiting_for_barrier(true)
                .meaning(meaning)
                .state(format!("updating {layout}"), Bound::Grows("every row of an OVER window".to_owned()));
            let (key, head) = (input.key.clone(), [key_of(&keys)?, sort_key_of(&order)?]);
            Stream {
                key,
                ..input.with_head(head, &values).shuffle().becomes(op, [&values[..], &results].concat(), true)
            }
        };
        let result = |(call, outcome, result): (usize, Outcome, &DataType)| {
            let place = values.len() + call;
            match outcome {
                Outcome::Plain => stream.columns[place].clone(),
                Outcome::Count(change) => number(&stream.columns[place], change, result),
                Outcome::OrDefault(default) => Value::internal(
                    OrDefault([place + 1, place, default]),
                    &stream.columns[place].scalar.sql,
                    result.clone(),
                ),
            }
        };
        let columns =
            stream.columns[..width].iter().cloned().chain(outcomes.into_iter().map(result)).collect();
        Ok(stream.project(columns))
    }
}
