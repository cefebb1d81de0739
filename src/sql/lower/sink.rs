//! The end of a flow: fits its rows to the sink's columns, and puts each key's changes in order.

use arrow::datatypes::DataType;
use datafusion::logical_expr::LogicalPlan;
use tidegate_actors::operator::{Map, Net, Settle};

use super::stream::{Op, Role, Stream, Value, key_of, layout_of, names, stored_types};
use super::{Lowering, union};
use crate::catalog::{Column, SqlType};
use crate::error::{Result, refuse};
use crate::plan::{Bound, StreamPlan, Timing};
use crate::sql::expression::conform;
use crate::sql::{Planner, Semantics};

/// One query's part in a flow: for each of the sink's columns, the query's column that fills it.
pub(crate) struct Target<'a> {
    pub(crate) plan: &'a LogicalPlan,
    pub(crate) sources: Vec<Option<usize>>,
}

impl<'a> Target<'a> {
    /// Fills a sink's columns in order.
    pub(crate) fn in_order(plan: &'a LogicalPlan) -> Self {
        Self { plan, sources: (0..plan.schema().fields().len()).map(Some).collect() }
    }
}

/// What a flow's sink is like.
pub(crate) struct SinkNeeds {
    pub(crate) columns: Vec<Column>,
    pub(crate) takes_updates: bool,
    /// Whether the order of changes is nothing to it.
    pub(crate) discards: bool,
    /// Whether a row replaces an earlier one with its key.
    pub(crate) upserts: bool,
    /// The key that it goes by, if it takes that on trust.
    pub(crate) key: Option<Vec<usize>>,
    /// Whether its readers expect rows that only pass through to keep their order.
    pub(crate) keeps_order: bool,
    /// What those who read it need of the watermark.
    pub(crate) timing: Timing,
    /// Whether the flow is spread over partitions, which share no barrier.
    pub(crate) is_spread: bool,
}

impl SinkNeeds {
    /// A sink that takes anything.
    pub(crate) fn any(columns: Vec<Column>) -> Self {
        Self {
            columns,
            takes_updates: true,
            discards: false,
            upserts: false,
            key: None,
            keeps_order: false,
            timing: Timing::Drops,
            is_spread: false,
        }
    }
}

