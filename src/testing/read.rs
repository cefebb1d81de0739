//! Reading a test job's output, state and metrics.
//!
//! Rows are CSV lines as `--format csv` prints them: NULL is an empty field, and times are in ISO 8601.

use tidegate_actors::message::Chunk;
use tidegate_actors::metrics;

use super::{TestJob, block_on, crashed};
use crate::error::{Result, did_you_mean, refuse};
use crate::format::{RowWriter, Style};
use crate::sql::parse_script;

fn csv(chunk: &Chunk, width: usize, with_kinds: bool) -> Result<Vec<String>> {
    Ok(RowWriter::new(Style::Csv(b','), vec![String::new(); width]).with_kinds(with_kinds).lines(chunk)?)
}

impl TestJob {
    /// Every change that a flow has committed to its sink since the job began, crashes or not.
    ///
    /// Each is a CSV line that starts with its kind: `+I`, `-U`, `+U` or `-D`. One key's changes are in
    /// order. Those of different keys between two barriers are in no set order, so sort before comparing.
    /// A flow has the name of its view or sink table, unless `CREATE FLOW` gave it another.
    pub fn output(&self, flow: &str) -> Result<Vec<String>> {
        let (engine, flow) = (&self.live()?.engine, self.flow(flow)?);
        let (committed, width, tap) =
            (engine.committed_epoch(&flow)?, engine.sink_width(&flow)?, self.instruments.tap(flow.id));
        let epochs = tap.epochs.lock();
        Ok(epochs
            .range(..=committed)
            .flat_map(|(_, chunks)| chunks)
            .map(|chunk| csv(chunk, width, true))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    /// The rows of a `SELECT`, `SHOW`, `DESCRIBE` or `EXPLAIN`, as CSV lines with no header.
    /// Views and system tables are read as of the last commit: this injects no barrier.
    pub fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        let live = self.live.as_mut().ok_or_else(crashed)?;
        block_on(self.timeout, async {
            let mut answer = live.session.query_one(&parse_script(sql)?).await?;
            let mut lines = Vec::new();
            while let Some(chunk) = answer.next().await? {
                lines.extend(csv(&chunk, answer.names.len(), false)?);
            }
            Ok(lines)
        })
    }

    /// What a flow's aggregates hold in RocksDB as of the last commit: a sorted CSV line for each group, with its key.
    /// `system.state_tables` has the size of every operator's state.
    /// A group in a window starts with the time at which the watermark will remove it.
    pub fn state(&self, flow: &str) -> Result<Vec<String>> {
        let (engine, flow) = (&self.live()?.engine, self.flow(flow)?);
        let keys = block_on(self.timeout, async { engine.state_keys(&flow) })?;
        let mut lines = keys
            .iter()
            .map(|keys| csv(keys, keys.columns().len(), false))
            .collect::<Result<Vec<_>>>()?
            .concat();
        lines.sort();
        Ok(lines)
    }

    /// A metric's value since the last start, summed over its labels. For a histogram it is the number of samples.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let known = || metrics::ALL.iter().map(|metric| metric.name);
        if !known().any(|known| known == name) {
            refuse!("there is no metric `{name}`{}", did_you_mean(name, known()));
        }
        let text = self.live()?.engine.render_metrics();
        let series = text
            .lines()
            .filter_map(|line| line.strip_prefix(name))
            .map(|rest| rest.strip_prefix("_count").unwrap_or(rest));
        Ok(series
            .filter(|rest| rest.starts_with(['{', ' ']))
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
            .fold(0.0, |sum, value| sum + value))
    }
}
