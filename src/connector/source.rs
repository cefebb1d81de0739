//! Adds a table's source to a flow.

use std::sync::Arc;

use tidegate_actors::runtime::{FragmentId, Graph};
use tidegate_actors::state::RowCodec;

use super::custom::CustomInput;
use super::manual::ManualInput;
use super::scan::{Scan, ScanSetup};
use super::table::TableInput;
use super::{Connector, Kind, SourceRequest};
use crate::error::Error;
use crate::format::{Decoder, Format, FormatOptions};

impl Connector {
    /// Adds a fragment that reads a table.
    pub(crate) fn add_source(
        &self,
        graph: &mut Graph,
        request: SourceRequest<'_>,
        setup: ScanSetup,
    ) -> tidegate_actors::Result<FragmentId> {
        let SourceRequest { table, wanted, base_dir, feed, custom, store, skips } = request;
        let is_timed = setup.time.is_some();
        let decoder = |options| Decoder {
            options,
            columns: table.physical_columns(),
            wanted: wanted.to_vec(),
            key: table.physical_key(),
            is_timed,
            source: Arc::clone(&self.source.policy),
        };
        let batch_rows = graph.environment.batch_rows;
        if feed.is_none() {
            self.check_variables().and(self.check_paths(base_dir)).map_err(Error::into_runtime)?;
        }
        match (&self.kind, feed) {
            (_, Some(feed)) => {
                let gate = Arc::clone(&feed.barriers);
                Scan::add_to(
                    graph,
                    ManualInput { feed, decoder: decoder(FormatOptions::plain(Format::Csv)) },
                    setup,
                    Some(gate),
                )
            }
            (Kind::Filesystem(file), None) => {
                file.add_source(graph, (base_dir, skips), decoder(file.format.clone()), setup)
            }
            (Kind::Remote(remote), None) => {
                Arc::clone(remote).add_source(graph, base_dir, wanted, &self.source.policy, setup)
            }
            (Kind::Datagen(datagen), None) => Scan::add_to(
                graph,
                datagen.input(wanted, Arc::clone(&self.source.policy), batch_rows),
                setup,
                None,
            ),
            (Kind::Table(_), None) if let Some(shared) = table.shared(store) => {
                let input = TableInput {
                    table: shared,
                    codec: RowCodec::for_values(&table.physical_types())?,
                    wanted: wanted.to_vec(),
                    source: Arc::clone(&self.source.policy),
                    updating: setup.is_changelog,
                    is_keyed: !table.primary_key.is_empty(),
                    batch_rows,
                };
                Scan::add_to(graph, input, setup, None)
            }
            (Kind::Custom(options), None) => {
                let input = CustomInput {
                    source: options.find(&custom.sources, "source")?,
                    monitor_interval: options.monitor_interval,
                    columns: table.physical_columns(),
                    wanted: wanted.to_vec(),
                    policy: Arc::clone(&self.source.policy),
                    batch_rows,
                };
                Scan::add_to(graph, input, setup, None)
            }
            (Kind::Print(_) | Kind::Blackhole | Kind::Table(_), None) => {
                Err(tidegate_actors::Error::Internal("a sink was planned as a source".to_owned()))
            }
        }
    }
}
