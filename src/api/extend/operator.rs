//! Keyed operators.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::FieldRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::operator::process::{Logic, Scope};

use super::side_input::SideInputs;
use super::{BoxError, call, load, save};
use crate::api::convert::{chunk_of, deserialize};
use crate::catalog::{Column, SqlType};
use crate::error::{Result, refuse};
use crate::sql::{CustomOperator, SideColumns, parse_signature};

/// A function of a table, with a state for each key, and timers. Its state commits with its flow, and so sees each row exactly once.
///
/// SQL calls it as `name(TABLE t PARTITION BY key [, DESCRIPTOR(ts)])`, on rows that are only added. The result has the keys, then the columns of
/// its signature and, given a `DESCRIPTOR`, the event time `rowtime`. With that, a key's rows and timers come in the order of their times, once the
/// watermark is past them, and late rows are set aside. Without it, rows come as they arrive, and there are no timers.
///
/// ```
/// use tidegate::extend::{BoxError, Context, KeyedOperator};
///
/// #[derive(serde::Deserialize)]
/// struct Ping { level: i32 }
///
/// /// Reports the last level of a device that has been silent for a minute.
/// struct Silences;
///
/// impl KeyedOperator for Silences {
///     type Input = Ping;
///     /// When the silence will have lasted a minute, and the last level.
///     type State = (i64, i32);
///     type Output = (i32,);
///
///     fn on_row(&self, ping: Ping, context: &mut Context<Self>) -> Result<(), BoxError> {
///         let deadline = context.time().ok_or("it needs a DESCRIPTOR")? + 60_000;
///         *context.state() = Some((deadline, ping.level));
///         context.set_timer(deadline);
///         context.keep_state_until(deadline);
///         Ok(())
///     }
///
///     fn on_timer(&self, context: &mut Context<Self>) -> Result<(), BoxError> {
///         if let Some((deadline, level)) = *context.state() && context.time() == Some(deadline) {
///             context.emit((level,));
///         }
///         Ok(())
///     }
/// }
///
/// let engine = tidegate::Engine::builder().operator("silences RETURNS ROW<last_level INT>", Silences).open_blocking()?;
/// engine.execute(
///     "CREATE TABLE pings (device STRING, level INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
///      CREATE MATERIALIZED VIEW silent AS SELECT device, last_level FROM silences(TABLE pings PARTITION BY device, DESCRIPTOR(ts))",
/// ).run()?;
/// let epoch = engine.table("pings")?.append([("a", 9, 0), ("a", 8, 30_000), ("b", 5, 100_000)])?;
/// assert_eq!(engine.query("SELECT * FROM silent").after(epoch).run()?.deserialize::<(String, i32)>()?, [("a".into(), 8)]);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
pub trait KeyedOperator: Send + Sync + Sized + 'static {
    /// A row of its table. A struct takes the columns that it names.
    type Input: DeserializeOwned + Send;
    /// What it keeps for a key.
    type State: Serialize + DeserializeOwned;
    /// A row of the columns in its signature.
    type Output: Serialize + Send;

    /// Handles a row. An error stops the flow.
    fn on_row(&self, row: Self::Input, context: &mut Context<Self>) -> Result<(), BoxError>;

    /// Handles a timer. It comes after the key's rows of its time.
    fn on_timer(&self, _context: &mut Context<Self>) -> Result<(), BoxError> {
        Ok(())
    }
}

/// What an operator sees of one key during one call. Times are in milliseconds since 1970. [`KeyedOperator`] has an example.
pub struct Context<O: KeyedOperator> {
    time: Option<i64>,
    state: Option<O::State>,
    keep_until: Option<i64>,
    timers: Vec<i64>,
    output: Vec<O::Output>,
    side_inputs: SideInputs,
}

impl<O: KeyedOperator> std::fmt::Debug for Context<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("time", &self.time).finish_non_exhaustive()
    }
}

impl<O: KeyedOperator> Context<O> {
    /// The event time of the row or the timer, unless the call has no `DESCRIPTOR`.
    pub fn time(&self) -> Option<i64> {
        self.time
    }

    /// The key's state. `None` removes it.
    pub fn state(&mut self) -> &mut Option<O::State> {
        &mut self.state
    }

    /// Adds a row to the result.
    pub fn emit(&mut self, row: O::Output) {
        self.output.push(row);
    }

    /// Has [`KeyedOperator::on_timer`] called for this key once the watermark is past `time`. A key has one timer for each time, and it cannot be taken back.
    ///
    /// The end of input fires every timer, so one that always sets another never lets a bounded job end.
    pub fn set_timer(&mut self, time: i64) {
        self.timers.push(time);
    }

    /// Has the key's state removed once event time is past `time`, unless a later call moves that.
    pub fn keep_state_until(&mut self, time: i64) {
        self.keep_until = Some(time);
    }

