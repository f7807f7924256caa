//! The compilation units of one file, parsed on first use, and the names of their functions.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef};

use crate::symbols::elf::Cursor;
use crate::symbols::names::{demangle, printable};

/// An inlined copy leads to its abstract origin and on to a declaration. More links are a cycle.
const MAX_LINKS: usize = 16;

type LazyUnit<'a> = (UnitHeader<Cursor<'a>>, OnceLock<Option<Box<Unit<Cursor<'a>>>>>);

pub struct Units<'d, 'a> {
    pub dwarf: &'d Dwarf<Cursor<'a>>,
    units: Vec<LazyUnit<'a>>,
    supplement: Option<Box<Units<'d, 'a>>>,
}

impl<'d, 'a> Units<'d, 'a> {
    pub fn new(dwarf: &'d Dwarf<Cursor<'a>>) -> Self {
        let mut headers = dwarf.units();
        let headers = std::iter::from_fn(|| headers.next().ok()?);
        let units = headers.map(|header| (header, OnceLock::new())).collect();
        Units { dwarf, units, supplement: dwarf.sup().map(|it| Box::new(Units::new(it))) }
    }

    pub fn count(&self) -> usize {
        self.units.len()
    }

    /// The index of the unit that holds `offset`.
    pub fn index_at(&self, offset: DebugInfoOffset) -> Option<usize> {
        let is_before = |(header, _): &LazyUnit| header.offset() <= offset.into();
        self.units.partition_point(is_before).checked_sub(1)
    }

    /// Parses a unit without keeping it.
    pub fn parse(&self, index: usize) -> Option<Unit<Cursor<'a>>> {
        self.dwarf.unit(self.units.get(index)?.0).ok()
    }

    /// The name of the function that the entry at `reference`, seen from `unit`, describes.
    pub fn function_name(
        &self,
        unit: UnitRef<Cursor<'a>>,
        mut reference: AttributeValue<Cursor<'a>>,
    ) -> Option<String> {
        let (mut units, mut unit) = (self, unit);
        let mut plain_name = None;
        for _ in 0..MAX_LINKS {
            let Some(target) = units.follow(unit, reference) else { break };
            let offset;
            (units, unit, offset) = target;
            let Ok(entry) = unit.entry(offset) else { break };
            let mut next = None;
            let mut attributes = entry.attrs();
            while let Ok(Some(attribute)) = attributes.next() {
                let text = || unit.attr_string(attribute.value()).ok().map(|it| printable(&it));
                match attribute.name() {
                    gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                        // In C it is an assembler label, such as glibc's `__GI_malloc`.
                        let symbol = text().unwrap_or_default();
                        let name = demangle(&symbol);
                        if name != symbol {
                            return Some(name);
                        }
                    }
                    gimli::DW_AT_name => plain_name = plain_name.or_else(text),
                    gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                        next = Some(attribute.value());
                    }
                    _ => {}
                }
            }
            let Some(next) = next else { break };
            reference = next;
        }
        plain_name
    }

    fn follow<'s>(
        &'s self,
        unit: UnitRef<'s, Cursor<'a>>,
        reference: AttributeValue<Cursor<'a>>,
    ) -> Option<(&'s Self, UnitRef<'s, Cursor<'a>>, UnitOffset)> {
        let (units, offset) = match reference {
            AttributeValue::UnitRef(offset) => return Some((self, unit, offset)),
            AttributeValue::DebugInfoRef(offset) => (self, offset),
            AttributeValue::DebugInfoRefSup(offset) => (self.supplement.as_deref()?, offset),
            _ => return None,
        };
        let index = units.index_at(offset)?;
        let (header, unit) = &units.units[index];
        let unit = unit.get_or_init(|| units.parse(index).map(Box::new)).as_deref()?;
        Some((units, unit.unit_ref(units.dwarf), offset.to_unit_offset(header)?))
    }
}

/// The attributes that give an entry's addresses.
#[derive(Default)]
pub struct Bounds<'a> {
    low: Option<AttributeValue<Cursor<'a>>>,
    high: Option<AttributeValue<Cursor<'a>>>,
    list: Option<AttributeValue<Cursor<'a>>>,
}

impl<'a> Bounds<'a> {
    pub fn note(&mut self, attribute: &gimli::Attribute<Cursor<'a>>) {
        match attribute.name() {
            gimli::DW_AT_low_pc => self.low = Some(attribute.value()),
            gimli::DW_AT_high_pc => self.high = Some(attribute.value()),
            gimli::DW_AT_ranges => self.list = Some(attribute.value()),
            _ => {}
        }
    }

    pub fn for_each_range(
        &self,
        unit: UnitRef<Cursor<'a>>,
        mut visit: impl FnMut(Range<u64>),
    ) -> Option<()> {
        if let Some(list) = self.list {
            let mut ranges = unit.attr_ranges(list).ok()??;
            while let Some(range) = ranges.next().ok()? {
                visit(range.begin..range.end);
            }
        } else {
            let low = unit.attr_address(self.low?).ok()??;
            visit(match self.high? {
                AttributeValue::Udata(length) => low..low.checked_add(length)?,
                high => low..unit.attr_address(high).ok()??,
            });
        }
        Some(())
    }
}
