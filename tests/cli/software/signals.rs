//! Signals, crashes and job control.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use super::flow::Flow;
use super::processes::state;
use super::{Scenarios, scenarios};
use crate::support::{Run, send_signal, wait_until};

scenarios! { "signals.c":
    timers_strike_threads_in_system_calls => "timer",
    a_fast_timer_does_not_starve_the_program => "fast_timer",
    faults_show_exact_registers_and_resume => "resumed_faults",
    a_handler_rewrites_its_context => "rewritten_context",
    system_calls_restart_or_fail_as_asked => "restarts",
    ignored_signals_interrupt_nothing => "ignored_signals",
    a_handler_on_its_own_stack_jumps_out => "stack_overflow",
    masks_and_the_order_of_queued_signals_hold => "masks_and_queues",
    a_stopped_child_stays_stopped => "stopped_child",
    only_the_programs_own_unaligned_accesses_fault => "alignment_check",
}

#[test]
fn a_crash_keeps_the_trace_up_to_the_faulting_instruction() {
    let signals = Scenarios::build("signals.c", &["-static"]);
    Run::of(&mut signals.recorder("crash")).status(128 + 11);
    let (last, _) = *Flow::of(&signals.scratch).sequence.last().unwrap();
    assert_eq!(last, signals.symbol("before_crash"));
}

#[test]
fn ctrl_z_reaches_the_programs_handler_and_then_stops_the_job() {
    let signals = Scenarios::build("signals.c", &[]);
    let mut command = signals.recorder("suspendable");
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut recorder = command.spawn().unwrap();
    let mut lines = BufReader::new(recorder.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.next().unwrap();

    let job = -i64::from(recorder.id());
    send_signal("TSTP", job);
    assert_eq!(lines.next().unwrap(), "suspending");
    wait_until("ptprof stops", || state(recorder.id()) == Some('T'));
    send_signal("CONT", job);
    recorder.stdin.take().unwrap().write_all(b"awake\n").unwrap();
    assert_eq!(lines.next().unwrap(), "awake");
    assert!(recorder.wait().unwrap().success());
    Flow::of(&signals.scratch);
}
