//! Each kind of file that `perf record` writes.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::checks::{FILE, Server, perf_record, recorded_by_perf};
use crate::programs::*;
use crate::support::{Run, Scratch, send_signal, wait_until};

/// Asserts the program's known calls, and that perf decodes the file as ptprof does.
#[track_caller]
pub fn assert_exact(options: &[&str], program: Program, calls: &[(&str, u64)]) {
    let scratch = recorded_by_perf(options, &[&program.path()]);
    scratch.assert_calls(calls);
    scratch.assert_same_as_references();
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn per_cpu_with_threads_fork_and_exec() {
    assert_exact(&["-e", "intel_pt//u"], FAMILY, FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn per_cpu_with_shared_libraries() {
    recorded_by_perf(&["-e", "intel_pt//u"], &[&FAMILY_DYNAMIC.path()]).assert_calls(FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn per_thread() {
    assert_exact(&["-e", "intel_pt//u", "--per-thread"], CALLS, DEFAULT_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn compressed() {
    assert_exact(&["-e", "intel_pt//u", "-z"], FAMILY, FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn several_events() {
    assert_exact(&["-e", "task-clock:u,intel_pt//u,page-faults:u"], FAMILY, FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn without_return_compression() {
    assert_exact(&["-e", "intel_pt/noretcomp/u"], FAMILY, FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn cycle_accurate() {
    assert_exact(&["-e", "intel_pt/cyc/u"], CALLS, DEFAULT_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn without_timing() {
    assert_exact(&["-e", "intel_pt/tsc=0,mtc=0/u", "--per-thread"], CALLS, DEFAULT_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn code_of_32_bits() {
    assert_exact(&["-e", "intel_pt//u"], NARROW, &[("narrow", 100)]);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn filtered() {
    let program = CALLS.path();
    let options = ["-e", "intel_pt//u", "--filter", &format!("filter outer @ {program}")];
    let scratch = recorded_by_perf(&options, &[&program]);
    assert_eq!(scratch.functions(), ["outer"]);
    scratch.assert_same_as_references();
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn pipe_format() {
    let scratch = Scratch::new();
    let script = format!("perf record --no-bpf-event -e intel_pt//u -o - \"$0\" | cat > {FILE}");
    scratch.run("sh", &["-c", &script, &FAMILY.path()]).success();
    assert_eq!(fs::read(scratch.path(FILE)).unwrap()[..16], *b"PERFILE2\x10\0\0\0\0\0\0\0");
    scratch.assert_calls(FAMILY_CALLS);
    scratch.assert_same_as_references();
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn snapshots_that_overlap() {
    let scratch = Scratch::new();
    let mut perf = perf_record(&scratch);
    // One ring of 32 KiB, with small PSB periods, as snapshots are joined at a PSB.
    perf.args(["-e", "intel_pt/psb_period=0/u", "-S", "-m", "64,8"]);
    let mut server = Server::start(perf.args(["taskset", "-c", "0", &SERVER.path()]));
    (0..60).for_each(|_| server.request());
    let size = || scratch.path(FILE).metadata().unwrap().len();
    let calls = [(); 2].map(|()| {
        let before = size();
        send_signal("USR2", server.pid().into());
        wait_until("the snapshot is written", || size() >= before + (32 << 10));
        scratch.calls()["in_new_thread"]
    });
    server.stop();
    assert!((1..60 * 70).contains(&calls[0]), "the ring has wrapped: {calls:?}");
    assert_eq!(calls[1], calls[0], "what both snapshots hold is counted once");
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn left_by_a_killed_recorder() {
    let scratch = Scratch::new();
    let mut perf = perf_record(&scratch);
    perf.args(["-e", "intel_pt//u", "-m", "64,16", &CALLS.path(), "2000000000"]).process_group(0);
    let mut perf = perf.spawn().unwrap();
    wait_until("trace is written", || {
        scratch.path(FILE).metadata().is_ok_and(|file| file.len() > 100_000)
    });
    send_signal("KILL", -i64::from(perf.id()));
    perf.wait().unwrap();
    let report = Run::of(scratch.command(crate::support::PTPROF).arg("report")).success();
    assert!((report.stdout + &report.stderr).contains("incomplete"));
    assert!(scratch.calls()["outer"] > 1000);
}
