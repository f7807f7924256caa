//! Finds the code that part of a name means.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::source::frames_at;
use crate::symbols::is_named;
use crate::{Analysis, Profile};

/// All the code of one name that ran.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    /// The name.
    pub name: Arc<str>,
    /// Its own instructions, with those inlined into it.
    pub instructions: u64,
    /// The ids of the functions of this name. Several files may each have their own.
    pub(super) functions: Vec<u32>,
    /// The ids of the functions that it was inlined into.
    pub(super) hosts: BTreeSet<u32>,
}

impl Subject {
    /// What `pattern` may mean, the costliest first: the names that it spells in full, or else
    /// those that end in it, or else those that contain it, or else do so but for case.
    pub fn candidates(analysis: &Analysis<'_>, profile: &Profile, pattern: &str) -> Vec<Subject> {
        let mut subjects: BTreeMap<Arc<str>, Subject> = BTreeMap::new();
        let mut of_symbol = None;
        for (function, id) in profile.functions.iter().zip(0..) {
            if function.own.instructions > 0 {
                let name = analysis.symbols.name(function.symbol);
                of_symbol = of_symbol.or((name.symbol == pattern).then(|| name.name.clone()));
                let subject = subjects.entry(name.name.into()).or_default();
                subject.functions.push(id);
                subject.instructions += function.own.instructions;
            }
        }
        let frames = frames_at(analysis.symbols, profile.instructions.iter().map(|it| it.at));
        for (instruction, frames) in profile.instructions.iter().zip(&frames) {
            for (depth, frame) in frames.iter().enumerate().skip(1) {
                if frames[..depth].iter().all(|outer| outer.function != frame.function) {
                    let subject = subjects.entry(frame.function.clone()).or_default();
                    subject.hosts.insert(instruction.function);
                    subject.instructions += instruction.executions.total();
                }
            }
        }

        let pattern = of_symbol.as_deref().unwrap_or(pattern);
        let lower_case = pattern.to_lowercase();
        let tests: [&dyn Fn(&str) -> bool; 5] = [
            &|name| name == pattern,
            &|name| is_named(name, pattern),
            &|name| name.match_indices("::").any(|(at, _)| is_named(&name[at + 2..], pattern)),
            &|name| name.contains(pattern),
            &|name| name.to_lowercase().contains(&lower_case),
        ];
        let test = tests.iter().find(|test| subjects.keys().any(|name| test(name)));
        let found = subjects.into_iter().filter(|(name, _)| test.is_some_and(|test| test(name)));
        let mut found: Vec<_> = found.map(|(name, subject)| Subject { name, ..subject }).collect();
        found.sort_by_key(|subject| Reverse(subject.instructions));
        found
    }
}
