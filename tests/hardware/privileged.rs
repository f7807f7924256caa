//! What only root can record or set up.

use std::fs;

use ptprof_decoder::{OpenOptions, Recording};

use crate::checks::{FILE, Server, record, recorded_by_perf};
use crate::programs::*;
use crate::support::Scratch;

#[test]
#[ignore = "needs Intel PT, perf and root"]
fn perf_per_cpu_with_cpu_wide_switches() {
    crate::perf_files::assert_exact(&["-e", "intel_pt//u"], FAMILY, FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT, perf and root"]
fn perf_system_wide() {
    let calls = recorded_by_perf(&["-e", "intel_pt//u", "-a"], &[&FAMILY.path()]).calls();
    for &(function, count) in FAMILY_CALLS {
        assert_eq!(calls[function], count, "{function}");
    }
}

#[test]
#[ignore = "needs Intel PT and root"]
fn a_recording_of_the_kernel_carries_its_code() {
    let scratch = record(&["--kernel", &CALLS.path()]);
    assert_eq!(scratch.calls()["outer"], 1000);
    let recording = Recording::open(&scratch.path(FILE), &OpenOptions::default()).unwrap();
    let kallsyms = fs::read_to_string("/proc/kallsyms").unwrap();
    let line = kallsyms.lines().find(|line| line.ends_with(" T entry_SYSCALL_64")).unwrap();
    let entry = u64::from_str_radix(&line[..16], 16).unwrap();
    let code = recording.objects().iter().find_map(|object| object.code_at(entry)).unwrap();
    let swapgs = b"\x0f\x01\xf8";
    assert!(code[..8].windows(3).any(|bytes| bytes == swapgs), "{:x?}", &code[..8]);
}

#[test]
#[ignore = "needs Intel PT and root"]
fn a_program_in_another_mount_namespace_is_copied() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("private")).unwrap();
    fs::copy(CALLS.path(), scratch.path("private/server")).unwrap();
    let script = "mount -t tmpfs none private && cp \"$0\" private/server && exec private/server";
    let mut unshare = scratch.command("unshare");
    unshare.args(["--mount", "--propagation=unchanged", "sh", "-c", script, &SERVER.path()]);
    let mut server = Server::start(&mut unshare);
    server.request_while_attached(&scratch);
    server.stop();
    scratch.assert_calls(&[("in_old_thread", 100), ("in_new_thread", 70)]);
}

#[test]
#[ignore = "needs Intel PT, perf and root"]
fn a_busy_unit_is_explained_and_auto_takes_the_software_recorder() {
    let scratch = Scratch::new();
    // perf holds CPU-wide events for as long as its command runs, and filters out all its trace.
    let options = ["-e", "intel_pt/branch=0/k", "-a", "-o", "busy.data", crate::support::PTPROF];
    let busy = |arguments: &[&str]| {
        scratch.run(
            "perf",
            &[&["record", "-q", "-B", "--no-bpf-event"], &options[..], arguments].concat(),
        )
    };
    let stderr = busy(&["record", "--backend=hardware", "true"]).stderr;
    assert!(stderr.contains("Intel PT is in use by another tracer: end the tracer"), "{stderr}");
    let stderr = busy(&["record", &CALLS.path()]).stderr;
    assert!(stderr.contains("recorded in software, because Intel PT is in use"), "{stderr}");
    scratch.assert_calls(DEFAULT_CALLS);
}
