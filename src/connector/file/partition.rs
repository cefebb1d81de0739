//! Hive-style folders, `column=value/`: sorts a sink's rows into them, and reads their values.

use std::collections::BTreeMap;

use arrow::array::UInt32Array;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tidegate_actors::Result;
use tidegate_actors::message::Chunk;
use tidegate_actors::rejects::Rejects;

use crate::format::ColumnText;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
/// The longest name that file systems take.
const MAX_NAME_BYTES: usize = 255;

/// Each folder of some rows, ending in `/`, and its rows without the columns that it spells. `columns` are those columns' places and names.
pub(super) fn split(
    chunk: Chunk,
    columns: &[(usize, String)],
    rejects: &mut Rejects,
) -> Result<Vec<(String, Chunk)>> {
    if columns.is_empty() {
        return Ok(vec![(String::new(), chunk)]);
    }
    let texts = columns
        .iter()
        .map(|(place, _)| ColumnText::new(&chunk.columns()[*place]))
        .collect::<Result<Vec<_>, _>>()?;
    let (mut folders, mut folder, mut scratch) =
        (BTreeMap::<String, Vec<u32>>::new(), String::new(), String::new());
    'rows: for row in 0..chunk.len() {
        folder.clear();
        for ((_, name), text) in columns.iter().zip(&texts) {
            let (start, value) = (folder.len(), text.text(row, &mut scratch)?.unwrap_or(NULL));
            folder.extend(
                utf8_percent_encode(name, ESCAPED).chain(["="]).chain(utf8_percent_encode(value, ESCAPED)),
            );
            if folder.len() - start > MAX_NAME_BYTES {
                rejects.error(&chunk, row, &format!("the value of `{name}` is too long for a folder's name, which has at most {MAX_NAME_BYTES} bytes"))?;
                continue 'rows;
            }
            folder.push('/');
        }
        match folders.get_mut(&folder) {
            Some(rows) => rows.push(row as u32),
            None => drop(folders.insert(folder.clone(), vec![row as u32])),
        }
    }
    let rest = chunk.clone().with_columns(without(chunk.columns(), columns))?;
    folders.into_iter().map(|(folder, rows)| Ok((folder, rest.take(&UInt32Array::from(rows))?))).collect()
}

/// What stands for the columns that stay in the files.
pub(super) fn without<T: Clone>(all: &[T], columns: &[(usize, String)]) -> Vec<T> {
    (0..)
        .zip(all)
        .filter(|(place, _)| columns.iter().all(|(own, _)| own != place))
        .map(|(_, item)| item.clone())
        .collect()
}

/// The columns that the folders of `path` name, and their values.
pub(super) fn values(path: &str) -> Vec<(String, Option<String>)> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = path.rsplit_once('/').into_iter().flat_map(|(folders, _)| folders.split('/'));
    let pairs = folders.filter_map(|folder| folder.split_once('=')).filter(|(name, _)| !name.is_empty());
    pairs.map(|(name, value)| (decoded(name), (value != NULL).then(|| decoded(value)))).collect()
}
