//! What a step does to the call stack.

use ptprof_decoder::{Cause, ExitKind, Run, Step, Steps};

use super::catalog::{CallKind, Edge, EdgeKey, FunctionKey, Lookup};
use crate::symbols::Role;

/// What happens before a step's runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Before {
    Nothing,
    /// A return to `Effect::returns_to`.
    Return,
    /// Any other arrival that matters.
    Irregular,
}

/// What the last run of a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum After {
    Nothing,
    /// Calls `Effect::function` by `Effect::edge`.
    Call,
    /// Calls a stub, which will name the real callee.
    CallStub,
    /// Jumps to the entry of another function.
    TailCall,
    /// Jumps to a stub.
    JumpToStub,
    /// A stub jumps on to the entry of `Effect::function`.
    Forward,
    /// The dynamic linker has bound a symbol, and jumps on to `Effect::function`.
    Resolve,
    /// Jumps directly into the middle of `Effect::function`, as into code that two share.
    Stray,
    /// The step has no runs, but a timestamp.
    Tick,
    /// Anything whose effect may reach frames below the newest call.
    Irregular,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Effect {
    /// A run-time address, as is `return_address`.
    pub returns_to: u64,
    pub return_address: u64,
    pub edge: EdgeKey,
    pub function: FunctionKey,
    pub before: Before,
    pub after: After,
}

impl Effect {
    pub const NONE: Self = Self {
        returns_to: 0,
        return_address: 0,
        edge: EdgeKey(0),
        function: FunctionKey(0),
        before: Before::Nothing,
        after: After::Nothing,
    };

    /// The effect of a step, given that of each run.
    pub fn of_step(step: &Step<'_>, of_runs: &[Self]) -> Self {
        let mut effect = step.runs.last().map_or(Self::NONE, |last| of_runs[last.0 as usize]);
        if let Some(arrival) = step.arrival {
            effect.returns_to = arrival.to.address;
            effect.before = match arrival.cause {
                Cause::Return { .. } if arrival.to.address != 0 => Before::Return,
                Cause::Resume { expected, .. } if expected.address == arrival.to.address => {
                    Before::Nothing
                }
                _ => Before::Irregular,
            };
        }
        effect
    }

    pub fn of_run(run: &Run, lookup: &mut Lookup<'_, '_>) -> Self {
        let Some(target) = run.target else { return Self::NONE };
        let Some(code) = target.code else { return Self::NONE };
        let site = run.last();
        let (from, to) = (lookup.spot(site.at), lookup.spot(code));
        let kind = match run.kind {
            ExitKind::Call | ExitKind::Syscall => CallKind::Call,
            ExitKind::IndirectCall => CallKind::IndirectCall,
            _ => CallKind::TailCall,
        };
        let is_call = kind != CallKind::TailCall;
        let after = match (from.role, to.role) {
            _ if matches!(run.kind, ExitKind::Syscall | ExitKind::Far) => After::Irregular,
            // A retpoline calls within itself, and old code calls the next instruction to learn
            // its own address.
            (Role::Stub, Role::Stub) => After::Nothing,
            _ if run.kind == ExitKind::Call && target.address == run.end() && !to.is_entry => {
                After::Nothing
            }
            (_, Role::Stub) if is_call => After::CallStub,
            (_, Role::SetJump) if to.is_entry && from.function != to.function => After::Irregular,
            _ if is_call => After::Call,
            _ if from.function == to.function => After::Nothing,
            (Role::Stub, _) if to.is_entry => After::Forward,
            (Role::Stub, _) => After::Irregular,
            (Role::Resolver, _) => After::Resolve,
            (_, Role::Stub) => After::JumpToStub,
            _ if to.is_entry => After::TailCall,
            _ if run.kind == ExitKind::IndirectJump => After::Irregular,
            _ => After::Stray,
        };
        let mut effect = Self { after, function: to.function, ..Self::NONE };
        if !matches!(after, After::Nothing | After::Forward | After::Resolve | After::Stray) {
            let mut after_site = site.at;
            after_site.address = after_site.address.wrapping_add(site.length.into());
            let return_address = is_call.then_some(after_site);
            let edge = Edge { site: Some(site.at), return_address, callee: to.function, kind };
            (effect.edge, effect.return_address) = (lookup.edge_key(edge), run.end());
        }
        effect
    }

    /// Extends `of_runs` to all the runs that are known by now.
    pub fn learn_runs(of_runs: &mut Vec<Self>, steps: &Steps, lookup: &mut Lookup<'_, '_>) {
        let new = &steps.runs()[of_runs.len()..];
        of_runs.extend(new.iter().map(|run| Self::of_run(run, lookup)));
    }
}
