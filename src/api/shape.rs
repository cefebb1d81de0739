//! Finds how some serde values spell a type, so that serde_arrow can be asked for exactly that. It would pass over a
//! name that it does not expect, and takes only one spelling of a time.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use serde::de::{self, DeserializeOwned, Visitor};
use serde::ser::{self, Error as _, Impossible, Serialize};
use serde_json::{Error, Value};

use crate::error::did_you_mean;

type Name = &'static str;
type Never = Impossible<(), Error>;

/// A field, and how the values so far have spelled it.
pub(super) struct Shape {
    field: FieldRef,
    spelling: Option<String>,
    /// For a timestamp: the type of what was given for it.
    given: Option<DataType>,
    parts: Vec<Shape>,
    /// How many parts the current value has had.
    place: usize,
}

impl Shape {
    pub(super) fn new(field: &FieldRef) -> Self {
        let parts = match field.data_type() {
            DataType::Struct(fields) => fields.iter().map(Self::new).collect(),
            DataType::List(part) | DataType::Map(part, _) => vec![Self::new(part)],
            _ => Vec::new(),
        };
        Self { field: Arc::clone(field), spelling: None, given: None, parts, place: 0 }
    }

    pub(super) fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.place = 0;
        if self.parts.is_empty() && !self.is_time() && !self.is_text() {
            Ok(())
        } else {
            value.serialize(self)
        }
    }

    /// The parts as they were spelled. A decimal goes by its text, which rounds and does not truncate.
    pub(super) fn spelled_parts(&self) -> Fields {
        let spelled = |shape: &Self| {
            let data_type = match shape.field.data_type() {
                DataType::Struct(_) => DataType::Struct(shape.spelled_parts()),
                DataType::List(_) => DataType::List(Arc::clone(&shape.spelled_parts()[0])),
                DataType::Map(_, sorted) => DataType::Map(Arc::clone(&shape.spelled_parts()[0]), *sorted),
                DataType::Decimal128(..) => DataType::Utf8View,
                DataType::Timestamp(..) => shape.given.clone().unwrap_or(DataType::Int64),
                plain => plain.clone(),
            };
            Field::new(
                shape.spelling.as_ref().unwrap_or(shape.field.name()),
                data_type,
                shape.field.is_nullable(),
            )
        };
        self.parts.iter().map(spelled).collect()
    }

    fn is_time(&self) -> bool {
        matches!(self.field.data_type(), DataType::Timestamp(..))
    }

    fn is_text(&self) -> bool {
        *self.field.data_type() == DataType::Utf8View
    }

    /// A data frame's missing string is NaN, which serde_arrow would spell out.
    fn float(&mut self, is_nan: bool) -> Result<(), Error> {
        if is_nan && self.is_text() {
            return Err(Error::custom(format_args!(
                "the STRING `{}` is given NaN; give None for NULL",
                self.field.name()
            )));
        }
        self.plain(DataType::Int64)
    }

    fn is_row(&self) -> bool {
        matches!(self.field.data_type(), DataType::Struct(_))
    }

    fn plain(&mut self, given: DataType) -> Result<(), Error> {
        if self.is_row() {
            return Err(Error::custom(
                "a row is a struct, a map or a tuple; write a single value as (value,)",
            ));
        } else if !self.is_text() && self.given.get_or_insert_with(|| given.clone()) != &given {
            return Err(Error::custom(format_args!(
                "`{}` is given in two ways; use one for all rows",
                self.field.name()
            )));
        }
        Ok(())
    }

    /// The place of the part that is called `name`, in any case. Most rows have their parts in order.
    fn find(&mut self, name: &str) -> Result<usize, Error> {
        let is_known = |part: &Self| part.spelling.as_deref() == Some(name);
        if self.parts.get(self.place).is_some_and(is_known) {
            return Ok(self.place);
        } else if let Some(place) = self.parts.iter().position(is_known) {
            return Ok(place);
        }
        let names = || self.parts.iter().map(|part| part.field.name());
        let Some(place) = names().position(|own| own.to_lowercase() == name.to_lowercase()) else {
            return Err(Error::custom(format_args!(
                "there is no column or field `{name}`{}",
                did_you_mean(name, names())
            )));
        };
        match self.parts[place].spelling.replace(name.to_owned()) {
            Some(other) => {
                Err(Error::custom(format_args!("`{name}` is also spelled `{other}`; use one spelling")))
            }
            None => Ok(place),
        }
    }

    fn add_part<T: Serialize + ?Sized>(&mut self, place: usize, value: &T) -> Result<(), Error> {
        self.place = place + 1;
        self.parts.get_mut(place).map_or(Ok(()), |part| part.add(value))
    }
}

