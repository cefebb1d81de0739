//! Finds a declared column among a file's, and widens it to its declared type.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, make_array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields, Int64Type};
use arrow::error::ArrowError;

/// The field called `name`, or else the first whose name differs only in case.
pub(super) fn find(fields: &Fields, name: &str) -> Option<usize> {
    let folded = name.to_lowercase();
    let exact = fields.iter().position(|field| field.name() == name);
    exact.or_else(|| fields.iter().position(|field| field.name().to_lowercase() == folded))
}

/// Whether values of the type `from` keep their meaning as `to`, if they are in its range.
pub(super) fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let scale = |number: &DataType| match *number {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Some(scale)
        }
        _ => number.is_integer().then_some(0),
    };
    match (from, to) {
        (Null, _) => true,
        (Dictionary(_, values), _) => widens(values, to),
        (Float64, Float32) => false,
        (_, Float32 | Float64) => from.is_numeric(),
        _ if let (Some(from), Some(to)) = (scale(from), scale(to)) => from <= to,
        (Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView, Utf8View | Binary) => true,
        (FixedSizeBinary(_), Binary) | (Time32(_) | Time64(_), Time64(_)) => true,
        (Date32 | Date64, Date32 | Timestamp(..)) | (Timestamp(..), Timestamp(..)) => true,
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to)) => {
            widens(from.data_type(), to.data_type())
        }
        (Struct(from), Struct(to)) => to
            .iter()
            .all(|to| find(from, to.name()).is_none_or(|at| widens(from[at].data_type(), to.data_type()))),
        (Map(from, _), Map(to, _)) if let (Struct(from), Struct(to)) = (from.data_type(), to.data_type()) => {
            from.iter().zip(to).all(|(from, to)| widens(from.data_type(), to.data_type()))
        }
        _ => from == to,
    }
}

/// `values` as a type to which they [widen](widens), and which of them do not fit it.
pub(super) fn widen(values: &ArrayRef, to: &DataType) -> Result<(ArrayRef, Vec<usize>), ArrowError> {
    let owners = |offsets: &[i32], unfit: Vec<usize>| {
        unfit.into_iter().map(|item| offsets.partition_point(|&start| start as usize <= item) - 1).collect()
    };
    Ok(match (values.data_type(), to) {
        (from, to) if from == to => (Arc::clone(values), Vec::new()),
        (DataType::Null, _) => (new_null_array(to, values.len()), Vec::new()),
        (DataType::Dictionary(_, plain), _) => widen(&cast(values, plain)?, to)?,
        (DataType::LargeList(item) | DataType::FixedSizeList(item, _), _) => {
            widen(&cast(values, &DataType::List(Arc::clone(item)))?, to)?
        }
        // An instant is its time in UTC, whatever zone the file shows it in.
        (DataType::Timestamp(unit, own), DataType::Timestamp(_, zone)) if own != zone => {
            let relabelled =
                values.to_data().into_builder().data_type(DataType::Timestamp(*unit, zone.clone()));
            widen(&make_array(relabelled.build()?), to)?
        }
        // Arrow's cast would round a time before 1970 up.
        (DataType::Timestamp(from, _), DataType::Timestamp(unit, _)) if unit < from => {
            let divisor = 1000i64.pow(*from as u32 - *unit as u32);
            let ticks = cast(values, &DataType::Int64)?;
            let ticks =
                ticks.as_primitive::<Int64Type>().unary::<_, Int64Type>(|tick| tick.div_euclid(divisor));
            (make_array(ticks.into_data().into_builder().data_type(to.clone()).build()?), Vec::new())
        }
        (DataType::List(_), DataType::List(item)) => {
            let list = values.as_list::<i32>();
            let (items, unfit) = widen(list.values(), item.data_type())?;
            let widened =
                ListArray::try_new(Arc::clone(item), list.offsets().clone(), items, list.nulls().cloned())?;
            (Arc::new(widened), owners(list.offsets(), unfit))
        }
        (DataType::Map(..), DataType::Map(entry, sorted))
            if let DataType::Struct(parts) = entry.data_type() =>
        {
            let map = values.as_map();
            let ((keys, unfit_keys), (items, unfit_items)) =
                (widen(map.keys(), parts[0].data_type())?, widen(map.values(), parts[1].data_type())?);
            let entries = StructArray::try_new(parts.clone(), vec![keys, items], None)?;
            let widened = MapArray::try_new(
                Arc::clone(entry),
                map.offsets().clone(),
                entries,
                map.nulls().cloned(),
                *sorted,
            )?;
            (Arc::new(widened), owners(map.offsets(), [unfit_keys, unfit_items].concat()))
        }
        (DataType::Struct(own), DataType::Struct(fields)) => {
            let (mut columns, mut unfit) = (Vec::new(), Vec::new());
            for field in fields {
                let (column, rows) = match find(own, field.name()) {
                    Some(at) => widen(values.as_struct().column(at), field.data_type())?,
                    None => (new_null_array(field.data_type(), values.len()), Vec::new()),
                };
                columns.push(column);
                unfit.extend(rows);
            }
            (Arc::new(StructArray::try_new(fields.clone(), columns, values.nulls().cloned())?), unfit)
        }
        _ => {
            let widened = cast(values, to)?;
            let valid = |array: &ArrayRef| {
                array
                    .nulls()
                    .map_or_else(|| BooleanBuffer::new_set(array.len()), |nulls| nulls.inner().clone())
            };
            let unfit = (&valid(values) ^ &valid(&widened)).set_indices().collect();
            (widened, unfit)
        }
    })
}
