//! Finds the names that serde rows have or want, without looking at their values.

use std::collections::BTreeSet;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::ser::{self, Error as _, Impossible, Serialize};
use serde_json::{Error, Value};

/// What all the rows have among them.
#[derive(Default)]
pub(super) struct Shape {
    pub(super) names: Vec<String>,
    /// The lengths of those that are tuples.
    pub(super) widths: BTreeSet<usize>,
    /// The place in the current row. Most rows repeat the first one's names in order.
    place: usize,
}

impl Shape {
    pub(super) fn of<T: Serialize>(rows: &[T]) -> Result<Self, Error> {
        let mut shape = Self::default();
        for row in rows {
            shape.place = 0;
            row.serialize(&mut shape)?;
        }
        Ok(shape)
    }

    fn add(&mut self, name: &str) -> Result<(), Error> {
        if self.names.get(self.place).is_none_or(|known| known != name)
            && !self.names.iter().any(|known| known == name)
        {
            self.names.push(name.to_owned());
        }
        self.place += 1;
        Ok(())
    }
}

fn no_row<T>() -> Result<T, Error> {
    Err(Error::custom("a row is a struct, a map or a tuple; write a single value as (value,)"))
}

macro_rules! no_rows {
    ($($method:ident($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, Error> {
            no_row()
        }
    )*};
}

type Name = &'static str;
type Never = Impossible<(), Error>;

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

    no_rows! {
        serialize_bool(bool) -> (); serialize_char(char) -> (); serialize_str(&str) -> (); serialize_bytes(&[u8]) -> ();
        serialize_i8(i8) -> (); serialize_i16(i16) -> (); serialize_i32(i32) -> (); serialize_i64(i64) -> ();
        serialize_u8(u8) -> (); serialize_u16(u16) -> (); serialize_u32(u32) -> (); serialize_u64(u64) -> ();
        serialize_f32(f32) -> (); serialize_f64(f64) -> (); serialize_none() -> (); serialize_unit() -> ();
        serialize_unit_struct(Name) -> (); serialize_unit_variant(Name, u32, Name) -> ();
        serialize_tuple_variant(Name, u32, Name, usize) -> Never; serialize_struct_variant(Name, u32, Name, usize) -> Never;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, row: &T) -> Result<(), Error> {
        row.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, row: &T) -> Result<(), Error> {
        row.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        _: &T,
    ) -> Result<(), Error> {
        no_row()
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

    fn serialize_struct(self, _: Name, _: usize) -> Result<Self, Error> {
        Ok(self)
    }
}

macro_rules! counted {
    ($($kind:ident $method:ident),*) => {$(
        impl ser::$kind for &mut Shape {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, _: &T) -> Result<(), Error> {
                self.place += 1;
                Ok(())
            }

            fn end(self) -> Result<(), Error> {
                self.widths.insert(self.place);
                Ok(())
            }
        }
    )*};
}

counted!(SerializeSeq serialize_element, SerializeTuple serialize_element, SerializeTupleStruct serialize_field);

impl ser::SerializeMap for &mut Shape {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        match serde_json::to_value(key)? {
            Value::String(name) => self.add(&name),
            other => Err(Error::custom(format_args!("a row has the key {other}, which is no column's name"))),
        }
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, _: &T) -> Result<(), Error> {
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

impl ser::SerializeStruct for &mut Shape {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, _: &T) -> Result<(), Error> {
        self.add(name)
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

struct Wanted<'a>(&'a mut &'static [Name]);

impl<'de> de::Deserializer<'de> for Wanted<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        no_row()
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        names: &'static [Name],
        _: V,
    ) -> Result<V::Value, Error> {
        *self.0 = names;
        no_row()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}
