//! Threads, processes, and the ways in which tracing ends.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use super::flow::{self, Flow};
use super::{Scenarios, record_as_native, scenarios};
use crate::callgrind_file::CallgrindFile;
use crate::support::{Scratch, wait_until};

scenarios! { "processes.c":
    a_process_ends_under_its_running_threads => "exit_under_threads",
    the_child_of_a_killed_parent_runs => "killed_while_forking",
    children_are_killed_as_they_start => "killed_while_starting",
    a_second_thread_calls_exec => "exec_from_thread",
    the_first_thread_exits_before_the_others => "first_thread_exits",
    no_descriptor_is_added => "descriptors",
}

/// The letter for a process's state, while it exists.
pub fn state(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

#[test]
fn hundreds_of_threads_run_at_once_and_in_turn() {
    let flow = Scenarios::build("processes.c", &[]).check("many_threads");
    assert_eq!(flow.recording.threads().len(), 601);
}

#[test]
fn fork_vfork_and_posix_spawn_are_followed_however_the_program_is_linked() {
    for flags in [["-fPIE", "-pie"], ["-fno-PIE", "-no-pie"], ["-fno-PIE", "-static"]] {
        Scenarios::build("processes.c", &flags).check("children");
    }
}

#[test]
fn a_script_with_a_pipeline_sees_the_same_environment() {
    let scratch = Scratch::new();
    fs::write(scratch.path("script"), "#!/bin/sh\nenv | sort | cksum; yes | head -1; exit 4\n")
        .unwrap();
    fs::set_permissions(scratch.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
    record_as_native(&scratch, &[], &[scratch.path("script").to_str().unwrap()]).status(4);
    assert_eq!(Flow::of(&scratch).recording.threads().len(), 6);
}

#[test]
fn past_the_size_limit_threads_signals_and_children_go_on_natively() {
    let Scenarios { scratch, program } = Scenarios::build("processes.c", &[]);
    record_as_native(&scratch, &["--max-size", "4M", "--no-embed"], &[&program, "long_run"])
        .success();
    assert!(fs::metadata(scratch.path("ptprof.data")).unwrap().len() <= 4 << 20);
    assert!(flow::open(&scratch).info().incomplete.as_ref().unwrap().contains("--max-size"));
}

#[test]
fn a_daemon_is_let_go_and_runs_on() {
    let processes = Scenarios::build("processes.c", &[]);
    let mut command = processes.recorder("daemonise");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut recorder = command.spawn().unwrap();
    let input = recorder.stdin.take();
    assert!(recorder.wait().unwrap().success());
    drop(input);
    let mut output = String::new();
    recorder.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert_eq!(output, "read 0\n");
    assert!(
        flow::open(&processes.scratch).info().incomplete.as_ref().unwrap().contains("outlived")
    );
}

#[test]
fn a_killed_recorder_takes_the_program_with_it() {
    let processes = Scenarios::build("processes.c", &[]);
    let mut recorder = processes.recorder("linger").stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(recorder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    recorder.kill().unwrap();
    recorder.wait().unwrap();
    for pid in line.split(' ').map(|pid| pid.parse().unwrap()) {
        wait_until("the program is dead", || matches!(state(pid), None | Some('Z')));
    }
}

/// The calls of `mark` that the recording has so far.
fn marks(scratch: &Scratch) -> u64 {
    if scratch.ptprof(&["report", "--callgrind", "-o", "profile"]).status != Some(0) {
        return 0;
    }
    let calls = CallgrindFile::read(&scratch.path("profile")).calls;
    calls.iter().filter(|call| call.to.function == "mark").map(|call| call.count).sum()
}

/// Records a program until it waits for input, and all that it did before is in the file.
fn record_until_idle() -> (Scratch, Child) {
    let processes = Scenarios::build("processes.c", &[]);
    let mut command = processes.recorder("wait_for_input");
    let recorder = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the file has every call", || marks(&processes.scratch) == 30_000);
    (processes.scratch, recorder)
}

#[test]
fn a_killed_recorder_leaves_all_that_an_idle_program_did() {
    let (scratch, mut recorder) = record_until_idle();
    recorder.kill().unwrap();
    recorder.wait().unwrap();
    assert_eq!(marks(&scratch), 30_000);
    assert!(flow::open(&scratch).info().incomplete.as_ref().unwrap().contains("killed"));
}

#[test]
fn what_was_written_while_the_program_was_idle_counts_once() {
    let (scratch, mut recorder) = record_until_idle();
    // This ends its input.
    assert!(recorder.wait().unwrap().success());
    Flow::of(&scratch);
    assert_eq!(marks(&scratch), 60_000);
}
