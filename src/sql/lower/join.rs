//! Lowers joins. One whose condition bounds each side's time by a value of the other's is an interval join.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, NullEquality};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{self, BinaryExpr, Expr, JoinType, Operator};
use tidegate_actors::operator::join::{IntervalJoin, Join, JoinKind, RegularJoin, TemporalJoin};
use tidegate_actors::operator::{Expression, Map};

use super::stream::{
    END, Op, Role, Stream, Value, Window, key_of, layout_of, list, meaning_of, names, output, stored_types,
};
use super::window::retime;
use super::{Lowering, Want, column_index};
use crate::error::{Result, refuse};
use crate::plan::{Bound, Step, Timing};
use crate::sql::errors::from_datafusion;
use crate::sql::expression::{fixed_nanos, show, unaliased};
use crate::sql::node::FlowNode;

const SIDES: [usize; 2] = [0, 1];

/// Whether none of some values is NULL.
#[derive(Debug)]
struct AllPresent(Vec<Arc<dyn Expression>>);

impl Expression for AllPresent {
    fn evaluate(&self, batch: &RecordBatch) -> tidegate_actors::Result<ArrayRef> {
        let mut nulls = None;
        for value in &self.0 {
            nulls = NullBuffer::union(nulls.as_ref(), value.evaluate(batch)?.logical_nulls().as_ref());
        }
        Ok(Arc::new(BooleanArray::new(
            nulls.map_or_else(|| BooleanBuffer::new_set(batch.num_rows()), NullBuffer::into_inner),
            None,
        )))
    }
}

pub(super) fn all_present(values: &[Value]) -> Value {
    Value::internal(AllPresent(values.iter().map(Value::expression).collect()), "", DataType::Boolean)
}

/// An expression as a column and a number of milliseconds that is added to it.
fn shifted_column(expr: &Expr, schema: &DFSchema) -> Option<(usize, i64)> {
    let millis = |interval: &Expr| {
        if let Expr::Literal(value, _) = interval {
            fixed_nanos(value).filter(|nanos| nanos % 1_000_000 == 0).map(|nanos| (nanos / 1_000_000) as i64)
        } else {
            None
        }
    };
    let add = |time: &Expr, more: i64| {
        shifted_column(time, schema).and_then(|(column, offset)| Some((column, offset.checked_add(more)?)))
    };
    match unaliased(expr) {
        Expr::Cast(cast) if matches!(cast.field.data_type(), DataType::Timestamp(unit, _) if *unit != TimeUnit::Second) => {
            shifted_column(&cast.expr, schema)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => {
            millis(right).and_then(|more| add(left, more)).or_else(|| add(right, millis(left)?))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => add(left, -millis(right)?),
        other => Some((column_index(other, schema)?, 0)),
    }
}

/// That a `column` of one side, plus `offset_ms`, is at most `limit`, a value of the other side.
struct Limit<'a> {
    column: usize,
    offset_ms: i64,
    limit: &'a Expr,
}

/// A join whose sides are lowered.
struct Joining<'a> {
    kind: JoinKind,
    sides: [Stream; 2],
    schemas: [&'a DFSchema; 2],
    on: Vec<[&'a Expr; 2]>,
    nulls_match: bool,
    condition: Option<Expr>,
}

pub(super) fn is_over(expr: &Expr, schema: &DFSchema) -> bool {
    expr.column_refs().iter().all(|column| schema.has_column(column))
}

impl Joining<'_> {
    /// Everything that the condition says is at most something of the other side, for columns of `side`.
    fn limits(&self, side: usize) -> Vec<Limit<'_>> {
        let compared = self.condition.iter().flat_map(split_conjunction).flat_map(|part| match part {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Lt | Operator::LtEq, right }) => {
                vec![(&**left, &**right)]
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Gt | Operator::GtEq, right }) => {
                vec![(&**right, &**left)]
            }
            Expr::Between(between) if !between.negated => {
                vec![(&*between.low, &*between.expr), (&*between.expr, &*between.high)]
            }
            _ => Vec::new(),
        });
        let equal = self.on.iter().filter(|_| !self.nulls_match).map(|pair| (pair[side], pair[1 - side]));
        let limit = |(low, limit)| {
            let (column, offset_ms) = shifted_column(low, self.schemas[side])?;
            let role = self.sides[side].columns[column].role;
            let is_bound = (role.is_time() || matches!(role, Role::Bound(_, END)))
                && is_over(limit, self.schemas[1 - side]);
            (is_bound && Expr::any_column_refs(limit) && !Expr::is_volatile(limit)).then_some(Limit {
                column,
                offset_ms,
                limit,
            })
        };
        equal.chain(compared).filter_map(limit).collect()
    }
}

