//! What several fuzz targets share.

use ptprof_analysis::symbols::{SymbolOptions, Symbols};
use ptprof_decoder::{CodeAddress, ObjectId, Recording};

#[path = "../../decoder/tests/recordings/support/mod.rs"]
pub mod support;

/// Names that come from the recording alone: no server is asked.
pub fn symbols(recording: &Recording) -> Symbols<'_> {
    Symbols::new(recording, &SymbolOptions { symfs: None, debuginfod: None })
}

/// Asks for all that is known about the first functions of the first object.
pub fn query_symbols(recording: &Recording) {
    let (symbols, object) = (symbols(recording), ObjectId(0));
    let functions = symbols.functions(object);
    let entries = functions.iter().take(200).map(|function| function.entry);
    let mut addresses: Vec<u64> =
        entries.flat_map(|entry| [entry, entry.saturating_add(5)]).collect();
    addresses.sort_unstable();
    for &address in &addresses {
        let at = CodeAddress { object, address };
        let function = symbols.function_at(at).function;
        symbols.name(function);
        symbols.parts(function);
        symbols.location(at);
        symbols.landing_pad(at);
    }
    symbols.lines(object, &addresses);
    symbols.inline_frames(object, &addresses);
    symbols.xray_sleds(object);
    symbols.stack_maps(object);
}
