//! Time: window functions, processing time, time zones and sorting by time.
//!
//! Between operators the watermark is an instant. One that goes by a window's end on a zone's wall clock has it shifted there and back.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use tidegate_actors::message::event_times;
use tidegate_actors::operator::Expression;
use tidegate_actors::operator::time::{ProcessingTime, ShiftWatermark, SortByTime, Zone};
use tidegate_actors::operator::window::{BOUND_TYPE, Expand, SessionOutput, Sessions, Windows};

use super::Lowering;
use super::stream::{
    END, Op, Order, Role, START, Stream, TIME, Value, Window, key_of, layout_of, names, order_layout, output,
    sort_key_of, stored_types,
};
use crate::catalog::SqlType;
use crate::error::{Result, refuse};
use crate::plan::{Bound, PROCESSING_TIME, Timing, describe_windows, duration};
use crate::sql::node::FlowNode;
use crate::sql::window::{BOUND_COLUMNS, WindowSpec};

/// A time in milliseconds, changed, as another type.
pub(super) struct Retime {
    time: Arc<dyn Expression>,
    change: Box<dyn Fn(i64) -> i64 + Send + Sync>,
    data_type: DataType,
}

impl std::fmt::Debug for Retime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Retime").field(&self.time).finish()
    }
}

impl Expression for Retime {
    fn evaluate(&self, batch: &RecordBatch) -> tidegate_actors::Result<ArrayRef> {
        Ok(cast(
            &event_times(&self.time.evaluate(batch)?)?.unary::<_, Int64Type>(&self.change),
            &self.data_type,
        )?)
    }
}

pub(super) fn retime(
    time: &Value,
    data_type: DataType,
    change: impl Fn(i64) -> i64 + Send + Sync + 'static,
) -> Value {
    Value::internal(
        Retime { time: time.expression(), change: Box::new(change), data_type: data_type.clone() },
        &time.scalar.sql,
        data_type,
    )
    .reading([time])
}

impl Window {
    pub(super) fn describe(self) -> String {
        self.gap_ms.map_or_else(
            || describe_windows(self.windows),
            |gap_ms| format!("SESSION with a gap of {}", duration(gap_ms)),
        )
    }

    /// The columns that an operator gives for its bounds.
    pub(super) fn bounds(self) -> [Value; 3] {
        [START, END, TIME].map(|bound| output(BOUND_COLUMNS[bound], BOUND_TYPE, Role::Bound(self, bound)))
    }
}

