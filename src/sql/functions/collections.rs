//! Functions of arrays and maps. Places count from 1, and two NULL elements are equal.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, MapArray, StructArray, UInt32Array,
    make_comparator,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::{exec_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::binary::comparison_coercion;
use datafusion::logical_expr::{ReturnFieldArgs, ScalarUDF};

use super::Parameter::{Any, Boolean, Collection, Integer, List};
use super::{Arguments, Function};
use crate::catalog::SqlType;
use crate::format::reshape;

/// Each row's places among the elements, and the elements. Those of a map are its keys.
fn spans(arguments: &Arguments, position: usize) -> Result<(Vec<Option<Range<usize>>>, ArrayRef)> {
    let values = &arguments.arrays[position];
    let (offsets, elements) = match values.as_map_opt() {
        Some(maps) => (maps.offsets(), maps.keys()),
        None => (values.as_list::<i32>().offsets(), values.as_list::<i32>().values()),
    };
    let spans =
        arguments.places(values).map(|row| row.map(|row| offsets[row] as usize..offsets[row + 1] as usize));
    Ok((spans.collect(), Arc::clone(elements)))
}

fn common_type(a: &DataType, b: &DataType) -> Result<DataType> {
    comparison_coercion(a, b).ok_or_else(|| {
        plan_datafusion_err!(
            "a {} cannot be compared with a {}; CAST one",
            SqlType::name_of(a),
            SqlType::name_of(b)
        )
    })
}

/// For each row, the places of the first argument's elements, each with whether it equals the second argument.
fn search<T>(
    arguments: &Arguments,
    result: impl Fn(&mut dyn Iterator<Item = (usize, bool)>) -> Option<T>,
) -> Result<Vec<Option<T>>> {
    let ((spans, elements), wanted) = (spans(arguments, 0)?, arguments.each_row(1)?);
    let common = common_type(elements.data_type(), wanted.data_type())?;
    let compare =
        make_comparator(&reshape(&elements, &common)?, &reshape(&wanted, &common)?, SortOptions::default())?;
    Ok((0..)
        .zip(spans)
        .map(|(row, span)| result(&mut span?.map(|place| (place, compare(place, row).is_eq()))))
        .collect())
}

/// The type of the elements that are searched, once it is certain that they can be.
fn searched(call: &ReturnFieldArgs<'_>) -> Result<DataType> {
    let (element, value) = match call.arg_fields[0].data_type() {
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
            (parts[0].data_type(), parts[1].data_type())
        }
        DataType::List(element) => (element.data_type(), element.data_type()),
        other => (other, other),
    };
    call.arg_fields
        .get(1)
        .map(|wanted| common_type(element, wanted.data_type()))
        .transpose()
        .map(|_| value.clone())
}

fn pick(values: &ArrayRef, places: impl IntoIterator<Item = Option<usize>>) -> Result<ArrayRef> {
    Ok(take(values, &places.into_iter().map(|place| Some(place? as u32)).collect::<UInt32Array>(), None)?)
}

/// The offsets and the NULLs of rows that have these places, and all those places.
fn regroup(rows: Vec<Option<Vec<usize>>>) -> (OffsetBuffer<i32>, Option<NullBuffer>, Vec<Option<usize>>) {
    let offsets = OffsetBuffer::from_lengths(rows.iter().map(|places| places.as_ref().map_or(0, Vec::len)));
    (
        offsets,
        Some(rows.iter().map(Option::is_some).collect()),
        rows.into_iter().flatten().flatten().map(Some).collect(),
    )
}

/// Lists of those elements of the first argument.
fn lists(arguments: &Arguments, rows: Vec<Option<Vec<usize>>>) -> Result<ArrayRef> {
    let ((field, _, elements, _), (offsets, nulls, places)) =
        (arguments.arrays[0].as_list::<i32>().clone().into_parts(), regroup(rows));
    Ok(Arc::new(ListArray::try_new(field, offsets, pick(&elements, places)?, nulls)?))
}

fn subscript(arguments: &Arguments) -> Result<ArrayRef> {
    if let Some(maps) = arguments.arrays[0].as_map_opt() {
        return pick(
            maps.values(),
            search(arguments, |keys| Some(keys.filter(|&(_, is_equal)| is_equal).last()?.0))?,
        );
    }
    let (spans, elements) = spans(arguments, 0)?;
    pick(
        &elements,
        spans
            .into_iter()
            .zip(arguments.integers(1))
            .map(|(span, place)| span?.nth(usize::try_from(place?).ok()?.checked_sub(1)?)),
    )
}

/// `array[place]`, or `map[key]`. NULL if there is none.
pub(in crate::sql) fn element_at(is_map: bool) -> ScalarUDF {
    let (name, parameters) =
        if is_map { ("VALUE AT", &[Collection, Any]) } else { ("ELEMENT AT", &[List, Integer]) };
    let returns = move |call: &ReturnFieldArgs<'_>| {
        searched(&ReturnFieldArgs {
            arg_fields: &call.arg_fields[..1 + usize::from(is_map)],
            scalar_arguments: &[],
        })
    };
    Function::typed(name, parameters, returns, subscript).into()
}

/// Both ends count. A negative one counts from the array's end, and 0 is as 1.
fn slice(arguments: &Arguments) -> Result<ArrayRef> {
    let ends = arguments.integers(1).zip(arguments.integers_or(2, -1));
    let rows = spans(arguments, 0)?.0.into_iter().zip(ends).map(|(span, (first, last))| {
        let span = span?;
        let place =
            |end: i64| if end < 0 { (end + span.len() as i64 + 1).max(0) } else { end.max(1) } as usize;
        Some(span.clone().take(place(last?)).skip(place(first?).saturating_sub(1)).collect())
    });
    lists(arguments, rows.collect())
}

