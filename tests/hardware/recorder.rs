//! Each mode of `ptprof record` on the hardware.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::checks::{FILE, Server, record};
use crate::programs::*;
use crate::support::{PTPROF, Run, Scratch, send_signal, wait_until};

#[test]
#[ignore = "needs Intel PT"]
fn threads_fork_and_exec_are_followed_by_default() {
    let scratch = Scratch::new();
    let run = scratch.ptprof(&["record", &FAMILY_DYNAMIC.path()]).success();
    assert!(run.stderr.contains("recorded with Intel PT"), "{}", run.stderr);
    scratch.assert_calls(FAMILY_CALLS);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn perf_decodes_our_file_to_the_same_instructions() {
    record(&[&FAMILY.path()]).assert_same_as_references();
    record(&["--no-return-compression", &FAMILY.path()]).assert_same_as_references();
    record(&["--no-return-compression", &FAMILY.path()]).assert_same_as_references();
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn cycles_are_counted_on_request() {
    let scratch = record(&["--cycles", &CALLS.path()]);
    scratch.assert_calls(DEFAULT_CALLS);
    scratch.assert_same_as_references();
    assert!(scratch.has_packet("CYC"));
    assert!(!record(&[&CALLS.path()]).has_packet("CYC"));
}

#[test]
#[ignore = "needs Intel PT"]
fn a_32_bit_program_is_recorded() {
    record(&[&NARROW.path()]).assert_calls(&[("narrow", 100)]);
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn a_filter_traces_only_its_function() {
    let scratch = record(&["--filter", "inner", &CALLS_DYNAMIC.path()]);
    assert_eq!(scratch.functions(), ["inner"]);
    scratch.assert_same_as_references();
}

#[test]
#[ignore = "needs Intel PT"]
fn a_filter_may_name_a_file_by_any_bytes() {
    let scratch = Scratch::new();
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let program = folder.path().join(OsStr::from_bytes(b"a, \xe9"));
    fs::copy(CALLS.path(), &program).unwrap();
    let filter = [OsStr::new("--filter=inner@"), program.as_os_str()].join(OsStr::new(""));
    Run::of(scratch.command(PTPROF).arg("record").arg(filter).arg(&program).arg("10")).success();
    assert_eq!(scratch.functions(), ["inner"]);
}

#[test]
#[ignore = "needs Intel PT"]
fn a_filter_may_name_a_file_with_a_space() {
    let scratch = Scratch::new();
    // Not in /tmp, which may be an overlay.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let program = format!("{}/a b", folder.path().display());
    fs::copy(CALLS.path(), &program).unwrap();
    let filtered =
        |filters: &[&str]| scratch.ptprof(&[&["record"], filters, &[&program, "10"]].concat());
    filtered(&[&format!("--filter=inner@{program}"), "--filter=outer"]).success();
    assert_eq!(scratch.functions(), ["inner", "outer"]);
    filtered(&["--filter=nonesuch"]).fails(125, "no such symbol");
    filtered(&["--filter=main"; 9]).fails(125, "need 9 address ranges");
}

#[test]
#[ignore = "needs Intel PT"]
fn a_snapshot_shows_the_way_into_a_crash() {
    let scratch = Scratch::new();
    let arguments = ["record", "--snapshot", "--buffer-size=32K", &CALLS.path(), "10000", "crash"];
    assert!(scratch.ptprof(&arguments).status(128 + 11).stderr.contains("incomplete"));
    let calls = scratch.calls();
    assert_eq!(calls["crash"], 1);
    assert!((100..10_000).contains(&calls["outer"]), "{calls:?}");
    // The call of `main` lies before the snapshot: its frame is inferred, and is no call.
    let stacks = scratch.ptprof(&["report", "--folded"]).success().stdout;
    assert!(stacks.contains("[incomplete trace];main;outer;inner "), "{stacks}");
}

#[test]
#[ignore = "needs Intel PT"]
fn each_sigusr2_saves_a_snapshot() {
    let scratch = Scratch::new();
    let mut command = scratch.command(PTPROF);
    command.args(["record", "--snapshot", &SERVER.path()]);
    let mut server = Server::start(command.stderr(fs::File::create(scratch.path("log")).unwrap()));
    for number in 1..=2 {
        server.request();
        send_signal("USR2", server.pid().into());
        wait_until("the snapshot is taken", || {
            fs::read_to_string(scratch.path("log")).unwrap().contains(&format!("snapshot {number}"))
        });
        wait_until("it can be read while the recorder runs on", || {
            scratch.ptprof(&["report", "--json"]).stdout.contains("in_new_thread")
        });
    }
    server.stop();
    // Tracing pauses for a snapshot, and what follows is usable only from a PSB on.
    assert!((70..=140).contains(&scratch.calls()["in_new_thread"]));
}

#[test]
#[ignore = "needs Intel PT"]
fn attaching_traces_old_and_new_threads_until_ctrl_c() {
    let scratch = Scratch::new();
    fs::copy(SERVER.path(), scratch.path("server")).unwrap();
    let mut server = Server::start(&mut scratch.command("./server"));
    // The running program is copied, not whatever has its name now.
    fs::remove_file(scratch.path("server")).unwrap();
    fs::copy(CALLS.path(), scratch.path("server")).unwrap();
    server.request();
    server.request_while_attached(&scratch);
    scratch.assert_calls(&[("in_old_thread", 100), ("in_new_thread", 70), ("old_thread", 0)]);
    // The old threads were waiting in the C library, below a frame that only a return shows.
    let stacks = scratch.ptprof(&["report", "--folded"]).success().stdout;
    assert!(stacks.contains("old_thread;in_old_thread "), "{stacks}");
    server.request();
    server.stop();
}

#[test]
#[ignore = "needs Intel PT"]
fn attaching_ends_after_the_duration() {
    let scratch = Scratch::new();
    let mut server = Server::start(&mut scratch.command(SERVER.path()));
    let pid = server.pid().to_string();
    scratch.ptprof(&["record", "--pid", &pid, "--duration", "0.2"]).success();
    assert!(scratch.path(FILE).exists());
    server.request();
    server.stop();
    scratch.ptprof(&["record", "--pid", &pid]).fails(125, "there is no process");
}

#[test]
#[ignore = "needs Intel PT"]
fn patched_and_generated_code_and_the_vdso_are_copied() {
    for mode in ["patched", "sealed", "jitdump"] {
        let scratch = record(&[&GENERATOR.path(), mode]);
        scratch.assert_calls(&[("first", 10), ("second", 20)]);
        assert_eq!(scratch.calls().get("jitted").copied(), (mode == "jitdump").then_some(30));
    }
}

#[test]
#[ignore = "needs Intel PT"]
fn code_that_cannot_be_seen_is_a_gap() {
    let scratch = record(&[&GENERATOR.path(), "unseen"]);
    scratch.ptprof(&["report", "--strict"]).status(1);
}

#[test]
#[ignore = "needs Intel PT"]
fn a_child_that_outlives_the_program_is_recorded() {
    let script = format!("{} & exit 3", CALLS.path());
    let scratch = Scratch::new();
    scratch.ptprof(&["record", "sh", "-c", &script]).status(3);
    scratch.assert_calls(DEFAULT_CALLS);
}

#[test]
#[ignore = "needs Intel PT, and a user who is not root"]
fn the_lock_limit_is_explained_in_the_same_words_everywhere() {
    let scratch = Scratch::new();
    let fix = "run `sudo sysctl kernel.perf_event_mlock_kb=";
    let limited = |arguments: &[&str]| {
        scratch.run("sh", &[&["-c", "ulimit -l 0; exec \"$@\"", "sh", PTPROF], arguments].concat())
    };
    limited(&["record", "--buffer-size=64M", "true"]).fails(125, fix);
    assert!(limited(&["doctor"]).success().stdout.contains(fix));
    limited(&["record", "--backend=hardware", &CALLS.path()]).success();
    scratch.assert_calls(DEFAULT_CALLS);
}
