//! A stream as lowering builds it, and what is known of it: which columns carry time, and which tell its rows apart.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use tidegate_actors::operator::time::DropLate;
use tidegate_actors::operator::window::Windows;
use tidegate_actors::operator::{Calc, Expression, Key, Operator, Setup, SortKey};
use tidegate_actors::state::RowCodec;

use crate::catalog::SqlType;
use crate::error::{Result, refuse};
use crate::plan::{Bound, Node, Scalar, State, Step, Timing};
use crate::side_input::Shape;
use crate::sql::expression::pick;

/// The windows of one call of a window function.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Window {
    /// For sessions, every millisecond can end one.
    pub(super) windows: Windows,
    pub(super) gap_ms: Option<i64>,
    /// Whether the time is an instant, so that the bounds are on the time zone's wall clock.
    pub(super) is_local: bool,
}

/// The places of `window_start`, `window_end` and `window_time` among the bounds.
pub(super) const START: usize = 0;
pub(super) const END: usize = 1;
pub(super) const TIME: usize = 2;

/// What a column means for time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    /// The watermark is about this column.
    EventTime,
    /// `PROCTIME()`. It becomes an event time where an operator needs one.
    ProcessingTime,
    Bound(Window, usize),
}

impl Role {
    pub(super) fn is_time(self) -> bool {
        matches!(self, Self::EventTime | Self::ProcessingTime | Self::Bound(_, TIME))
    }

    /// What is left of it after an operator that keeps times and breaks windows.
    pub(super) fn as_time(self) -> Self {
        if matches!(self, Self::EventTime | Self::Bound(_, TIME)) { Self::EventTime } else { Self::Plain }
    }
}

/// The window whose start and end are both among `values`, and the place of its end.
pub(super) fn window_among(values: &[Value]) -> Option<(Window, usize)> {
    values.iter().enumerate().find_map(|(place, value)| match value.role {
        Role::Bound(window, END) if values.iter().any(|start| start.role == Role::Bound(window, START)) => {
            Some((window, place))
        }
        _ => None,
    })
}

/// A column of a stream, or one that is computed from its columns.
#[derive(Debug, Clone)]
pub(super) struct Value {
    pub(super) scalar: Scalar,
    pub(super) data_type: DataType,
    pub(super) role: Role,
    /// The column that it is, or that it is a cast of which loses nothing.
    pub(super) source: Option<usize>,
}

impl Value {
    /// One that serves an operator, and that `EXPLAIN` does not show.
    pub(super) fn internal(
        expression: impl Expression + 'static,
        sql: impl Into<String>,
        data_type: DataType,
    ) -> Self {
        Self {
            scalar: Scalar {
                expression: Arc::new(expression),
                sql: sql.into(),
                reads: Vec::new(),
                is_column: true,
            },
            data_type,
            role: Role::Plain,
            source: None,
        }
    }

    pub(super) fn expression(&self) -> Arc<dyn Expression> {
        Arc::clone(&self.scalar.expression)
    }

    /// One that is made of `parts`.
    pub(super) fn reading<'a>(mut self, parts: impl IntoIterator<Item = &'a Self>) -> Self {
        self.scalar.reads = parts.into_iter().flat_map(|part| part.scalar.reads.clone()).collect();
        self
    }

    pub(super) fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }
}

pub(super) fn list<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    if items.is_empty() { "nothing".to_owned() } else { items.join(", ") }
}

pub(super) fn names(values: &[Value]) -> String {
    list(values.iter().map(|value| &value.scalar.sql))
}

/// What `values` compute, for an operator's meaning.
pub(super) fn meaning_of(values: &[Value]) -> String {
    list(values.iter().map(|value| format!("{} {:?}", value.scalar.sql, value.scalar.reads)))
}

