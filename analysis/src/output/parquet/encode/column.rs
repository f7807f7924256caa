//! One column of a row group, and the Rust types that can fill one.

use std::sync::Arc;

use parquet::basic::{Encoding, LogicalType, Repetition, Type as Physical};
use parquet::file::statistics::Statistics;
use parquet::schema::types::Type;
use ptprof_decoder::{ObjectId, ThreadId};

use super::delta::{DeltaEncoder, write_varint};

/// How many values a row has in a column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    One,
    Nullable,
    List,
}

/// A column's part of the schema.
#[derive(Clone, Copy)]
pub struct Field {
    name: &'static str,
    physical: Physical,
    shape: Shape,
}

impl Field {
    pub fn of<V: Value>(name: &'static str) -> Self {
        Self { name, physical: V::PHYSICAL, shape: V::SHAPE }
    }

    pub fn schema(self) -> parquet::errors::Result<Type> {
        let leaf = |name, repetition| {
            let logical = (self.physical == Physical::BYTE_ARRAY).then_some(LogicalType::String);
            let leaf = Type::primitive_type_builder(name, self.physical);
            leaf.with_logical_type(logical).with_repetition(repetition).build()
        };
        let group = |name, repetition, only: Type| {
            Type::group_type_builder(name)
                .with_repetition(repetition)
                .with_fields(vec![Arc::new(only)])
        };
        match self.shape {
            Shape::One => leaf(self.name, Repetition::REQUIRED),
            Shape::Nullable => leaf(self.name, Repetition::OPTIONAL),
            Shape::List => {
                let element = leaf("element", Repetition::REQUIRED)?;
                let list = group("list", Repetition::REPEATED, element).build()?;
                group(self.name, Repetition::REQUIRED, list)
                    .with_logical_type(Some(LogicalType::List))
                    .build()
            }
        }
    }
}

/// The values of a column, without its nulls. Its type decides which field is in use.
pub struct Values {
    integers: DeltaEncoder,
    flags: Vec<bool>,
    /// Each after its length.
    strings: Vec<u8>,
}

pub struct Column {
    pub field: Field,
    /// Parquet's repetition levels, for a list: whether an entry goes on with the same row.
    repeats: Vec<bool>,
    /// Its definition levels, for a list or a nullable column: whether an entry has a value.
    defined: Vec<bool>,
    values: Values,
}

/// What a reader is told about a page.
pub struct PageFacts {
    pub entries: usize,
    pub encoding: Encoding,
    pub statistics: Option<Statistics>,
}

impl Column {
    pub fn new(field: Field) -> Self {
        let integers = DeltaEncoder::new(field.physical == Physical::INT32);
        let values = Values { integers, flags: Vec::new(), strings: Vec::new() };
        Self { field, repeats: Vec::new(), defined: Vec::new(), values }
    }

    pub fn string_bytes(&self) -> usize {
        self.values.strings.len()
    }

    /// Moves the column's `rows` into `page`, as the uncompressed body of a data page.
    pub fn finish(&mut self, rows: usize, page: &mut Vec<u8>) -> PageFacts {
        let entries = if self.field.shape == Shape::One { rows } else { self.defined.len() };
        let nulls = Some(self.defined.iter().filter(|defined| !**defined).count() as u64);
        for levels in [&mut self.repeats, &mut self.defined] {
            write_levels(levels, page);
            levels.clear();
        }
        pack_bits(&self.values.flags, page);
        self.values.flags.clear();
        page.append(&mut self.values.strings);

        let bounds = self.values.integers.finish(page);
        let (least, greatest) = bounds.unzip();
        let narrow = |bound: Option<i64>| bound.map(|bound| bound as i32);
        let statistics = match self.field.physical {
            Physical::INT32 => {
                Some(Statistics::int32(narrow(least), narrow(greatest), None, nulls, false))
            }
            Physical::INT64 => Some(Statistics::int64(least, greatest, None, nulls, false)),
            _ => None,
        };
        let encoding =
            if bounds.is_some() { Encoding::DELTA_BINARY_PACKED } else { Encoding::PLAIN };
        PageFacts { entries, encoding, statistics }
    }
}

