//! Reads an `ArrowArrayStream`. Arrow's own reader refuses Polars' columns of NULLs, panics on a sliced struct within a
//! struct, and takes offsets and UTF-8 on trust, which the engine would then store.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::Arc;

use tidegate::arrow::array::{ArrayData, RecordBatch, RecordBatchOptions, make_array};
use tidegate::arrow::datatypes::{DataType, Schema, SchemaRef};
use tidegate::arrow::error::ArrowError;
use tidegate::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use tidegate::arrow::ffi_stream::FFI_ArrowArrayStream;

type Result<T> = std::result::Result<T, ArrowError>;
type Callback<T> = Option<unsafe extern "C" fn(*mut FFI_ArrowArrayStream, *mut T) -> c_int>;

pub struct Reader {
    stream: FFI_ArrowArrayStream,
    described: FFI_ArrowSchema,
    pub schema: SchemaRef,
}

/// Has one of the stream's callbacks fill `out`.
fn call<T>(callback: Callback<T>, stream: &mut FFI_ArrowArrayStream, mut out: T) -> Result<T> {
    let (Some(callback), Some(last_error), Some(_)) = (callback, stream.get_last_error, stream.release)
    else {
        return Err(ArrowError::CDataInterface("the stream was read already".to_owned()));
    };
    // SAFETY: the stream is not released, and an error's text lasts until its next call.
    unsafe {
        if callback(stream, &mut out) == 0 {
            return Ok(out);
        }
        let text =
            last_error(stream).as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned());
        Err(ArrowError::CDataInterface(text.unwrap_or_else(|| "its producer gives no reason".to_owned())))
    }
}

/// An array of the type `Null` has no buffer. Polars gives it one.
fn drop_buffers_of_nulls(array: &mut FFI_ArrowArray, described: &FFI_ArrowSchema) {
    if described.format() == "n" {
        array.n_buffers = 0;
    }
    for (place, described) in described.children().take(array.num_children()).enumerate() {
        // SAFETY: the array has that child, and it is ours until the array is released.
        drop_buffers_of_nulls(unsafe { &mut **array.children.add(place) }, described);
    }
}

/// `length` rows of `data` from `start` on, checked, in which no struct has an offset of its own.
fn settled(data: &ArrayData, start: usize, length: usize) -> Result<ArrayData> {
    if start + length > data.len() {
        return Err(ArrowError::CDataInterface("an array is shorter than its parent".to_owned()));
    }
    let width = match *data.data_type() {
        DataType::Struct(_) => Some(1),
        DataType::FixedSizeList(_, width) => Some(width as usize),
        _ => None,
    };
    let offset = data.offset() + start;
    let children = data.child_data().iter().map(|child| match width {
        Some(width) => settled(child, offset * width, length * width),
        None => settled(child, 0, child.len()),
    });
    ArrayData::builder(data.data_type().clone())
        .len(length)
        .offset(if width.is_some() { 0 } else { offset })
        .nulls(data.nulls().map(|nulls| nulls.slice(start, length)))
        .buffers(data.buffers().to_vec())
        .child_data(children.collect::<Result<_>>()?)
        .build()
}

impl Reader {
    pub fn new(mut stream: FFI_ArrowArrayStream) -> Result<Self> {
        let described = call(stream.get_schema, &mut stream, FFI_ArrowSchema::empty())?;
        Ok(Self { stream, schema: Arc::new(Schema::try_from(&described)?), described })
    }

    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        let mut array = call(self.stream.get_next, &mut self.stream, FFI_ArrowArray::empty())?;
        if array.is_released() {
            return Ok(None);
        }
        drop_buffers_of_nulls(&mut array, &self.described);
        // SAFETY: a stream's arrays are of its schema.
        let rows = unsafe { from_ffi_and_data_type(array, DataType::Struct(self.schema.fields().clone())) }?;
        let columns = rows.child_data().iter().zip(self.schema.fields()).map(|(column, field)| {
            let about = |cause| ArrowError::CDataInterface(format!("column `{}`: {cause}", field.name()));
            settled(column, rows.offset(), rows.len()).map(make_array).map_err(about)
        });
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns.collect::<Result<_>>()?, &options)
            .map(Some)
    }
}