/// How one side of an interval join is timed.
struct Timed {
    column: usize,
    /// The window whose end that is.
    window: Option<Window>,
    expiry: Value,
    /// How long after its own time a row expires, if that is the same for all.
    life_ms: Option<i64>,
}

impl Lowering<'_> {
    pub(super) fn join(&mut self, join: &logical_expr::Join) -> Result<Stream> {
        let kind = match join.join_type {
            _ if join.null_aware => refuse!("a flow cannot run this NOT IN; write it as NOT EXISTS"),
            JoinType::Inner => JoinKind::Inner,
            JoinType::Left => JoinKind::Left,
            JoinType::Right => JoinKind::Right,
            JoinType::Full => JoinKind::Full,
            JoinType::LeftSemi => JoinKind::Semi,
            JoinType::LeftAnti => JoinKind::Anti,
            JoinType::LeftMark => JoinKind::Mark,
            other => refuse!("a flow cannot run a {other} join; swap its sides"),
        };
        let (left, mut right) = (self.input(&join.left)?, self.input(&join.right)?);
        let schemas = [&**join.left.schema(), join.right.schema()];
        // With no key, every right row that comes meets every left row, so equal ones must come once.
        if join.on.is_empty()
            && !kind.pairs()
            && join.filter.as_ref().is_none_or(|filter| is_over(filter, schemas[0]))
        {
            right = self.distinct_rows(right.project(Vec::new()))?;
        }
        let on = join.on.iter().map(|(left, right)| [left, right]).collect();
        let nulls_match = join.null_equality == NullEquality::NullEqualsNull;
        let joining =
            Joining { kind, sides: [left, right], schemas, on, nulls_match, condition: join.filter.clone() };
        match self.times(&joining)? {
            Some(times) => self.interval_join(joining, times),
            None => self.regular_join(joining),
        }
    }

    fn times(&self, joining: &Joining<'_>) -> Result<Option<[Timed; 2]>> {
        let limits = SIDES.map(|side| joining.limits(side).into_iter().next());
        let [Some(left), Some(right)] = &limits else { return Ok(None) };
        let windows = [(0, left), (1, right)].map(|(side, limit)| {
            match joining.sides[side].columns[limit.column].role {
                Role::Bound(window, END) => Some(window),
                _ => None,
            }
        });
        let [left_zone, right_zone] =
            windows.map(|window| window.and_then(|window| self.zone_of(window)).is_some());
        if joining.sides.iter().any(Stream::updating) || left_zone != right_zone {
            return Ok(None);
        }
        let timed = |side: usize, own: &Limit<'_>, other: &Limit<'_>| -> Result<Timed> {
            // A window's time is its last millisecond.
            let back_ms = other.offset_ms + i64::from(windows[1 - side].is_some());
            let limit = self.value(other.limit, joining.schemas[side], &joining.sides[side])?;
            let life = shifted_column(other.limit, joining.schemas[side])
                .filter(|&(column, _)| column == own.column);
            Ok(Timed {
                column: own.column,
                window: windows[side],
                expiry: retime(&limit, DataType::Int64, move |limit| limit.saturating_sub(back_ms)),
                life_ms: life.map(|(_, offset_ms)| offset_ms - back_ms + i64::from(windows[side].is_some())),
            })
        };
        Ok(Some([timed(0, left, right)?, timed(1, right, left)?]))
    }

    /// Shuffles both sides, each with its `tail` after its values. Returns that, the join, and its label, layout and meaning.
    fn meet(
        &self,
        joining: Joining<'_>,
        tails: [Vec<Value>; 2],
        what: &str,
    ) -> Result<(Stream, Join, [String; 3])> {
        let Joining { kind, sides, schemas, on, nulls_match, condition } = joining;
        let both = schemas[0].join(schemas[1]).map_err(from_datafusion)?;
        if condition.as_ref().is_some_and(Expr::is_volatile) {
            refuse!(
                "a join's condition cannot read the clock or a random number; put that in a column before the join"
            );
        }
        let equalities = on.iter().map(|[left, right]| {
            format!(
                "{} {} {}",
                show(left),
                if nulls_match { "IS NOT DISTINCT FROM" } else { "=" },
                show(right)
            )
        });
        let label =
            format!("{kind:?} {what}join on {}", list(equalities.chain(condition.as_ref().map(show))));
        let condition = condition.map(|condition| self.computed(&condition, &both)).transpose()?;
        let meaning = format!(
            "{} {}",
            list(sides.iter().map(|side| names(&side.columns))),
            meaning_of(condition.as_slice())
        );
        let join = Join {
            kind,
            types: [stored_types(&sides[0].columns)?, stored_types(&sides[1].columns)?],
            condition: condition.as_ref().map(Value::expression),
        };
        let (mut layout, mut inputs, mut columns, mut by) =
            (format!("{kind:?} {what}join"), Vec::new(), Vec::new(), String::new());
        let updating = sides.iter().any(Stream::updating);
        for ((side, stream), tail) in sides.into_iter().enumerate().zip(tails) {
            let keys = self.values_of(on.iter().map(|pair| pair[side]), schemas[side], &stream)?;
            let present = all_present(if nulls_match { &[] } else { &keys });
            layout += &format!(
                " keys{} {}{}",
                layout_of(&keys),
                if stream.updating() { "bag" } else { "rows" },
                layout_of(&stream.columns)
            );
            columns.extend(stream.columns.iter().filter(|_| side == 0 || kind.pairs()).cloned());
            let values = [&stream.columns[..], &tail].concat();
            let stream = stream.with_head([key_of(&keys)?, present], &values);
            inputs.push(
                if side == 0 {
                    stream
                } else {
                    stream.then(Op::new("", Timing::Passes, |_| Ok(Map::to_right_side())))
                }
                .node,
            );
            by = if side == 0 { names(&keys) } else { by };
        }
        columns.extend((kind == JoinKind::Mark).then(|| output("mark", DataType::Boolean, Role::Plain)));
        let shuffle = Op::of(Step::Shuffle(0), format!("Shuffle by {by}"));
        Ok((Stream::new(shuffle.node(inputs, updating), columns), join, [label, layout, meaning]))
    }

    fn regular_join(&self, joining: Joining<'_>) -> Result<Stream> {
        let (kind, sides) = (joining.kind, &joining.sides);
        let bags = SIDES.map(|side| sides[side].updating() || (side == 1 && !kind.pairs()));
        let updating =
            sides.iter().any(Stream::updating) || !matches!(kind, JoinKind::Inner | JoinKind::Semi);
        let keys = SIDES.map(|side| {
            sides[side].key.as_ref().map(|key| {
                key.iter().map(|column| column + side * sides[0].columns.len()).collect::<Vec<_>>()
            })
        });
        let is_unique = |side: usize| {
            let is_joined = |&column: &usize| {
                joining.on.iter().any(|pair| column_index(pair[side], joining.schemas[side]) == Some(column))
            };
            sides[side].key.as_ref().is_some_and(|key| key.iter().all(is_joined))
        };
        let key = match (kind, keys) {
            (JoinKind::Full, _) => None,
            (_, [left, _]) if !kind.pairs() || (kind != JoinKind::Right && is_unique(1)) => left,
            (_, [_, right]) if kind != JoinKind::Left && is_unique(0) => right,
            (_, [left, right]) => left.zip(right).map(|(left, right)| [left, right].concat()),
        };
        let (input, join, [label, layout, meaning]) = self.meet(joining, Default::default(), "")?;
        let columns: Vec<_> =
            input.columns.iter().map(|column| column.clone().with_role(Role::Plain)).collect();
        let op = Op::new(label, Timing::PassesEnd, move |space| RegularJoin::new(space, join.clone(), bags));
        Ok(Stream {
            key,
            ..input.becomes(
                op.meaning(meaning)
                    .state(layout, Bound::Grows("every row of both sides of a join".to_owned())),
                columns,
                updating,
            )
        })
    }

    fn interval_join(&self, joining: Joining<'_>, times: [Timed; 2]) -> Result<Stream> {
        let (kind, mut tails) = (joining.kind, <[Vec<Value>; 2]>::default());
        let lives = times[0].life_ms.zip(times[1].life_ms);
        let window = times[0].window.filter(|_| times[0].window == times[1].window && lives == Some((0, 0)));
        let mut sides = Vec::new();
        for ((side, stream), timed) in joining.sides.into_iter().enumerate().zip(&times) {
            let time = stream.columns[timed.column].clone();
            let mut stream = match timed.window {
                Some(window) => self.shift(stream, window, true),
                None => self.timed(stream, time.source, &time.scalar.sql, "an interval join")?.0,
            };
            let (is_end, is_padded) =
                (timed.window.is_some(), kind.pairs() && kind.shows_alone(1 - side, false));
            for (place, column) in stream.columns.iter_mut().enumerate() {
                column.role = match column.role {
                    Role::Bound(own, _) if !is_padded && Some(own) == window => column.role,
                    role if !is_padded && place == timed.column && lives.is_some() => role.as_time(),
                    _ => Role::Plain,
                };
            }
            tails[side] = vec![
                retime(&time, DataType::Int64, move |time| time - i64::from(is_end)),
                timed.expiry.clone(),
            ];
            sides.push(stream.drop_late(timed.column, is_end));
        }
        let sides = [sides.remove(0), sides.remove(0)];
        let (input, join, [label, layout, meaning]) = self.meet(
            Joining { sides, ..joining },
            tails,
            if window.is_some() { "window " } else { "interval " },
        )?;
        let (delay_ms, columns) =
            (lives.map_or(0, |(left, right)| left.max(right).max(0)), input.columns.clone());
        let op = Op::new(label, Timing::Needs, move |space| IntervalJoin::new(space, join.clone(), delay_ms))
            .meaning(meaning)
            .state(
                layout + &times[0].window.map_or_else(String::new, |window| self.window_layout(window)),
                Bound::Watermark("a row is cleaned once no match can come"),
            );
        let stream = input.becomes(op, columns, false);
        Ok(match times[0].window {
            Some(window) => self.shift(stream, window, false),
            None => stream,
        })
    }

    /// Its expressions are the time and the condition.
    pub(super) fn temporal_join(&mut self, node: &FlowNode, kind: JoinKind) -> Result<Stream> {
        let (left, schemas) =
            (self.timed_input(&node.inputs[0])?, SIDES.map(|side| &**node.inputs[side].schema()));
        let time = self.value(&node.exprs[0], schemas[0], &left)?;
        let (mut left, time_column) = self.timed(left, time.source, &time.scalar.sql, "a temporal join")?;
        let mut right = self.lower(&node.inputs[1], Want { versions: true, ..Want::default() })?;
        let (Some(key), Some(version)) =
            (right.key.clone(), right.columns.iter().find(|column| column.role == Role::EventTime).cloned())
        else {
            refuse!(
                "FOR SYSTEM_TIME AS OF needs versions: a table with a PRIMARY KEY and a WATERMARK, or a view that keeps each key's last row by event time, with its key and its time. To look a row up as the table is now, write AS OF PROCTIME()"
            );
        };
        let mut parts = split_conjunction(&node.exprs[1]);
        let mut on = Vec::new();
        for &column in &key {
            let is_key = |expr: &Expr| {
                column_index(if let Expr::Cast(cast) = expr { &cast.expr } else { expr }, schemas[1])
                    == Some(column)
            };
            let found = parts.iter().enumerate().find_map(|(place, &part)| match part {
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
                    [[&**left, &**right], [&**right, &**left]]
                        .into_iter()
                        .find(|pair| is_over(pair[0], schemas[0]) && is_key(pair[1]))
                        .map(|pair| (place, pair))
                }
                _ => None,
            });
            let Some((place, pair)) = found else {
                refuse!(
                    "the join's condition must set `{}`, of the versioned table's key, equal to a value of the other side",
                    schemas[1].field(column).name()
                )
            };
            parts.remove(place);
            on.push(pair);
        }
        left.columns.iter_mut().for_each(|column| {
            column.role = if column.source == Some(time_column) { Role::EventTime } else { Role::Plain }
        });
        right.columns.iter_mut().for_each(|column| column.role = Role::Plain);
        let (sides, condition) =
            ([left.drop_late(time_column, false), right], conjunction(parts.into_iter().cloned()));
        let (input, join, [label, layout, meaning]) = self.meet(
            Joining { kind, sides, schemas, on, nulls_match: false, condition },
            [vec![time], vec![version]],
            "temporal ",
        )?;
        let op = Op::new(label, Timing::Needs, move |space| TemporalJoin::new(space, join.clone()));
        let columns = input.columns.clone();
        Ok(input.becomes(
            op.meaning(meaning).state(layout, Bound::Grows("the current version of each key".to_owned())),
            columns,
            false,
        ))
    }
}
