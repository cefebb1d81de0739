//! The key families. A key is its family's prefix and its segments, joined by `/`.
//!
//! An id is written in decimal with no leading zero. In a name, `%` is `%25` and `/` is `%2F`.
//! Only that one spelling decodes, so a key and its text map one to one.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::values::{
    DatanodeTable, FlowId, FlowInfo, FlowRoute, Marker, Sequence, TableId, TableInfo, TopicName, TopicRegion,
    ViewInfo,
};
use super::{ClusterInfo, DEFAULT_CATALOG, DEFAULT_SCHEMA, IndexEntry, IndexHead, NodeInfo};
use crate::error::{Error, ErrorKind, Result};

/// One part of a key.
pub(super) trait Segment {
    fn encode(&self) -> String;
    fn decode(text: &str) -> Option<Self>
    where
        Self: Sized;
}

impl Segment for u32 {
    fn encode(&self) -> String {
        self.to_string()
    }

    fn decode(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Segment for u64 {
    fn encode(&self) -> String {
        self.to_string()
    }

    fn decode(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Segment for String {
    fn encode(&self) -> String {
        self.replace('%', "%25").replace('/', "%2F")
    }

    fn decode(text: &str) -> Option<Self> {
        Some(text.replace("%2F", "/").replace("%25", "%"))
    }
}

/// A typed key. Keys order by their decoded segments, where their text would put 10 before 9.
pub(super) trait Key: Ord + Sized {
    const FAMILY: &'static str;
    type Value: Serialize + DeserializeOwned;

    fn segments(&self) -> Vec<&dyn Segment>;
    fn from_segments<'a>(segments: impl Iterator<Item = &'a str>) -> Option<Self>;

    /// What the keys that start with `segments` start with. It ends in `/`, so node 1 does not list node 11.
    fn prefix(segments: &[&dyn Segment]) -> String {
        segments.iter().fold(format!("{}/", Self::FAMILY), |prefix, segment| prefix + &segment.encode() + "/")
    }

    fn encode(&self) -> String {
        let mut key = Self::prefix(&self.segments());
        key.pop();
        key
    }

    fn decode(text: &str) -> Result<Self> {
        let key = text.strip_prefix(&Self::prefix(&[])).and_then(|rest| Self::from_segments(rest.split('/')));
        key.filter(|key| key.encode() == text).ok_or_else(|| {
            Error::new(ErrorKind::Unreadable, format!("`{text}` is not a key of `{}`", Self::FAMILY))
        })
    }
}

macro_rules! keys {
    ($($(#[$meta:meta])* $name:ident $family:literal { $($field:ident: $type:ty),* } => $value:ty;)*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type),*
        }

        impl Key for $name {
            const FAMILY: &'static str = $family;
            type Value = $value;

            fn segments(&self) -> Vec<&dyn Segment> {
                vec![$(&self.$field),*]
            }

            fn from_segments<'a>(mut segments: impl Iterator<Item = &'a str>) -> Option<Self> {
                Some(Self { $($field: <$type as Segment>::decode(segments.next()?)?),* })
            }
        }
    )*};
}

keys! {
    CatalogNameKey "__catalog_name" { catalog: String } => Marker;
    SchemaNameKey "__schema_name" { catalog: String, schema: String } => Marker;
    /// The full name of a table or a view, in lower case.
    #[derive(Serialize, Deserialize)]
    TableName "__table_name" { catalog: String, schema: String, table: String } => TableId;
    TableInfoKey "__table_info" { table_id: u32 } => TableInfo;
    ViewInfoKey "__view_info" { view_id: u32 } => ViewInfo;
    DatanodeTableKey "__dn_table" { datanode_id: u32, table_id: u32 } => DatanodeTable;
    FlowInfoKey "__flow/info" { flow_id: u32 } => FlowInfo;
    FlowNameKey "__flow/name" { catalog: String, flow_name: String } => FlowId;
    FlowRouteKey "__flow/route" { flow_id: u32, partition_id: u32 } => FlowRoute;
    FlownodeFlowKey "__flow/flownode" { flownode_id: u32, flow_id: u32, partition_id: u32 } => Marker;
    TableFlowKey "__flow/source_table" { table_id: u32, flownode_id: u32, flow_id: u32, partition_id: u32 } => Marker;
    TopicNameKey "__topic_name/kafka" { topic: String } => TopicName;
    TopicRegionKey "__topic_region" { topic: String, region_id: u64 } => TopicRegion;
    IndexHeadKey "__index/head" { catalog: String, schema: String, index: String } => IndexHead;
    IndexLogKey "__index/log" { index_id: u32, entry_id: u32 } => IndexEntry;
    ClusterKey "__cluster" { name: String } => ClusterInfo;
    NodeKey "__node" { node_id: u32 } => NodeInfo;
    SequenceKey "__sequence" { name: String } => Sequence;
}

/// Leaves out the default catalog and schema.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.catalog, &*self.schema) {
            (DEFAULT_CATALOG, DEFAULT_SCHEMA) => f.write_str(&self.table),
            (DEFAULT_CATALOG, schema) => write!(f, "{schema}.{}", self.table),
            (catalog, schema) => write!(f, "{catalog}.{schema}.{}", self.table),
        }
    }
}
