//! Lowers `GROUP BY`. One that has a window's start and end among its keys is a window aggregate.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, lit};
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::aggregate::{
    Aggregation, Call, Distinct, GroupAggregate, KeptAggregate, PartialAggregate,
};
use tidegate_actors::operator::window::{
    Pane, PaneAssigner, SessionOutput, Sessions, WindowAggregate, WindowInput,
};
use tidegate_actors::operator::{Calc, Fanout, Setup};
use tidegate_actors::state::RowCodec;

use super::call::{Inputs, calls_layout};
use super::stream::{
    END, Op, Role, START, Stream, TIME, Value, Window, key_of, layout_of, list, names, output, stored_types,
    window_among,
};
use super::window::retime;
use super::{Lowering, Want, column_index, columns_in};
use crate::error::{Error, Result, refuse};
use crate::plan::{Bound, Step, Timing};
use crate::sql::errors::from_datafusion;
use crate::sql::expression::unaliased;
use crate::sql::node::{FlowNode, Kind};
use crate::sql::prepare::MAX_GROUPING_SETS;

const WINDOW_BOUND: Bound = Bound::Watermark("a window is cleaned once it closes");

/// Where a column above a window function comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Input(usize),
    Bound(usize),
    Computed,
}

/// The origins of `exprs`, if those pass each bound on and compute nothing from one.
fn passed_on(exprs: &[Expr], input: &LogicalPlan, origins: &[Origin]) -> Option<Vec<Origin>> {
    let origin = |expr| match column_index(expr, input.schema()) {
        Some(column) => Some(origins[column]),
        None => columns_in(expr, input.schema())
            .all(|column| !matches!(origins[column], Origin::Bound(_)))
            .then_some(Origin::Computed),
    };
    exprs.iter().map(origin).collect()
}

/// The window function below `plan` and the origins of its columns, if nothing has looked at the bounds or thinned a session.
fn untouched_window(plan: &LogicalPlan) -> Option<(&FlowNode, Vec<Origin>)> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => untouched_window(&alias.input),
        LogicalPlan::Projection(projection) => {
            untouched_window(&projection.input).and_then(|(node, origins)| {
                Some((node, passed_on(&projection.expr, &projection.input, &origins)?))
            })
        }
        LogicalPlan::Filter(filter) => untouched_window(&filter.input).filter(|(node, origins)| {
            !node.is_session()
                && passed_on(std::slice::from_ref(&filter.predicate), &filter.input, origins).is_some()
        }),
        _ => FlowNode::of(plan).filter(|node| matches!(*node.kind, Kind::Window(_))).map(|node| {
            (
                node,
                (0..node.inputs[0].schema().fields().len())
                    .map(Origin::Input)
                    .chain([START, END, TIME].map(Origin::Bound))
                    .collect(),
            )
        }),
    }
}

/// Whether the aggregate only groups by its window, so that a row can count once for all its windows.
fn shares_panes(
    Aggregate { input, aggr_expr, .. }: &Aggregate,
    keys: &[Expr],
    sets: &[Vec<usize>],
) -> Option<bool> {
    let (node, origins) = untouched_window(input)?;
    let keys =
        passed_on(keys, input, &origins).filter(|_| passed_on(aggr_expr, input, &origins).is_some())?;
    let has = |bound| sets.iter().all(|set| set.iter().any(|&key| keys[key] == Origin::Bound(bound)));
    let fits = if node.is_session() {
        let partition =
            node.exprs[1..].iter().map(|key| column_index(key, node.inputs[0].schema()).map(Origin::Input));
        sets.len() == 1
            && partition.collect::<Option<BTreeSet<_>>>()?
                == keys.iter().copied().filter(|key| !matches!(key, Origin::Bound(_))).collect()
    } else {
        !aggr_expr
            .iter()
            .any(|call| matches!(unaliased(call), Expr::AggregateFunction(call) if call.params.distinct))
    };
    Some(has(START) && has(END) && fits)
}

/// The keys, and which of them each grouping set has.
fn grouping_sets(group_expr: &[Expr]) -> Result<(Vec<Expr>, Vec<Vec<usize>>)> {
    let [Expr::GroupingSet(grouping)] = group_expr else {
        return Ok((group_expr.to_vec(), vec![(0..group_expr.len()).collect()]));
    };
    let keys: Vec<Expr> = grouping.distinct_expr().into_iter().cloned().collect();
    let sets: Vec<Vec<usize>> = match grouping {
        GroupingSet::Rollup(_) => (0..=keys.len()).map(|count| (0..count).collect()).collect(),
        GroupingSet::Cube(_) => (0..1usize << keys.len().min(9))
            .map(|bits| (0..keys.len().min(9)).filter(|key| bits >> key & 1 == 1).collect())
            .collect(),
        GroupingSet::GroupingSets(sets) => {
            sets.iter().map(|set| (0..keys.len()).filter(|&key| set.contains(&keys[key])).collect()).collect()
        }
    };
    if sets.len() > MAX_GROUPING_SETS || keys.len() > 63 {
        refuse!("a flow runs at most {MAX_GROUPING_SETS} grouping sets, of 63 keys; split the query");
    } else if sets.iter().collect::<BTreeSet<_>>().len() < sets.len() {
        refuse!("a grouping set is listed twice; remove one");
    }
    Ok((keys, sets))
}