/// The types of values that go into state.
pub(super) fn stored_types(values: &[Value]) -> Result<Vec<DataType>> {
    if let Some(Value { scalar, data_type, .. }) =
        values.iter().find(|value| !RowCodec::supports(&value.data_type))
    {
        refuse!(
            "a flow cannot keep `{}` in its state, as it has the type {}; CAST it",
            scalar.sql,
            SqlType::name_of(data_type)
        );
    }
    Ok(values.iter().map(|value| value.data_type.clone()).collect())
}

/// Types as a state's layout spells them.
pub(super) fn spell<'a>(types: impl IntoIterator<Item = &'a DataType>) -> String {
    format!("({})", types.into_iter().map(SqlType::name_of).collect::<Vec<_>>().join(", "))
}

pub(super) fn layout_of(values: &[Value]) -> String {
    spell(values.iter().map(|value| &value.data_type))
}

fn encoder(parts: &[Value]) -> Result<Key> {
    Ok(Key::new(parts.iter().map(Value::expression).collect(), &stored_types(parts)?)?)
}

pub(super) fn key_of(parts: &[Value]) -> Result<Value> {
    Ok(Value::internal(encoder(parts)?, names(parts), DataType::Binary).reading(parts))
}

/// An `ORDER BY`.
pub(super) type Order = [(Value, SortOptions)];

pub(super) fn sort_key_of(order: &Order) -> Result<Value> {
    let parts = order
        .iter()
        .map(|(value, options)| Ok((encoder(std::slice::from_ref(value))?, *options)))
        .collect::<Result<_>>()?;
    let names = order.iter().map(|(value, options)| {
        let nulls = match (options.descending, options.nulls_first) {
            (false, false) => " NULLS LAST",
            (true, true) => " NULLS FIRST",
            _ => "",
        };
        format!("{}{}{nulls}", value.scalar.sql, if options.descending { " DESC" } else { "" })
    });
    Ok(Value::internal(SortKey(parts), list(names), DataType::Binary)
        .reading(order.iter().map(|(value, _)| value)))
}

pub(super) fn order_layout(order: &Order) -> String {
    spell(order.iter().map(|(value, _)| &value.data_type))
}

/// An operator that is yet to be added to a stream.
pub(super) struct Op(Node);

impl Op {
    /// One with an empty `label` is left out of `EXPLAIN`.
    pub(super) fn new<O: Operator + 'static>(
        label: impl Into<String>,
        timing: Timing,
        make: impl Fn(&Setup<'_>) -> tidegate_actors::Result<O> + Send + Sync + 'static,
    ) -> Self {
        Self::of(Step::Operator(Box::new(move |space| Ok(Box::new(make(space)?))), timing), label.into())
    }

    pub(super) fn of(step: Step, label: String) -> Self {
        Self(Node {
            step,
            meaning: label.clone(),
            label,
            state: None,
            updating: false,
            waits_for_barrier: false,
            inputs: Vec::new(),
            side_inputs: Vec::new(),
        })
    }

    pub(super) fn state(mut self, layout: String, bound: Bound) -> Self {
        self.0.state = Some(State { number: 0, layout, bound, groups: None, has_sessions: false });
        self
    }

    pub(super) fn session_state(mut self, layout: String) -> Self {
        let bound = Bound::Watermark("a session is removed once it closes");
        self.0.state = Some(State { number: 0, layout, bound, groups: None, has_sessions: true });
        self
    }

    pub(super) fn waiting_for_barrier(mut self, waits: bool) -> Self {
        self.0.waits_for_barrier = waits;
        self
    }

    pub(super) fn side_inputs(mut self, side_inputs: Vec<Arc<Shape>>) -> Self {
        self.0.side_inputs = side_inputs;
        self
    }

    pub(super) fn groups(mut self, key_types: Vec<DataType>, windows: Option<Windows>) -> Self {
        self.0.state.iter_mut().for_each(|state| state.groups = Some((key_types.clone(), windows)));
        self
    }

    /// Adds to its meaning what its label leaves out.
    pub(super) fn meaning(mut self, more: impl std::fmt::Display) -> Self {
        self.0.meaning = format!("{} [{more}]", self.0.meaning);
        self
    }

