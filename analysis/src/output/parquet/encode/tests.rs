//! Our pages, read back by the `parquet` crate's own decoders.

use std::fs::File;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::statistics::Statistics;
use parquet::record::Field;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{RowGroup, TableFile, is_table_file};

fn add(group: &mut RowGroup, rows: &[u64]) {
    group
        .add(rows)
        .column("wide", |&row| row)
        .column("narrow", |&row| row as u32)
        .column("odd", |&row| (row % 2 == 1).then_some(row))
        .column("never", |_| None::<u32>)
        .column("flag", |row| row % 3 == 0)
        .column("text", |row| (row % 5 != 0).then(|| format!("é{row}")))
        .column("list", |row| (0..row % 4).map(|item| item.to_string()).collect::<Vec<_>>());
}

fn expected(row: u64) -> Vec<String> {
    let or_null = |field: Option<Field>| field.unwrap_or(Field::Null);
    let fields = [
        Field::Long(row as i64),
        Field::Int(row as i32),
        or_null((row % 2 == 1).then_some(Field::Long(row as i64))),
        Field::Null,
        Field::Bool(row.is_multiple_of(3)),
        or_null((!row.is_multiple_of(5)).then(|| Field::Str(format!("é{row}")))),
    ];
    let items: Vec<_> = (0..row % 4).map(|item| format!("\"{item}\"")).collect();
    fields.iter().map(Field::to_string).chain([format!("[{}]", items.join(", "))]).collect()
}

/// A walk whose strides need any number of bits, in one direction or both, with a length on or
/// near the edge of a block as often as not.
fn walk() -> impl Strategy<Value = Vec<u64>> {
    let length = prop_oneof![0..4usize, 511..516usize, 1023..1027usize, 0..1500usize];
    let strides = length.prop_flat_map(|length| vec(any::<u64>(), length));
    (any::<u64>(), 0..=64u32, any::<bool>(), strides).prop_map(
        |(mut value, shift, is_signed, strides)| {
            let step = |stride: u64| {
                let magnitude = stride.checked_shr(shift).unwrap_or(0);
                let is_back = is_signed && stride % 2 == 1;
                value = value.wrapping_add(if is_back { !magnitude } else { magnitude });
                value
            };
            strides.into_iter().map(step).collect()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rows_and_bounds_read_back(walks in vec(walk(), 0..3), stride in 1..1200usize) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("table.parquet");
        let mut group = RowGroup::default();
        add(&mut group, &[]);
        let mut file = TableFile::create(&path, &group, &[]).unwrap();
        for walk in &walks {
            walk.chunks(stride).for_each(|rows| add(&mut group, rows));
            file.append(group.finish().unwrap()).unwrap();
        }
        prop_assert!(!is_table_file(&path), "it has no footer yet");
        file.close().unwrap();
        prop_assert!(is_table_file(&path));

        let reader = SerializedFileReader::new(File::open(&path).unwrap()).unwrap();
        let found: Vec<Vec<_>> = (reader.get_row_iter(None).unwrap())
            .map(|row| row.unwrap().get_column_iter().map(|(_, field)| field.to_string()).collect())
            .collect();
        prop_assert_eq!(found, walks.concat().into_iter().map(expected).collect::<Vec<_>>());

        let walks = walks.iter().filter(|walk| !walk.is_empty());
        for (walk, group) in walks.zip(reader.metadata().row_groups()) {
            let Some(Statistics::Int64(bounds)) = group.column(0).statistics() else { panic!("no bounds") };
            let signed = || walk.iter().map(|&row| row as i64);
            prop_assert_eq!(bounds.min_opt().copied(), signed().min());
            prop_assert_eq!(bounds.max_opt().copied(), signed().max());
            let evens = walk.iter().filter(|row| *row % 2 == 0).count() as u64;
            prop_assert_eq!(group.column(2).statistics().unwrap().null_count_opt(), Some(evens));
        }
    }
}