impl Lowering<'_> {
    pub(super) fn zone_of(&self, window: Window) -> Option<Zone> {
        self.semantics.zone.as_ref().filter(|_| window.is_local).map(|(_, zone)| *zone)
    }

    pub(super) fn window_layout(&self, window: Window) -> String {
        let Windows { size_ms, slide_ms, offset_ms, cumulates } = window.windows;
        let zone = self
            .semantics
            .zone
            .as_ref()
            .filter(|_| window.is_local)
            .map_or_else(String::new, |(name, _)| format!(" in {name}"));
        match window.gap_ms {
            Some(gap_ms) => format!("sessions({gap_ms}){zone}"),
            None => format!(
                "{}({size_ms}, {slide_ms}, {offset_ms}){zone}",
                if cumulates { "cumulating" } else { "windows" }
            ),
        }
    }

    /// Moves the watermark to the clock of a window's bounds, or back.
    pub(super) fn shift(&self, stream: Stream, window: Window, to_local: bool) -> Stream {
        match self.zone_of(window) {
            Some(zone) => {
                stream.then(Op::new("", Timing::Passes, move |_| Ok(ShiftWatermark::new(zone, to_local))))
            }
            None => stream,
        }
    }

    /// The `window_time` that an operator gave, with the type that the query has for it.
    pub(super) fn window_time(&self, time: &Value, window: Window) -> Value {
        if !window.is_local {
            return time.clone();
        }
        let zone = self.zone_of(window);
        retime(time, SqlType::TimestampLtz(3).arrow(), move |local| {
            zone.map_or(local, |zone| zone.instants(local).1)
        })
        .with_role(time.role)
    }

    /// Makes the watermark be about `column`, or says why it cannot be. `user` is what needs it.
    pub(super) fn timed(
        &self,
        mut stream: Stream,
        column: Option<usize>,
        name: &str,
        user: &str,
    ) -> Result<(Stream, usize)> {
        if stream.updating() {
            refuse!(
                "{user} needs rows that are only added, and its input updates; give it a table that only gains rows, or the result of a window"
            );
        }
        let Some(column) = column.filter(|&column| stream.columns[column].role.is_time()) else {
            refuse!(
                "`{name}` has no watermark, which {user} needs. Declare WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND in its table, and pass the column on unchanged"
            );
        };
        if stream.columns[column].role == Role::ProcessingTime {
            stream.columns.iter_mut().for_each(|other| other.role = Role::Plain);
            stream.columns[column].role = Role::EventTime;
            let op = Op::new(format!("Read the clock into {name}"), Timing::NeedsEnd, move |space| {
                ProcessingTime::new(space, column)
            });
            stream = stream.then(
                op.waiting_for_barrier(true)
                    .state(PROCESSING_TIME.to_owned(), Bound::Fixed("the last reading")),
            );
        }
        Ok((stream, column))
    }

    /// (Key, sort key, `values`), shuffled and sorted. The stream is timed, by the column that is the value `time`.
    pub(super) fn sorted(
        &self,
        stream: Stream,
        keys: &[Value],
        order: &Order,
        values: &[Value],
        time: usize,
        keeps_peers: bool,
    ) -> Result<Stream> {
        let (types, head) = (stored_types(values)?, [key_of(keys)?, sort_key_of(order)?]);
        let op = Op::new(format!("Sort by {}", head[1].scalar.sql), Timing::Needs, move |space| {
            SortByTime::new(space, &types, time, keeps_peers)
        })
        .meaning(format!("{} of {}", names(values), names(keys)))
        .state(
            format!(
                "sorted keys{} order{} values{}",
                layout_of(keys),
                order_layout(order),
                layout_of(values)
            ),
            Bound::Watermark("a row waits until the watermark is past it"),
        );
        Ok(stream.in_order().with_head(head, values).drop_late(2 + time, false).shuffle().then(op))
    }

    pub(super) fn window(
        &mut self,
        node: &FlowNode,
        spec: &WindowSpec,
        shares_panes: bool,
    ) -> Result<Stream> {
        let (mut input, schema) = (self.timed_input(&node.inputs[0])?, node.inputs[0].schema());
        let mut time = self.value(&node.exprs[0], schema, &input)?;
        let window = Window {
            windows: spec.windows,
            gap_ms: spec.gap_ms,
            is_local: matches!(time.data_type, DataType::Timestamp(_, Some(_))),
        };
        // Over rows that update, a window is only a way to group them.
        let updating = input.updating() && window.gap_ms.is_none();
        if !updating {
            input = self.timed(input, time.source, &time.scalar.sql, "a window")?.0;
        }
        if let Some(zone) = self.zone_of(window) {
            time = retime(&time, BOUND_TYPE, move |instant| instant.saturating_add(zone.offset_ms(instant)));
        }
        if spec.windows.slide_ms > spec.windows.size_ms {
            self.warnings.push(format!("{} has gaps, and rows in a gap count in no window. HOP takes the slide first, and then the size", window.describe()));
        }
        let kept: Vec<_> =
            input.columns.iter().map(|column| column.clone().with_role(column.role.as_time())).collect();
        if shares_panes && !updating {
            // The time stands in for each bound until the aggregate, which makes the real ones.
            let bounds = [START, END, TIME].map(|bound| time.clone().with_role(Role::Bound(window, bound)));
            return Ok(input.project([&kept[..], &bounds].concat()));
        }
        let (width, time_column) = (kept.len(), time.source.unwrap_or(kept.len()));
        let values: Vec<_> = kept.into_iter().chain(time.source.is_none().then_some(time)).collect();
        let stream = if let Some(gap_ms) = window.gap_ms {
            let (keys, rows) = (
                self.values_of(&node.exprs[1..], schema, &input)?,
                SessionOutput::Rows(stored_types(&values)?),
            );
            let op = Op::new(
                format!("Give each row its {} by {}", window.describe(), names(&keys)),
                Timing::Needs,
                move |space| Sessions::new(space, gap_ms, time_column, &rows),
            )
            .meaning(names(&values))
            .session_state(format!(
                "{} keys{} values{}",
                self.window_layout(window),
                layout_of(&keys),
                layout_of(&values)
            ));
            let input = self
                .shift(input.with_head([key_of(&keys)?], &values), window, true)
                .drop_late(1 + time_column, false)
                .shuffle();
            let columns = values.into_iter().map(|value| value.with_role(Role::Plain));
            self.shift(input.becomes(op, columns.chain(window.bounds()), false), window, false)
        } else {
            let label = format!("Copy each row to its windows, {}", window.describe());
            let op = Op::new(label, Timing::Passes, move |space| {
                Ok(Expand::new(space.environment, window.windows, time_column))
            });
            input.project(values.clone()).becomes(
                op.meaning(self.window_layout(window)),
                values.into_iter().chain(window.bounds()),
                updating,
            )
        };
        let bounds = &stream.columns[stream.columns.len() - BOUND_COLUMNS.len()..];
        let columns =
            [&stream.columns[..width], &bounds[..TIME], &[self.window_time(&bounds[TIME], window)]].concat();
        Ok(stream.project(columns))
    }
}