/// Writes one-bit levels, if there are any, as their size and then a single run.
fn write_levels(levels: &[bool], page: &mut Vec<u8>) {
    if levels.is_empty() {
        return;
    }
    let mut run = Vec::new();
    if levels.iter().fold(true, |all, &level| all & level) {
        write_varint(&mut run, (levels.len() as u64) << 1);
        run.push(1);
    } else {
        write_varint(&mut run, (levels.len().div_ceil(8) as u64) << 1 | 1);
        pack_bits(levels, &mut run);
    }
    page.extend((run.len() as u32).to_le_bytes());
    page.append(&mut run);
}

fn pack_bits(bits: &[bool], out: &mut Vec<u8>) {
    let byte = |bits: &[bool]| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit));
    let (whole, rest) = bits.as_chunks::<8>();
    out.extend(whole.iter().map(|bits| byte(bits)));
    out.extend((!rest.is_empty()).then(|| byte(rest)));
}

/// A type that Parquet stores as it is.
pub trait Scalar: Sized {
    const PHYSICAL: Physical;

    fn store(scalars: impl Iterator<Item = Self>, values: &mut Values);
}

/// Unsigned integers keep their bits and become signed: in polars, unsigned columns wrap on
/// subtraction, and in DuckDB they fail.
macro_rules! integer {
    ($type:ty, $physical:ident, $widen:expr) => {
        impl Scalar for $type {
            const PHYSICAL: Physical = Physical::$physical;

            #[inline(always)]
            fn store(scalars: impl Iterator<Item = Self>, values: &mut Values) {
                values.integers.extend(scalars.map($widen));
            }
        }
    };
}

integer!(u64, INT64, |value| value as i64);
integer!(u32, INT32, |value| (value as i32).into());
integer!(ObjectId, INT32, |id| (id.0 as i32).into());
integer!(ThreadId, INT32, |id| (id.0 as i32).into());

impl Scalar for bool {
    const PHYSICAL: Physical = Physical::BOOLEAN;

    #[inline(always)]
    fn store(scalars: impl Iterator<Item = Self>, values: &mut Values) {
        values.flags.extend(scalars);
    }
}

macro_rules! string {
    ($type:ty) => {
        impl Scalar for $type {
            const PHYSICAL: Physical = Physical::BYTE_ARRAY;

            fn store(scalars: impl Iterator<Item = Self>, values: &mut Values) {
                for text in scalars {
                    values.strings.extend((text.len() as u32).to_le_bytes());
                    values.strings.extend(text.as_bytes());
                }
            }
        }
    };
}

string!(&str);
string!(String);

/// What a row can hold in a column: a scalar, an optional one, or a list of them.
pub trait Value: Sized {
    const PHYSICAL: Physical;
    const SHAPE: Shape;

    fn append(rows: impl Iterator<Item = Self>, column: &mut Column);
}

impl<S: Scalar> Value for S {
    const PHYSICAL: Physical = S::PHYSICAL;
    const SHAPE: Shape = Shape::One;

    #[inline(always)]
    fn append(rows: impl Iterator<Item = Self>, column: &mut Column) {
        S::store(rows, &mut column.values);
    }
}

impl<S: Scalar> Value for Option<S> {
    const PHYSICAL: Physical = S::PHYSICAL;
    const SHAPE: Shape = Shape::Nullable;

    #[inline(always)]
    fn append(rows: impl Iterator<Item = Self>, column: &mut Column) {
        let rows = rows.inspect(|row| column.defined.push(row.is_some()));
        S::store(rows.flatten(), &mut column.values);
    }
}

impl<S: Scalar> Value for Vec<S> {
    const PHYSICAL: Physical = S::PHYSICAL;
    const SHAPE: Shape = Shape::List;

    fn append(rows: impl Iterator<Item = Self>, column: &mut Column) {
        for list in rows {
            // An empty list takes one entry, which is not defined.
            let entries = 0..list.len().max(1);
            column.repeats.extend(entries.clone().map(|index| index > 0));
            column.defined.extend(entries.map(|_| !list.is_empty()));
            S::store(list.into_iter(), &mut column.values);
        }
    }
}