/// Its flags tell whether it ascends, and whether NULLs come first.
fn sort(arguments: &Arguments) -> Result<ArrayRef> {
    let (spans, elements) = spans(arguments, 0)?;
    let flags = (1..arguments.arrays.len())
        .map(|position| arguments.each_row(position))
        .collect::<Result<Vec<_>>>()?;
    let compare = make_comparator(&elements, &elements, SortOptions::default())?;
    let rows = (0..).zip(spans).map(|(row, span)| {
        let flag = |place: usize, default| {
            flags
                .get(place)
                .map_or(Some(default), |flags| flags.is_valid(row).then(|| flags.as_boolean().value(row)))
        };
        let (mut places, ascends) = (Vec::from_iter(span?), flag(0, true)?);
        let nulls_first = flag(1, ascends)?;
        places.sort_by(|&a, &b| if ascends { compare(a, b) } else { compare(b, a) });
        places.sort_by_key(|&place| elements.is_null(place) != nulls_first);
        Some(places)
    });
    lists(arguments, rows.collect())
}

fn map_type(call: &ReturnFieldArgs<'_>) -> Result<DataType> {
    match [0, 1].map(|position| SqlType::holding(call.arg_fields[position].data_type())) {
        [Some(SqlType::Array(keys)), Some(SqlType::Array(values))] => Ok(SqlType::Map(keys, values).arrow()),
        _ => Err(plan_datafusion_err!("a map is made of an array of keys and one of values")),
    }
}

/// Of two pairs with one key, the last counts.
fn map_of(arguments: &Arguments) -> Result<ArrayRef> {
    let ((key_spans, keys), (value_spans, values)) = (spans(arguments, 0)?, spans(arguments, 1)?);
    let (compare, mut rows, mut value_places) =
        (make_comparator(&keys, &keys, SortOptions::default())?, Vec::new(), Vec::new());
    for spans in key_spans.into_iter().zip(value_spans) {
        let (Some(own_keys), Some(own_values)) = spans else {
            rows.push(None);
            continue;
        };
        if own_keys.len() != own_values.len() || own_keys.clone().any(|key| keys.is_null(key)) {
            return exec_err!("a map needs a key for each value, and no key may be NULL");
        }
        let mut pairs: Vec<_> = own_keys.zip(own_values).rev().collect();
        pairs.sort_by(|a, b| compare(a.0, b.0));
        pairs.dedup_by(|a, b| compare(a.0, b.0).is_eq());
        pairs.sort_unstable();
        value_places.extend(pairs.iter().map(|&(_, value)| Some(value)));
        rows.push(Some(pairs.into_iter().map(|(key, _)| key).collect()));
    }
    let (offsets, nulls, key_places) = regroup(rows);
    let parts = Fields::from(vec![
        Field::new("key", keys.data_type().clone(), false),
        Field::new("value", values.data_type().clone(), true),
    ]);
    let entries =
        StructArray::try_new(parts, vec![pick(&keys, key_places)?, pick(&values, value_places)?], None)?;
    let maps = MapArray::try_new(
        Arc::new(Field::new("entries", entries.data_type().clone(), false)),
        offsets,
        entries,
        nulls,
        false,
    )?;
    Ok(reshape(&(Arc::new(maps) as ArrayRef), &arguments.returns)?)
}

pub(super) fn functions() -> Vec<Function> {
    let same = |call: &ReturnFieldArgs<'_>| Ok(call.arg_fields[0].data_type().clone());
    vec![
        Function::new("cardinality", &[Collection], DataType::Int64, |arguments| {
            Ok(Arc::new(
                spans(arguments, 0)?
                    .0
                    .into_iter()
                    .map(|span| Some(span?.len() as i64))
                    .collect::<Int64Array>(),
            ))
        }),
        Function::typed("element", &[List], searched, |arguments| match spans(arguments, 0)? {
            (spans, _) if spans.iter().flatten().any(|span| span.len() > 1) => {
                exec_err!("the array has more than one element")
            }
            (spans, elements) => pick(&elements, spans.into_iter().map(|span| span?.next())),
        }),
        Function::typed(
            "array_contains",
            &[List, Any],
            |call| searched(call).map(|_| DataType::Boolean),
            |arguments| {
                Ok(Arc::new(BooleanArray::from(search(arguments, |mut elements| {
                    Some(Iterator::any(&mut elements, |(_, is_equal)| is_equal))
                })?)))
            },
        ),
        Function::typed(
            "array_position",
            &[List, Any],
            |call| searched(call).map(|_| DataType::Int64),
            |arguments| {
                let places = search(arguments, |elements| {
                    Some(
                        (1..)
                            .zip(elements)
                            .find(|(_, (_, is_equal))| *is_equal)
                            .map_or(0, |(place, _)| place),
                    )
                })?;
                Ok(arrow::compute::nullif(
                    &Int64Array::from(places),
                    &arrow::compute::is_null(&arguments.each_row(1)?)?,
                )?)
            },
        ),
        Function::typed(
            "array_remove",
            &[List, Any],
            move |call| searched(call).and(same(call)),
            |arguments| {
                lists(
                    arguments,
                    search(arguments, |elements| {
                        Some(elements.filter(|(_, is_equal)| !is_equal).map(|(place, _)| place).collect())
                    })?,
                )
            },
        ),
        Function::typed("array_slice", &[List, Integer, Integer], same, slice).optional(1),
        Function::typed("array_sort", &[List, Boolean, Boolean], same, sort).optional(2),
        Function::typed("map_from_arrays", &[List, List], map_type, map_of),
    ]
}
