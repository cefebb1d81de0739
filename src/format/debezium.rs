//! Splits Debezium's change events into cells. An update is two records, from one line.

use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_actors::message::ChangeKind;

/// With its schema, an event is inside a `payload`.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    #[serde(borrow)]
    after: Option<&'a RawValue>,
    op: Option<String>,
}

/// The rows of one line. With a key, an update needs no row before.
pub(super) fn changes(line: &str, has_key: bool) -> Result<Vec<(ChangeKind, &str)>, String> {
    let read = |text| {
        serde_json::from_str::<Option<Event<'_>>>(text).map_err(|cause| {
            format!(
                "it is not a Debezium event: {}",
                cause.to_string().replace(" at line 1 column ", " at character ")
            )
        })
    };
    let event = match read(line)? {
        Some(Event { payload: Some(payload), op: None, .. }) => read(payload.get())?,
        Some(Event { op: None, before: None, after: None, .. }) if line.contains("\"payload\"") => None,
        event => event,
    };
    // A tombstone follows a delete, and says nothing new.
    let Some(Event { before, after, op, .. }) = event else { return Ok(Vec::new()) };
    Ok(match (op.as_deref(), before.map(RawValue::get), after.map(RawValue::get)) {
        (Some("c" | "r"), _, Some(after)) => vec![(ChangeKind::Insert, after)],
        (Some("u"), Some(before), Some(after)) => vec![(ChangeKind::UpdateBefore, before), (ChangeKind::UpdateAfter, after)],
        (Some("u"), None, Some(after)) if has_key => vec![(ChangeKind::Insert, after)],
        (Some("d"), Some(before), _) => vec![(ChangeKind::Delete, before)],
        (Some("u"), None, Some(_)) => return Err("the update has no \"before\"; declare the table's PRIMARY KEY, or have the database log whole rows".to_owned()),
        (Some(op @ ("c" | "r" | "u" | "d")), ..) => return Err(format!("the event \"{op}\" lacks its row")),
        _ => return Err("its \"op\" is not \"c\", \"r\", \"u\" or \"d\", so it is not a Debezium change to a row".to_owned()),
    })
}

/// What an event says of itself.
#[derive(Default, Deserialize)]
pub(crate) struct Envelope {
    pub(crate) source: Option<Box<Self>>,
    pub(crate) ts_ms: Option<i64>,
    pub(crate) db: Option<String>,
    pub(crate) schema: Option<String>,
    pub(crate) table: Option<String>,
}

impl Envelope {
    /// One that says nothing if `event` is malformed, which the decoder reports.
    pub(crate) fn of(event: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Outer {
            payload: Option<Envelope>,
            source: Option<Box<Envelope>>,
            ts_ms: Option<i64>,
        }
        let Ok(Outer { payload, source, ts_ms }) = serde_json::from_slice(event) else {
            return Self::default();
        };
        payload.unwrap_or(Self { source, ts_ms, ..Self::default() })
    }
}