fn unsupported<T>() -> Result<T, Error> {
    Err(Error::custom("an enum is no row, array, map or time; convert it first"))
}

macro_rules! plain {
    ($($method:ident($argument:ty) as $given:ident;)*) => {$(
        fn $method(self, _: $argument) -> Result<(), Error> {
            self.plain(DataType::$given)
        }
    )*};
}

impl ser::Serializer for &mut Shape {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Never;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Never;

    plain! {
        serialize_i8(i8) as Int64; serialize_i16(i16) as Int64; serialize_i32(i32) as Int64; serialize_i64(i64) as Int64;
        serialize_u8(u8) as Int64; serialize_u16(u16) as Int64; serialize_u32(u32) as Int64; serialize_u64(u64) as Int64;
        serialize_bool(bool) as Utf8View;
        serialize_char(char) as Utf8View; serialize_str(&str) as Utf8View; serialize_bytes(&[u8]) as Utf8View;
    }

    fn serialize_f32(self, value: f32) -> Result<(), Error> {
        self.float(value.is_nan())
    }

    fn serialize_f64(self, value: f64) -> Result<(), Error> {
        self.float(value.is_nan())
    }

    fn serialize_none(self) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_unit(self) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_unit_struct(self, _: Name) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_unit_variant(self, _: Name, _: u32, _: Name) -> Result<(), Error> {
        if self.is_text() { Ok(()) } else { unsupported() }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        _: &T,
    ) -> Result<(), Error> {
        unsupported()
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, _: Name, _: usize) -> Result<Never, Error> {
        unsupported()
    }

    fn serialize_struct_variant(self, _: Name, _: u32, _: Name, _: usize) -> Result<Never, Error> {
        unsupported()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Result<Self, Error> {
        if self.is_time() && name == "SystemTime" {
            let parts =
                ["secs_since_epoch", "nanos_since_epoch"].map(|name| Field::new(name, DataType::Int64, true));
            self.plain(DataType::Struct(parts.into_iter().collect()))?;
        }
        Ok(self)
    }
}

macro_rules! in_order {
    ($($kind:ident $method:ident),*) => {$(
        impl ser::$kind for &mut Shape {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
                self.add_part(if self.is_row() { self.place } else { 0 }, value)
            }

            fn end(self) -> Result<(), Error> {
                if self.is_row() && self.place != self.parts.len() {
                    return Err(Error::custom(format_args!("a row has {} values, and needs {}", self.place, self.parts.len())));
                }
                Ok(())
            }
        }
    )*};
}

in_order!(SerializeSeq serialize_element, SerializeTuple serialize_element, SerializeTupleStruct serialize_field);

impl ser::SerializeMap for &mut Shape {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        if !self.is_row() {
            return self.parts.first_mut().map_or(Ok(()), |entry| entry.add_part(0, key));
        }
        self.place = match serde_json::to_value(key)? {
            Value::String(name) => self.find(&name)?,
            other => self.find(&other.to_string())?,
        };
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        if self.is_row() {
            self.add_part(self.place, value)
        } else {
            self.parts.first_mut().map_or(Ok(()), |entry| entry.add_part(1, value))
        }
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

impl ser::SerializeStruct for &mut Shape {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result<(), Error> {
        if self.is_row() { self.find(name).and_then(|place| self.add_part(place, value)) } else { Ok(()) }
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

/// The fields of `T`, if it is a struct.
pub(super) fn wanted_names<T: DeserializeOwned>() -> &'static [Name] {
    let mut names: &[Name] = &[];
    drop(T::deserialize(Wanted(&mut names)));
    names
}

/// Gives nothing, and notes what it is asked for.
struct Wanted<'a>(&'a mut &'static [Name]);

impl<'de> de::Deserializer<'de> for Wanted<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        unsupported()
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        names: &'static [Name],
        _: V,
    ) -> Result<V::Value, Error> {
        *self.0 = names;
        unsupported()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}