/// An aggregation whose input starts with its keys.
struct Grouping {
    aggregation: Aggregation,
    /// Its window, and the input column that holds the time or the end.
    window: Option<(Window, WindowInput)>,
}

impl Lowering<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Stream> {
        let (key_exprs, sets) = grouping_sets(&aggregate.group_expr)?;
        let shares_panes = shares_panes(aggregate, &key_exprs, &sets).unwrap_or(false);
        let (mut input, schema) = (
            self.lower(&aggregate.input, Want { shares_panes, ..Want::default() })?,
            aggregate.input.schema(),
        );
        let all_keys = self.values_of(&key_exprs, schema, &input)?;
        let everywhere: Vec<_> =
            (0..all_keys.len()).filter(|key| sets.iter().all(|set| set.contains(key))).collect();
        let window = window_among(&everywhere.iter().map(|&key| all_keys[key].clone()).collect::<Vec<_>>())
            .map(|(window, end)| (window, everywhere[end]));
        // The start of a session does not follow from its end, unless the operator that finds it also aggregates it.
        let bound_of = |key: usize| match (all_keys[key].role, window) {
            (Role::Bound(own, bound), Some((window, _))) if own == window && everywhere.contains(&key) => {
                Some(bound).filter(|_| bound != START || window.gap_ms.is_none() || shares_panes)
            }
            _ => None,
        };
        let kept: Vec<_> = (0..all_keys.len()).filter(|&key| bound_of(key).is_none()).collect();
        let mut keys: Vec<_> = kept.iter().map(|&key| all_keys[key].clone()).collect();