    pub(super) fn node(self, inputs: Vec<Node>, updating: bool) -> Node {
        Node { inputs, updating, ..self.0 }
    }
}

pub(super) struct Stream {
    pub(super) node: Node,
    /// Each as itself.
    pub(super) columns: Vec<Value>,
    /// Columns in which no two of its rows agree, once an epoch is over.
    pub(super) key: Option<Vec<usize>>,
    /// Whether the changes of one key come from one actor, in their order.
    pub(super) ordered: bool,
}

/// Columns with the names, types and roles of `values`.
fn columns_of(values: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let column = |(place, value): (usize, Value)| Value {
        scalar: pick(place, &value.scalar.sql),
        source: Some(place),
        ..value
    };
    values.into_iter().enumerate().map(column).collect()
}

/// Describes a column of an operator's output.
pub(super) fn output(name: &str, data_type: DataType, role: Role) -> Value {
    Value { scalar: pick(0, name), data_type, role, source: None }
}

impl Stream {
    /// One with no key, whose columns are like `columns`.
    pub(super) fn new(node: Node, columns: impl IntoIterator<Item = Value>) -> Self {
        Self { node, columns: columns_of(columns), key: None, ordered: false }
    }

    pub(super) fn updating(&self) -> bool {
        self.node.updating
    }

    /// Adds an operator that leaves the columns as they are.
    pub(super) fn then(self, op: Op) -> Self {
        let updating = self.updating();
        Self { node: op.node(vec![self.node], updating), ..self }
    }

    /// Adds an operator that makes new rows. Those of an updating one have no time.
    pub(super) fn becomes(self, op: Op, columns: impl IntoIterator<Item = Value>, updating: bool) -> Self {
        let columns =
            columns.into_iter().map(|column| if updating { column.with_role(Role::Plain) } else { column });
        Self::new(op.node(vec![self.node], updating), columns)
    }

    pub(super) fn project(self, values: Vec<Value>) -> Self {
        let place = |&column: &usize| values.iter().position(|value| value.source == Some(column));
        let key = self.key.as_ref().and_then(|key| key.iter().map(place).collect());
        let is_as_it_is = |(value, column): (&Value, &Value)| {
            Arc::ptr_eq(&value.scalar.expression, &column.scalar.expression)
        };
        if values.len() == self.columns.len() && values.iter().zip(&self.columns).all(is_as_it_is) {
            return Self { columns: columns_of(values), ..self };
        }
        let label = if values.iter().all(|value| value.scalar.is_column) {
            String::new()
        } else {
            format!("Project {}", names(&values))
        };
        let expressions: Vec<_> = values.iter().map(Value::expression).collect();
        let op = Op::new(label, Timing::Passes, move |_| Ok(Calc::project(expressions.clone())))
            .meaning(meaning_of(&values));
        Self { columns: columns_of(values), key, ..self.then(op) }
    }

    /// Without its first `count` columns.
    pub(super) fn skip(self, count: usize) -> Self {
        let rest = self.columns[count..].to_vec();
        self.project(rest)
    }

    /// The `head` and then the `values`, where the first of the head is a key.
    pub(super) fn with_head(self, head: impl IntoIterator<Item = Value>, values: &[Value]) -> Self {
        self.project(head.into_iter().chain(values.iter().cloned()).collect())
    }

    /// Sends each row to the worker that owns the key in its first column.
    pub(super) fn shuffle(self) -> Self {
        let label = format!("Shuffle by {}", self.columns[0].scalar.sql);
        self.then(Op::of(Step::Shuffle(0), label))
    }

    /// Sets aside the rows whose time, or whose window's end, in `column` is behind the watermark.
    pub(super) fn drop_late(self, column: usize, is_end: bool) -> Self {
        self.then(Op::new("", Timing::Needs, move |_| Ok(DropLate::new(column, is_end))))
    }

    pub(super) fn in_order(mut self) -> Self {
        self.node.keep_order();
        self
    }
}