    /// The rows that a side input has for `key`, in the version that all the flow's workers see in this epoch.
    ///
    /// Each further `TABLE t PARTITION BY columns` in the call is a side input, counted from 0. `key` is a row of those columns, such as a tuple.
    ///
    /// ```
    /// use tidegate::extend::{BoxError, Context, KeyedOperator};
    ///
    /// /// Reports the levels that are over their device's limit.
    /// struct Excesses;
    ///
    /// impl KeyedOperator for Excesses {
    ///     type Input = (String, i32);
    ///     type State = ();
    ///     type Output = (i32,);
    ///
    ///     fn on_row(&self, (device, level): Self::Input, context: &mut Context<Self>) -> Result<(), BoxError> {
    ///         let limits: Vec<(String, i32)> = context.side_input(0, (device,))?;
    ///         limits.iter().filter(|(_, most)| level > *most).for_each(|(_, most)| context.emit((level - most,)));
    ///         Ok(())
    ///     }
    /// }
    ///
    /// let engine = tidegate::Engine::builder().operator("excesses RETURNS ROW<excess INT>", Excesses).open_blocking()?;
    /// engine.execute(
    ///     "CREATE TABLE limits (device STRING, most INT, PRIMARY KEY (device) NOT ENFORCED);
    ///      INSERT INTO limits VALUES ('a', 5);
    ///      CREATE TABLE pings (device STRING, level INT);
    ///      CREATE MATERIALIZED VIEW alarms AS
    ///        SELECT * FROM excesses(TABLE pings PARTITION BY device, TABLE limits PARTITION BY device)",
    /// ).run()?;
    /// let epoch = engine.table("pings")?.append([("a", 9), ("a", 2), ("b", 9)])?;
    /// assert_eq!(engine.query("SELECT * FROM alarms").after(epoch).run()?.deserialize::<(String, i32)>()?, [("a".into(), 4)]);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn side_input<T: DeserializeOwned>(&self, place: usize, key: impl Serialize) -> Result<Vec<T>> {
        self.side_inputs.get(place, None, key)
    }

    /// As [`Self::side_input`], for one window of a side input whose `PARTITION BY` starts with `window_start, window_end`.
    /// `key` is the rest, or `()`.
    pub fn side_input_in<T: DeserializeOwned>(
        &self,
        place: usize,
        window: Range<i64>,
        key: impl Serialize,
    ) -> Result<Vec<T>> {
        self.side_inputs.get(place, Some((window.start, window.end)), key)
    }
}

struct Running<O: KeyedOperator> {
    operator: Arc<O>,
    culprit: String,
    fields: Vec<FieldRef>,
    side_columns: Arc<[SideColumns]>,
    columns: Vec<Column>,
    input: std::vec::IntoIter<O::Input>,
    output: Vec<O::Output>,
}

impl<O: KeyedOperator> Running<O> {
    fn call(&mut self, scope: &mut Scope<'_>, row: Option<O::Input>) -> tidegate_actors::Result<()> {
        call(&self.culprit, || {
            let state = scope.state.as_deref().map(load).transpose()?;
            let mut context = Context {
                time: scope.time,
                state,
                keep_until: scope.keep_until,
                timers: Vec::new(),
                output: Vec::new(),
                side_inputs: SideInputs {
                    readers: scope.side_inputs.to_vec(),
                    columns: Arc::clone(&self.side_columns),
                },
            };
            match row {
                Some(row) => self.operator.on_row(row, &mut context)?,
                None => self.operator.on_timer(&mut context)?,
            }
            scope.state = context.state.as_ref().map(save).transpose()?;
            (scope.keep_until, scope.timers, scope.emitted) =
                (context.keep_until, context.timers, context.output.len());
            self.output.append(&mut context.output);
            Ok(())
        })
    }
}

impl<O: KeyedOperator> Logic for Running<O> {
    fn load(&mut self, values: &[ArrayRef], rows: usize) -> tidegate_actors::Result<()> {
        self.input = call(&self.culprit, || {
            Ok(deserialize(self.fields.iter().map(|field| &field.name()[..]), values, 0..rows)?)
        })?
        .into_iter();
        Ok(())
    }

    fn on_row(&mut self, scope: &mut Scope<'_>) -> tidegate_actors::Result<()> {
        self.input.next().map_or(Ok(()), |row| self.call(scope, Some(row)))
    }

    fn on_timer(&mut self, scope: &mut Scope<'_>) -> tidegate_actors::Result<()> {
        self.call(scope, None)
    }

    fn take_output(&mut self) -> tidegate_actors::Result<Vec<ArrayRef>> {
        call(&self.culprit, || {
            Ok(chunk_of(&std::mem::take(&mut self.output), &self.columns)?.columns().to_vec())
        })
    }
}

pub(in crate::api) fn operator<O: KeyedOperator>(signature: &str, operator: O) -> Result<CustomOperator> {
    let (name, fields) = match parse_signature(signature)? {
        (name, parameters, SqlType::Row(fields)) if parameters.is_empty() => (name, fields),
        _ => refuse!("an operator's signature is its name, and then RETURNS ROW<column TYPE, ...>"),
    };
    let columns: Vec<_> = fields.into_iter().map(|(name, sql_type)| Column::new(&name, sql_type)).collect();
    let (operator, culprit, own) = (Arc::new(operator), format!("the operator `{name}`"), columns.clone());
    let logic = move |fields, side_columns| -> Box<dyn Logic> {
        Box::new(Running {
            operator: Arc::clone(&operator),
            culprit: culprit.clone(),
            fields,
            side_columns,
            columns: own.clone(),
            input: Vec::new().into_iter(),
            output: Vec::new(),
        })
    };
    Ok(CustomOperator { name, columns, logic: Box::new(logic) })
}