        let has_sets = matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)]);
        let constant = |value: datafusion::error::Result<ScalarValue>| {
            self.computed(&lit(value.map_err(from_datafusion)?), schema)
        };
        let mut copies = Vec::new();
        for set in sets.iter().filter(|_| has_sets) {
            let absent = (0..all_keys.len()).fold(0, |bits, key| bits << 1 | u64::from(!set.contains(&key)));
            let id = constant(
                ScalarValue::UInt64(Some(absent)).cast_to(aggregate.schema.field(all_keys.len()).data_type()),
            )?;
            let nulls = kept.iter().map(|key| {
                (!set.contains(key))
                    .then(|| constant(ScalarValue::try_new_null(&all_keys[*key].data_type)))
                    .transpose()
            });
            copies.push(nulls.chain([Ok(Some(id))]).collect::<Result<Vec<_>>>()?);
        }
        keys.extend(copies.first().and_then(|first| first.last()?.clone()).map(|mut id| {
            id.scalar.sql = format!(
                "the grouping set, of {}",
                list(
                    sets.iter()
                        .map(|set| format!("({})", list(set.iter().map(|&key| &all_keys[key].scalar.sql))))
                )
            );
            id
        }));
        let key_types = stored_types(&keys)?;
        let mut lasting = Vec::from_iter(keys.is_empty().then(Vec::new));
        for constants in copies.iter().filter_map(|copy| copy.iter().cloned().collect::<Option<Vec<_>>>()) {
            let columns =
                constants.iter().map(|value| value.expression().evaluate(Chunk::new(Vec::new(), 1)?.batch()));
            lasting.push(
                RowCodec::for_keys(&key_types)?
                    .encode(&columns.collect::<Result<Vec<_>, _>>()?, 1)?
                    .value(0)
                    .to_vec(),
            );
        }

        let mut inputs = Inputs::new(self, &input, schema, keys);
        let call = |expr: &Expr| match unaliased(expr) {
            Expr::AggregateFunction(call) => {
                inputs.call(call, expr.get_type(schema).map_err(from_datafusion)?)
            }
            _ => Err(Error::internal(format!("{expr} is not an aggregate"))),
        };
        let calls = aggregate.aggr_expr.iter().map(call).collect::<Result<Vec<_>>>()?;
        let window = window.map(|(window, end)| {
            (
                window,
                if shares_panes { WindowInput::Time } else { WindowInput::End }(
                    inputs.add(all_keys[end].clone()),
                ),
            )
        });
        let (values, call_count) = (inputs.values, calls.len());
        input =
            if calls.iter().any(Call::follows_arrival) { input.in_order() } else { input }.project(values);
        if !copies.is_empty() {
            let copy = |constants: &Vec<Option<Value>>| {
                let columns = input.columns.iter().enumerate();
                columns
                    .map(|(place, column)| {
                        constants.get(place).and_then(Option::as_ref).unwrap_or(column).expression()
                    })
                    .collect::<Vec<_>>()
            };
            let projections: Vec<_> = copies.iter().map(copy).collect();
            let make = move |_: &Setup<'_>| {
                Ok(Fanout::new(projections.iter().cloned().map(Calc::project).collect()))
            };
            input = input.then(Op::new(
                format!("Copy each row to its {} grouping sets", sets.len()),
                Timing::Passes,
                make,
            ));
        }
        let key_count = key_types.len();
        let stream =
            self.grouped(input, Grouping { aggregation: Aggregation { key_types, calls, lasting }, window })?;

        // The operator gives keys, results and then bounds; the query wants the bounds among the keys.
        let key =
            |key: usize| match (bound_of(key), window) {
                (Some(TIME), Some((window, _))) => {
                    self.window_time(&stream.columns[key_count + call_count + TIME], window)
                }
                (Some(bound), _) => stream.columns[key_count + call_count + bound].clone(),
                (None, _) => {
                    let is_start =
                        window.is_some_and(|(window, _)| all_keys[key].role == Role::Bound(window, START));
                    stream.columns[kept.partition_point(|&other| other < key)]
                        .clone()
                        .with_role(if is_start { all_keys[key].role } else { Role::Plain })
                }
            };
        let columns = (0..all_keys.len())
            .map(key)
            .chain(stream.columns[kept.len()..key_count + call_count].iter().cloned())
            .collect();
        Ok(stream.project(columns))
    }

    /// Each row of `input` once.
    pub(super) fn distinct_rows(&self, input: Stream) -> Result<Stream> {
        let aggregation =
            Aggregation { key_types: stored_types(&input.columns)?, calls: Vec::new(), lasting: Vec::new() };
        self.grouped(input, Grouping { aggregation, window: None })
    }

    /// (Keys..., results...), and then the bounds of a window.
    fn grouped(&self, mut input: Stream, mut grouping: Grouping) -> Result<Stream> {
        let Aggregation { key_types, calls, .. } = &grouping.aggregation;
        let (keys, key_types) = (input.columns[..key_types.len()].to_vec(), key_types.clone());
        let in_window =
            grouping.window.map_or_else(String::new, |(window, _)| format!(" in {}", window.describe()));
        let label =
            format!("Aggregate {} by {}{in_window}", list(calls.iter().map(|call| &call.name)), names(&keys));
        let results = calls.iter().map(|call| output(&call.name, call.output.clone(), Role::Plain));
        let columns: Vec<_> =
            keys.iter().map(|key| key.clone().with_role(Role::Plain)).chain(results).collect();
        let (retracts, has_results) = (input.updating(), !calls.is_empty());
        if let Some((window, _)) = grouping.window {
            input = self.shift(input, window, true);
        }
        if let Some((window @ Window { gap_ms: Some(gap_ms), .. }, WindowInput::Time(time))) = grouping.window
        {
            let layout =
                format!("{} keys{} {}", self.window_layout(window), layout_of(&keys), calls_layout(calls)?);
            let (results, values) = (SessionOutput::Results(grouping.aggregation), input.columns.clone());
            let op = Op::new(label, Timing::Needs, move |space| Sessions::new(space, gap_ms, time, &results))
                .session_state(layout);
            let shuffled = input.drop_late(time, false).with_head([key_of(&keys)?], &values).shuffle();
            return Ok(self.shift(
                shuffled.becomes(op, columns.into_iter().chain(window.bounds()), false),
                window,
                false,
            ));
        }
        input = self.mark_distinct(input, &mut grouping, &label)?;
        let Grouping { mut aggregation, window } = grouping;
        aggregation.calls.extend(retracts.then(|| Call::count(None)));
        aggregation.calls.iter_mut().for_each(|call| call.retracts = retracts);
        let layout = format!("keys{} {}", layout_of(&keys), calls_layout(&aggregation.calls)?);
        let panes = window.map(|(window, input)| PaneAssigner { windows: window.windows, input });

        let first = aggregation.clone();
        let partial = if aggregation.keeps_inputs() {
            let kept =
                list(aggregation.calls.iter().filter(|call| !call.is_invertible()).map(|call| &call.name));
            let op = Op::new(format!("Keep the values of {kept}"), Timing::Drops, move |space| {
                KeptAggregate::new(space, &first)
            })
            .meaning(&label)
            .state(
                format!("kept {layout}"),
                Bound::Grows(format!("the values of {kept}, until they are retracted")),
            );
            let values = input.columns.clone();
            input.with_head([key_of(&keys)?], &values).shuffle().then(op)
        } else {
            let shuffle = Op::of(
                Step::Shuffle(panes.map_or(0, |_| Pane::KEY_BYTES)),
                format!("Shuffle by {}", names(&keys)),
            );
            input
                .then(Op::new("Pre-aggregate", Timing::Passes, move |space| {
                    PartialAggregate::new(space.environment, &first, panes)
                }))
                .then(shuffle)
        };
        let keeps_values = aggregation.calls.iter().any(|call| call.keeps_values() && !retracts);
        if let Some((window, _)) = window {
            let make = move |space: &Setup<'_>| {
                WindowAggregate::new(space.environment, &aggregation, window.windows, space.cleaned_table(0)?)
            };
            let op = Op::new(label, Timing::Needs, make)
                .state(format!("{} {layout}", self.window_layout(window)), WINDOW_BOUND);
            let stream = partial.becomes(
                op.groups(key_types, Some(window.windows)),
                columns.into_iter().chain(window.bounds()),
                false,
            );
            return Ok(self.shift(stream, window, false));
        }
        let bound = match (&keys[..], keeps_values) {
            ([], false) => Bound::Fixed("one row"),
            (_, false) => Bound::Grows(format!("a row for each {}", names(&keys))),
            (_, true) => Bound::Grows(format!("every value of each group by {}", names(&keys))),
        };
        let op = Op::new(label, Timing::Drops, move |space| GroupAggregate::new(space, &aggregation))
            .waiting_for_barrier(true)
            .state(layout, bound)
            .groups(key_types, None);
        Ok(Stream {
            key: Some((0..keys.len()).collect()),
            ordered: true,
            ..partial.becomes(op, columns, retracts || has_results)
        })
    }

    /// Turns each `DISTINCT` count or sum into one that is filtered by a column of first occurrences. Calls with one argument share a set.
    fn mark_distinct(
        &self,
        mut input: Stream,
        Grouping { aggregation, window }: &mut Grouping,
        aggregate: &str,
    ) -> Result<Stream> {
        // Its shuffle by value would lose the order of a group's rows.
        let is_unordered = !aggregation.calls.iter().any(Call::follows_arrival);
        let is_marked = |call: &Call| {
            is_unordered && call.distinct && Call { distinct: false, ..call.clone() }.is_invertible()
        };
        let end = window.map(|(_, WindowInput::Time(column) | WindowInput::End(column))| column);
        if let Some(end) = end.filter(|_| aggregation.calls.iter().any(is_marked)) {
            input = input.drop_late(end, true);
        }
        while let Some(arguments) =
            aggregation.calls.iter().find(|call| is_marked(call)).map(|call| call.arguments.clone())
        {
            let (values, mut filters) = (input.columns.clone(), Vec::new());
            for call in
                aggregation.calls.iter_mut().filter(|call| is_marked(call) && call.arguments == arguments)
            {
                let filter = call.filter.map(|column| 1 + column);
                filters.extend((!filters.contains(&filter)).then_some(filter));
                (call.distinct, call.filter) = (
                    false,
                    filters.iter().position(|known| *known == filter).map(|place| values.len() + place),
                );
            }
            let distinct: Vec<_> = arguments.iter().map(|&(column, _)| values[column].clone()).collect();
            let expiry = end.map(|end| retime(&values[end], DataType::Int64, |end| end - 1));
            let parts = [expiry.as_slice(), &values[..aggregation.key_types.len()], &distinct].concat();
            let layout = format!(
                "distinct {} keys{} {}",
                window.map_or_else(String::new, |(window, _)| self.window_layout(window)),
                layout_of(&parts),
                filters.len()
            );
            let bound = if end.is_some() {
                WINDOW_BOUND
            } else {
                Bound::Grows(format!("each distinct {}", names(&parts)))
            };
            let flags = vec![output("first", DataType::Boolean, Role::Plain); filters.len()];
            let (retracts, timing) =
                (input.updating(), if end.is_some() { Timing::Needs } else { Timing::Drops });
            let op = Op::new(format!("Find the distinct {}", names(&distinct)), timing, move |space| {
                Distinct::new(space, &filters, retracts, end.is_some())
            });
            let shuffled = input.with_head([key_of(&parts)?], &values).shuffle();
            let columns = [&shuffled.columns[..], &flags].concat();
            input = shuffled.becomes(op.meaning(aggregate).state(layout, bound), columns, retracts).skip(1);
        }
        Ok(input)
    }
}
