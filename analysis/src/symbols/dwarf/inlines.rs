//! Inlined calls, from one pass over a unit's entries.

use std::sync::Arc;

use gimli::{AttributeValue, UnitRef};
use rustc_hash::FxHashMap;

use super::Query;
use super::lines::{Files, SourceLine};
use super::units::{Bounds, Units};
use crate::symbols::elf::Cursor;
use crate::symbols::ranges::positions_in;

/// Compilers stop at a few hundred levels. This bounds the work that damaged input can cause.
const MAX_DEPTH: usize = 1024;

/// A call that the compiler replaced with the callee's code.
#[derive(Clone)]
pub struct InlinedCall {
    pub callee: Arc<str>,
    pub call_site: Option<SourceLine>,
}

/// An inlined call inside a function that ran.
struct Scope<'a> {
    parent: Option<usize>,
    origin: Option<AttributeValue<Cursor<'a>>>,
    call_file: u64,
    call_line: u64,
}

/// The innermost entry around a position in the tree, or around an address.
#[derive(Clone, Copy)]
struct Place {
    /// Tells apart the functions of the unit; `None` if nothing of the function ran.
    function: Option<usize>,
    scope: Option<usize>,
}

const NOWHERE: Place = Place { function: None, scope: None };

/// For each address of the query, the inlined calls that led there, outermost first.
pub fn find<'a>(
    units: &Units<'_, 'a>,
    unit: UnitRef<Cursor<'a>>,
    files: &mut Files,
    query: &Query,
) -> Vec<Vec<InlinedCall>> {
    let mut scopes = Vec::new();
    let mut places = vec![NOWHERE; query.addresses.len()];
    // What precedes damage still holds.
    let _ = scan(unit, query, &mut scopes, &mut places);

    let mut names: FxHashMap<(u8, usize), Arc<str>> = FxHashMap::default();
    let mut name = |origin| {
        let key = match origin {
            Some(AttributeValue::UnitRef(offset)) => (0, offset.0),
            Some(AttributeValue::DebugInfoRef(offset)) => (1, offset.0),
            Some(AttributeValue::DebugInfoRefSup(offset)) => (2, offset.0),
            _ => (3, 0),
        };
        let look_up = || origin.and_then(|origin| units.function_name(unit, origin));
        names.entry(key).or_insert_with(|| look_up().as_deref().unwrap_or("???").into()).clone()
    };
    let chain = |place: &Place| {
        let outwards = std::iter::successors(place.scope, |&scope| scopes[scope].parent);
        let call = |scope: usize| {
            let Scope { origin, call_file, call_line, .. } = scopes[scope];
            InlinedCall { callee: name(origin), call_site: files.source_line(call_file, call_line) }
        };
        let mut calls: Vec<_> = outwards.take(MAX_DEPTH).map(call).collect();
        calls.reverse();
        calls
    };
    places.iter().map(chain).collect()
}

fn scan<'a>(
    unit: UnitRef<Cursor<'a>>,
    query: &Query,
    scopes: &mut Vec<Scope<'a>>,
    places: &mut [Place],
) -> gimli::Result<()> {
    let mut entries = unit.entries_raw(None)?;
    let mut ancestors: Vec<Place> = Vec::new();
    while !entries.is_empty() {
        let offset = entries.next_offset().0;
        let Some(abbreviation) = entries.read_abbreviation()? else {
            ancestors.pop();
            continue;
        };
        let mut here = ancestors.last().copied().unwrap_or(NOWHERE);
        let attributes = abbreviation.attributes();
        let is_function = abbreviation.tag() == gimli::DW_TAG_subprogram;
        let is_inlined = abbreviation.tag() == gimli::DW_TAG_inlined_subroutine;
        let has_code = || {
            attributes
                .iter()
                .any(|it| matches!(it.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges))
        };
        if (is_function && has_code()) || (is_inlined && here.function.is_some()) {
            let mut bounds = Bounds::default();
            let mut scope = Scope { parent: here.scope, origin: None, call_file: 0, call_line: 0 };
            for &specification in attributes {
                let attribute = entries.read_attribute(specification)?;
                let number = || attribute.udata_value().unwrap_or(0);
                match attribute.name() {
                    gimli::DW_AT_abstract_origin => scope.origin = Some(attribute.value()),
                    gimli::DW_AT_call_file => scope.call_file = number(),
                    gimli::DW_AT_call_line => scope.call_line = number(),
                    _ => bounds.note(&attribute),
                }
            }
            // A function takes addresses that no other has: linkers fold identical ones.
            let (from, to) = if is_function {
                here = NOWHERE;
                (None, Place { function: Some(offset), scope: None })
            } else {
                here.scope = Some(scopes.len());
                scopes.push(scope);
                (here.function, here)
            };
            bounds.for_each_range(unit, |range| {
                if !query.is_discarded(range.start) {
                    let inside = &mut places[positions_in(query.addresses, &range)];
                    for place in inside.iter_mut().filter(|place| place.function == from) {
                        (*place, here) = (to, to);
                    }
                }
            });
        } else {
            entries.skip_attributes(attributes)?;
            // Nested functions have code of their own, so no subtree can be skipped.
            here = if is_function { NOWHERE } else { here };
        }
        if abbreviation.has_children() {
            ancestors.push(here);
        }
    }
    Ok(())
}
