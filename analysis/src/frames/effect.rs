//! What a step does to the call stack.

use ptprof_decoder::{Cause, CodeAddress, ExitKind, Run, Step, Steps};

use super::catalog::{CallKind, Edge, EdgeKey, FunctionKey, Lookup};
use super::idioms::{self, StackMove};
use super::v8::V8Move;
use crate::symbols::Role;

/// What happens before a step's runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Before {
    Nothing,
    /// A return to `Effect::returns_to`.
    Return,
    /// Any other arrival that matters.
    Irregular,
    /// The step is a phrase that has to be taken part by part.
    Parts,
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
    /// Jumps into the middle of `Effect::function`, as into code that two share.
    Stray,
    /// The step has no runs, but a timestamp.
    Tick,
    /// Anything whose effect may reach frames below the newest call.
    Irregular,
}

/// What makes a run irregular, where its kind and target do not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Twist {
    None,
    /// It leaves on another stack.
    Switch,
    /// It is the inner call of a retpoline that has no symbol, or was inlined.
    Retpoline,
    /// As [`After::Resolve`].
    Resolve,
    V8(V8Move),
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
    pub(super) twist: Twist,
    /// For a phrase with calls inside, which list names the functions called. Otherwise zero.
    pub callees: u32,
}

impl Effect {
    pub const NONE: Self = Self {
        returns_to: 0,
        return_address: 0,
        edge: EdgeKey(0),
        function: FunctionKey(0),
        before: Before::Nothing,
        after: After::Nothing,
        twist: Twist::None,
        callees: 0,
    };

    #[inline(always)]
    pub fn is_none(&self) -> bool {
        self.before as u32 | self.after as u32 | self.callees == 0
    }

    /// The effect of a step, given that of each run.
    pub fn of_step(step: &Step<'_>, of_runs: &[Self], lookup: &Lookup<'_, '_>) -> Self {
        let mut runs = step.runs.iter().rev().map(|run| of_runs[run.0 as usize]);
        let mut effect = runs.next().unwrap_or(Self::NONE);
        if effect.after == After::Forward
            && let Some(entering) = runs.next()
            && let Some(after) = entering.through_stub()
        {
            let edge =
                lookup.edge_key(Edge { callee: effect.function, ..lookup.edge(entering.edge) });
            effect = Self { after, edge, function: effect.function, ..entering };
        }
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

    /// If this leads to a stub, what it comes to once the stub has gone [`After::Forward`].
    pub fn through_stub(&self) -> Option<After> {
        match self.after {
            After::CallStub => Some(After::Call),
            After::JumpToStub => Some(After::TailCall),
            _ => None,
        }
    }

    pub fn of_run(run: &Run, lookup: &mut Lookup<'_, '_>) -> Self {
        const SWITCH: Effect =
            Effect { after: After::Irregular, twist: Twist::Switch, ..Effect::NONE };
        let symbols = lookup.symbols;
        if run.kind == ExitKind::Return {
            let is_switch = lookup.spot(run.last().at).role == Role::Switch
                || matches!(
                    idioms::stack_move(run, symbols),
                    StackMove::Swap | StackMove::FromMemory
                );
            return if is_switch { SWITCH } else { Self::NONE };
        }
        let Some(target) = run.target else { return Self::NONE };
        let Some(code) = target.code else { return Self::NONE };
        let site = run.last();
        let after_site =
            CodeAddress { address: site.at.address.wrapping_add(site.length.into()), ..site.at };
        let (from, to) = (lookup.spot(site.at), lookup.spot(code));
        let leaves = from.function != to.function;
        let stack_move = match run.kind {
            ExitKind::IndirectJump if from.role == Role::Switch => StackMove::Swap,
            ExitKind::IndirectJump if leaves => idioms::stack_move(run, symbols),
            _ => StackMove::None,
        };
        if stack_move == StackMove::Swap {
            return SWITCH;
        }
        let is_odd_call = run.kind == ExitKind::Call && (!to.is_entry || to.role == Role::Stub);
        let calls_thunk = is_odd_call && idioms::is_thunk(symbols.code_at(code));
        let is_in_thunk = is_odd_call && idioms::is_speculation_trap(symbols.code_at(after_site));
        let kind = match run.kind {
            _ if is_in_thunk => CallKind::TailCall,
            _ if calls_thunk => CallKind::IndirectCall,
            ExitKind::Call | ExitKind::Syscall => CallKind::Call,
            ExitKind::IndirectCall => CallKind::IndirectCall,
            _ => CallKind::TailCall,
        };
        let is_call = kind != CallKind::TailCall;
        let in_v8 = V8Move::of(run, from, to, symbols);
        let after = match (from.role, to.role) {
            _ if in_v8.is_some() => After::Irregular,
            _ if matches!(run.kind, ExitKind::Syscall | ExitKind::Far) => After::Irregular,
            // A retpoline calls within itself, and old code calls the next instruction to learn
            // its own address.
            (Role::Stub, Role::Stub) => After::Nothing,
            _ if is_odd_call && target.address == run.end() && !to.is_entry => After::Nothing,
            _ if is_in_thunk => After::Irregular,
            _ if calls_thunk => After::CallStub,
            (_, Role::Stub) if is_call => After::CallStub,
            (_, Role::SetJump) if to.is_entry && leaves => After::Irregular,
            _ if is_call => After::Call,
            _ if !leaves => After::Nothing,
            (Role::Stub, _) if to.is_entry => After::Forward,
            (Role::Stub, _) => After::Irregular,
            (Role::Resolver, _) => After::Resolve,
            (_, Role::Stub) => After::JumpToStub,
            _ if to.is_entry => After::TailCall,
            // No frame can be left without a new stack pointer.
            _ if stack_move != StackMove::None => After::Irregular,
            _ if run.kind == ExitKind::IndirectJump && symbols.is_landing_pad(code) => {
                After::Irregular
            }
            _ => After::Stray,
        };
        let twist = match from.role {
            _ if is_in_thunk => Twist::Retpoline,
            Role::Resolver if !is_call => Twist::Resolve,
            _ => in_v8.map_or(Twist::None, Twist::V8),
        };
        let mut effect = Self { after, twist, function: to.function, ..Self::NONE };
        if !matches!(after, After::Nothing | After::Forward | After::Resolve | After::Stray) {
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
