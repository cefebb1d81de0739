use arrow::array::{BooleanArray, Decimal128Array, Float64Array, Int16Array, StringArray, UInt32Array};
use arrow::row::{RowConverter, SortField};
use proptest::option::of;
use proptest::prelude::*;

use super::*;
use crate::test_support::seeded;

fn types(columns: &[ArrayRef]) -> Vec<DataType> {
    columns.iter().map(|column| column.data_type().clone()).collect()
}

#[test]
fn the_bytes_are_as_specified() {
    let columns: [ArrayRef; 4] = [
        Arc::new(Int16Array::from(vec![-2])),
        Arc::new(StringArray::from(vec!["a\0"])),
        Arc::new(BooleanArray::from(vec![None])),
        Arc::new(Float64Array::from(vec![1.0])),
    ];
    let encoded = RowCodec::for_values(&types(&columns)).unwrap().encode(&columns, 1).unwrap();
    assert_eq!(encoded.value(0), [1, 0x7f, 0xfe, 1, 0x62, 1, 0, 0, 1, 0xbf, 0xf0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn equal_floats_are_one_key_and_keep_their_sign_as_values() {
    let columns: [ArrayRef; 1] = [Arc::new(Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN]))];
    let keys = RowCodec::for_keys(&types(&columns)).unwrap().encode(&columns, 4).unwrap();
    assert_eq!((keys.value(0), keys.value(2)), (keys.value(1), keys.value(3)));
    let values = RowCodec::for_values(&types(&columns)).unwrap().encode(&columns, 4).unwrap();
    assert_ne!(values.value(0), values.value(1));
}

#[test]
fn damaged_bytes_are_an_error() {
    let codec = RowCodec::for_values(&[DataType::Int16, DataType::Utf8View]).unwrap();
    for bytes in [&[][..], &[1, 0], &[2, 0, 0, 0], &[0, 1, 0x62], &[0, 1, 0xff, 0], &[0, 0, 0]] {
        assert!(matches!(codec.decode([bytes]), Err(Error::Corrupt(_))), "{bytes:?}");
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn rows_come_back_and_their_bytes_sort_as_they_do(rows in prop::collection::vec((of(any::<bool>()), of("[a\0é]{0,2}"), of(-2..2i16), of(any::<f64>()), of(any::<i128>()), of(any::<u32>())), 1..20)) {
        let columns: Vec<ArrayRef> = vec![
            Arc::new(rows.iter().map(|row| row.0).collect::<BooleanArray>()),
            Arc::new(rows.iter().map(|row| row.1.as_deref()).collect::<StringArray>()),
            Arc::new(rows.iter().map(|row| row.2).collect::<Int16Array>()),
            Arc::new(rows.iter().map(|row| row.3).collect::<Float64Array>()),
            Arc::new(rows.iter().map(|row| row.4).collect::<Decimal128Array>()),
            Arc::new(rows.iter().map(|row| row.5).collect::<UInt32Array>()),
        ];
        let columns: Vec<_> = columns.iter().map(|column| column.slice(1, rows.len() - 1)).collect();
        let codec = RowCodec::for_values(&types(&columns)).unwrap();
        let encoded = codec.encode(&columns, rows.len() - 1).unwrap();
        prop_assert_eq!(&codec.decode(encoded.iter().flatten()).unwrap(), &columns);

        let model = RowConverter::new(types(&columns).into_iter().map(SortField::new).collect()).unwrap().convert_columns(&columns).unwrap();
        for (a, b) in (0..encoded.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            prop_assert_eq!(encoded.value(a).cmp(encoded.value(b)), model.row(a).cmp(&model.row(b)));
        }
    }
}
