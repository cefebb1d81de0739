//! Looks at a table's files for its columns.

use tidegate_actors::{Error, IoContext, Result};

use super::parquet::whole_footer;
use super::sink::is_sink_file;
use super::text::Text;
use super::{FileOptions, partition};
use crate::catalog::Column;
use crate::format::{Format, Inference, Sample};
use crate::storage::Blob;

/// How many files are looked at, spread over all, and how much of their text together.
const MAX_FILES: usize = 32;
const SAMPLE_BYTES: usize = 16 << 20;

impl FileOptions {
    /// The columns of its files, and then those of their folders, with the places of the latter.
    pub(crate) fn infer(&self, base_dir: &crate::connector::BaseDir) -> Result<(Vec<Column>, Vec<usize>)> {
        let location = self.location(base_dir);
        // A pipe that is followed may never have much.
        location.wait_for(if self.monitor_interval.is_some() { 1 } else { SAMPLE_BYTES as u64 })?;
        let is_open = location.is_open()?;
        let mut files = location.list()?.ok_or_else(|| location.missing())?;
        files.retain(|file| file.version.bytes > 0);
        let sample = Vec::from_iter(files.iter().step_by(files.len().div_ceil(MAX_FILES).max(1)));
        let (mut inference, bytes) = (Inference::new(&self.format), SAMPLE_BYTES / sample.len().max(1));
        for listed in sample {
            let (file, name) = (
                Blob::open(&listed.path, listed.version).during("open", &listed.path)?,
                location.show(&listed.path),
            );
            if self.format.format == Format::Parquet {
                inference.add_declared(whole_footer(&file, &name)?.columns());
                continue;
            }
            let text = Text::open(file, listed.version.bytes, self.encoding)
                .and_then(|mut text| text.read_at(0, bytes));
            let text = &text.during("read", &listed.path)?;
            let is_sink_file = name.rsplit('/').next().is_some_and(is_sink_file);
            let sample = Sample { text, is_whole: text.len() < bytes && !is_open, is_sink_file };
            inference.add(sample).map_err(|why| Error::Input(format!("{name}: {why}")))?;
        }
        let folders: Vec<_> = files.iter().map(|file| partition::values(&file.name)).collect();
        let folder_column = |name: &String| {
            let values = folders.iter().map(|own| Some(own.iter().rfind(|(own, _)| own == name)?.1.clone()));
            Some(Column::new(
                name,
                inference.type_of(values.collect::<Option<Vec<_>>>()?.into_iter().flatten()),
            ))
        };
        let of_folders: Vec<_> =
            folders.iter().take(1).flatten().filter_map(|(name, _)| folder_column(name)).collect();
        let (malformed, mut columns) = (inference.first_malformed.take(), inference.columns());
        let held = columns.len();
        if let Some(record) = malformed.filter(|_| held == 0) {
            return Err(Error::Input(format!(
                "'path' = '{}' holds no JSON object, and starts with {record:?}; mend it, or change the 'format'",
                self.path
            )));
        } else if held == 0 {
            return Err(Error::Input(format!(
                "'path' = '{}' has no records to infer its columns from; list them in parentheses after the table's name",
                self.path
            )));
        }
        for column in of_folders {
            if columns.iter().all(|known| known.folded_name() != column.folded_name()) {
                columns.push(column);
            }
        }
        let partitioned_by = (held..columns.len()).collect();
        Ok((columns, partitioned_by))
    }
}