impl<'a> Lowering<'a> {
    /// The plan that writes the rows of all `targets` to a sink.
    pub(crate) fn flow(
        planner: &'a Planner,
        semantics: &'a Semantics,
        targets: &[Target<'_>],
        sink: SinkNeeds,
    ) -> Result<StreamPlan> {
        let attempt = |prefers_appends| -> Result<_> {
            let mut lowering = Self { planner, semantics, prefers_appends, warnings: Vec::new() };
            let streams =
                targets.iter().map(|target| lowering.target(target, &sink.columns)).collect::<Result<_>>()?;
            Ok((union(streams), lowering.warnings))
        };
        let (mut stream, mut warnings) = match attempt(false) {
            Ok((stream, warnings)) if sink.takes_updates || !stream.updating() => (stream, warnings),
            first => attempt(true).or(first)?,
        };
        let mut key = stream.key.clone().filter(|_| stream.updating());
        if let Some(declared) = sink.key.filter(|_| stream.updating())
            && !key.as_ref().is_some_and(|own| own.iter().all(|column| declared.contains(column)))
        {
            warnings.push("the sink's PRIMARY KEY is not known to tell the query's rows apart. If two rows have one key at a checkpoint, the sink keeps either, and loses it when either goes".to_owned());
            (key, stream.ordered) = (Some(declared), false);
        }
        let mut encoded_key = None;
        if stream.updating() && !sink.discards {
            let parts = |stream: &Stream| {
                key.as_ref().map_or_else(
                    || stream.columns.clone(),
                    |key| key.iter().map(|&column| stream.columns[column].clone()).collect(),
                )
            };
            let by = |stream: &Stream| key_of(&parts(stream));
            // A log has each row's insert before its retraction, so its changes need no adding up.
            let is_bag_in_order = key.is_none() && stream.node.follows_a_log();
            if is_bag_in_order {
                stream = stream.then(Op::new("", Timing::Passes, |_| Ok(Map::split_updates())));
            }
            let is_ordered = is_bag_in_order || (stream.ordered && key.is_some());
            let (head, columns) = (by(&stream)?, stream.columns.clone());
            let types = stored_types(&columns)?;
            let settled_types = types.clone();
            let net = Op::new("Add up each checkpoint's changes", Timing::Passes, move |space| {
                Net::new(space.environment, &types)
            });
            stream = match is_ordered {
                // A shuffle is a topic there, and no sink needs a key on a certain partition.
                true if sink.is_spread => stream,
                true => stream.with_head([head], &columns).shuffle().skip(1),
                false => stream.with_head([head], &columns).shuffle().becomes(
                    net.waiting_for_barrier(true),
                    columns,
                    true,
                ),
            };
            if sink.is_spread && !is_ordered && key.is_some() {
                let (parts, columns) = (parts(&stream), stream.columns.clone());
                let label = format!("Keep the newest row of each {}", names(&parts));
                let settle = Op::new(label, Timing::Drops, move |space| Settle::new(space, &settled_types))
                    .state(
                        format!("settled keys{} values{}", layout_of(&parts), layout_of(&columns)),
                        Bound::Grows(format!("the sink's row for each {}", names(&parts))),
                    );
                stream = stream.with_head([key_of(&parts)?], &columns).becomes(settle, columns, true);
            }
            encoded_key = Some(by(&stream)?.expression());
        } else if sink.upserts || (sink.keeps_order && stream.node.has_no_shuffle()) {
            stream = stream.in_order();
        }
        let time = stream.columns.iter().position(|column| column.role.as_time() == Role::EventTime);
        stream.node.keep_watermarks(sink.timing, false);
        let mut plan = StreamPlan {
            root: stream.node,
            columns: sink.columns,
            key,
            encoded_key,
            time,
            ttl_ms: semantics.ttl_ms,
            warnings,
        };
        if plan.ttl_ms.is_some()
            && plan.states().any(|(node, state)| {
                matches!(state.bound, Bound::Grows(_)) && node.inputs.iter().any(|input| input.updating)
            })
        {
            plan.warnings.push("it has a TTL and takes rows that update, so a change to a row that it has forgotten can be lost, or make a result wrong; make the TTL longer than any row's life".to_owned());
        }
        plan.number_states(None);
        Ok(plan)
    }

    fn target(&mut self, Target { plan, sources }: &Target<'_>, columns: &[Column]) -> Result<Stream> {
        let stream = self.input(plan)?;
        let fit = |(source, column): (&Option<usize>, &Column)| {
            let given = source.map(|source| &stream.columns[source]);
            let (from, to) =
                (given.map_or(&DataType::Null, |given| &given.data_type), column.sql_type.arrow());
            if !column.sql_type.takes(from) {
                refuse!(
                    "the sink's column `{}` is a {}, and the query gives it a {}; columns go by position, so reorder them or CAST",
                    column.name,
                    column.sql_type,
                    SqlType::name_of(from)
                );
            }
            Ok(match given {
                Some(given) if *from == to && column.nullable => given.clone(),
                // Another type of string, a wider integer and a check for NULL all keep values apart.
                _ => {
                    let is_lossless = SqlType::holding(from).as_ref() == Some(&column.sql_type)
                        || (from.is_integer() && to.is_integer());
                    Value {
                        scalar: conform(*source, column),
                        data_type: to,
                        role: Role::Plain,
                        source: source.filter(|_| is_lossless),
                    }
                }
            })
        };
        let values = sources.iter().zip(columns).map(fit).collect::<Result<_>>()?;
        Ok(stream.project(values))
    }
}
