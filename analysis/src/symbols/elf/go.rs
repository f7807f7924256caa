//! Functions of stripped Go programs, which have no `.eh_frame` but keep the run time's own table.

use gimli::Reader;
use object::elf::{STB_GLOBAL, STT_FUNC};

use super::{Elf, Symbol, cursor, relocated};

/// The layouts of Go 1.18, and of 1.20 and later. They agree in all that is read here.
const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];

/// Visits each function, up to the first damage.
pub fn for_each_function<'a>(elf: &Elf<'a>, mut visit: impl FnMut(Symbol<'a>)) -> Option<()> {
    let section = elf.section(".gopclntab").or(elf.section(".data.rel.ro.gopclntab"))?;
    let mut header = cursor(section.bytes);
    MAGICS.contains(&header.read_u32().ok()?).then_some(())?;
    header.skip(4).ok()?;
    let mut words = [0; 8];
    for word in &mut words {
        *word = header.read_address(elf.address_size()).ok()?;
    }
    let [count, _files, text, names, _units, _paths, _lines, functions] = words;
    let text_field = section.addresses.start.wrapping_add(8 + 2 * u64::from(elf.address_size()));
    let relocations = elf.relocations(section.addresses.clone());
    let text = Some(relocated(&relocations, text_field, text)).filter(|&text| text != 0)?;
    let names = section.bytes.get(usize::try_from(names).ok()?..)?;
    let functions = section.bytes.get(usize::try_from(functions).ok()?..)?;

    // Pairs of a function's start and the offset of its record, then the end of the last.
    let mut index = cursor(functions);
    let mut start = index.read_u32().ok()?;
    for _ in 0..count {
        let record = functions.get(index.read_u32().ok()? as usize..)?;
        let end = index.read_u32().ok()?;
        let name = cursor(record.get(4..)?).read_u32().ok()?;
        visit(Symbol {
            name: cursor(names.get(name as usize..)?).read_null_terminated_slice().ok()?.slice(),
            address: text.checked_add(start.into())?,
            size: end.checked_sub(start)?.into(),
            kind: STT_FUNC,
            binding: STB_GLOBAL,
        });
        start = end;
    }
    Some(())
}
