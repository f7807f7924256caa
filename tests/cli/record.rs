//! `ptprof record`, on whichever backend this machine has: statuses, signals and the file.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use ptprof_decoder::{OpenOptions, Recording};

use crate::callgrind_file::{CallgrindFile, tally};
use crate::support::{PTPROF, Run, Scratch, send_signal, wait_until};

fn open(scratch: &Scratch, name: impl AsRef<std::path::Path>) -> Recording {
    Recording::open(&scratch.path(name), &OpenOptions::default()).unwrap()
}

fn trace_size(recording: &Recording) -> u64 {
    recording.streams().iter().flat_map(|stream| &stream.buffers).map(|buffer| buffer.length).sum()
}

/// A recording of `counted_calls` that ended early is marked so, and right as far as it goes.
fn assert_reports_up_to_the_cut(scratch: &Scratch) {
    let report = scratch.ptprof(&["report", "--callgrind", "-o", "profile"]).success();
    assert!(report.stderr.contains("incomplete"), "{}", report.stderr);
    let profile = CallgrindFile::read(&scratch.path("profile"));
    let calls = tally(profile.calls.iter().map(|call| (call.to.function.as_str(), call.count)));
    assert!(calls["outer"] > 100_000 && calls["inner"].abs_diff(3 * calls["outer"]) <= 3);
}

/// Records a shell script in a process group of its own, and waits for its first line.
fn start_script(scratch: &Scratch, script: &str) -> Child {
    // A shell starts background jobs, and so perhaps these tests, with SIGINT ignored.
    let mut command = scratch.command("env");
    command.args(["--default-signal=INT", PTPROF, "record", "sh", "-c", script]).process_group(0);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[test]
fn the_program_keeps_its_streams_and_its_status() {
    let scratch = Scratch::new();
    let run = scratch.ptprof(&["record", "sh", "-c", "echo out; echo err >&2; exit 7"]).status(7);
    assert_eq!(run.stdout, "out\n");
    let messages = Vec::from_iter(run.stderr.lines());
    assert_eq!(messages.len(), 3, "{messages:?}");
    assert_eq!(messages[0], "err");
    assert!(messages[1].starts_with("ptprof: recorded "), "{messages:?}");
    scratch.ptprof(&["record", "sh", "-c", "kill -ABRT $$"]).status(128 + 6);
}

#[test]
fn the_program_inherits_signals_and_descriptors_as_if_started_directly() {
    let scratch = Scratch::new();
    let probe = "grep '^Sig[IB]' /proc/self/status; exec ls /proc/self/fd";
    for setup in ["", "trap '' PIPE USR1 XFSZ; exec 0<&- 7</dev/null;"] {
        let run = |prefix| {
            let script = format!("{setup} exec {prefix} sh -c \"$1\"");
            scratch.run("sh", &["-c", &script, PTPROF, probe]).success().stdout
        };
        assert_eq!(run("\"$0\" record"), run(""));
    }
}

#[test]
fn the_file_is_private_and_the_previous_one_is_kept() {
    let scratch = Scratch::new();
    fs::write(scratch.path("ptprof.data"), "previous").unwrap();
    scratch.ptprof(&["record", "true"]).success();
    assert_eq!(fs::read(scratch.path("ptprof.data.old")).unwrap(), b"previous");
    assert_eq!(scratch.path("ptprof.data").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(open(&scratch, "ptprof.data").info().incomplete, None);
}

#[test]
fn a_failure_to_start_leaves_the_previous_recording_alone() {
    let scratch = Scratch::new();
    fs::write(scratch.path("ptprof.data"), "previous").unwrap();
    scratch.ptprof(&["record", "nonesuch"]).fails(127, "cannot find the program \"nonesuch\"");
    scratch.ptprof(&["record", "./ptprof.data"]).fails(126, "Permission denied");
    scratch.ptprof(&["record", "--backend=software", "--cycles", "true"]).fails(125, "--cycles");
    scratch.ptprof(&["record", "--backend=software", "--pid", "1"]).fails(125, "--pid");
    assert_eq!(fs::read(scratch.path("ptprof.data")).unwrap(), b"previous");
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 1);
}

#[test]
fn a_missing_interpreter_is_not_taken_for_a_missing_program() {
    let scratch = Scratch::new();
    fs::write(scratch.path("script"), "#!/bin/sh\r\n").unwrap();
    fs::set_permissions(scratch.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
    scratch.ptprof(&["record", "./script"]).fails(127, "its interpreter");
}

#[test]
fn an_output_that_is_no_file_is_refused_before_the_program_runs() {
    let scratch = Scratch::new();
    scratch.run("mkfifo", &["fifo"]).success();
    let cases = [
        ("-", "give -o a file"),
        ("fifo", "not a regular file"),
        ("new/", "not a regular file"),
        ("no/x", "cannot write \"no/x\": No such file"),
    ];
    for (output, words) in cases {
        scratch.ptprof(&["record", "-o", output, "touch", "ran"]).fails(125, words);
    }
    assert!(scratch.path("fifo").metadata().unwrap().file_type().is_fifo());
    assert!(!scratch.path("ran").exists());
}

#[test]
fn paths_and_arguments_may_be_any_bytes() {
    let scratch = Scratch::new();
    let [program, output, argument] =
        [&b"./a \xe9"[..], b"b \xff.data", b"\xfe"].map(OsStr::from_bytes);
    fs::rename(scratch.compile("counted_calls.c", &[]), scratch.path(program)).unwrap();
    Run::of(scratch.command(PTPROF).args(["record", "-o"]).args([output, program, argument]))
        .success();
    assert_eq!(open(&scratch, output).info().command, [program, argument]);
}

#[test]
fn objects_are_embedded_unless_they_can_be_found_by_build_id() {
    let scratch = Scratch::new();
    let outlives_its_file = |build_id: &str, options: &[&str]| {
        let program = scratch.compile("counted_calls.c", &[build_id]);
        scratch.ptprof(&[&["record"], options, &[&program]].concat()).success();
        let content = fs::read(&program).unwrap();
        fs::remove_file(&program).unwrap();
        let recording = open(&scratch, "ptprof.data");
        let object = recording.objects().iter().find(|it| it.path.ends_with("counted_calls"));
        object.unwrap().file().is_ok_and(|file| file == content)
    };
    assert!(outlives_its_file("-Wl,--build-id", &[]));
    assert!(!outlives_its_file("-Wl,--build-id", &["--no-embed"]));
    assert!(outlives_its_file("-Wl,--build-id=none", &["--no-embed"]));
}

#[test]
fn tracing_stops_at_the_size_limit_and_the_program_runs_on() {
    let scratch = Scratch::new();
    let script = format!("{} 3000000; exit 9", scratch.compile("counted_calls.c", &[]));
    let run = scratch.ptprof(&["record", "--no-embed", "--max-size", "2M", "sh", "-c", &script]);
    assert!(run.status(9).stderr.contains("incomplete: the recording reached --max-size"));
    assert!(scratch.path("ptprof.data").metadata().unwrap().len() <= 2 << 20);
    let recording = open(&scratch, "ptprof.data");
    assert!(recording.info().incomplete.as_ref().unwrap().contains("--max-size"));
    assert!(trace_size(&recording) > 1 << 20);
}

#[test]
fn a_write_error_is_an_error_and_leaves_a_usable_file() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    let shim = scratch.compile("full_disk.c", &["-shared", "-fPIC"]);
    let mut command = scratch.command(PTPROF);
    command.args(["record", "--no-embed", &program, "3000000"]).env("LD_PRELOAD", shim);
    assert!(Run::of(&mut command).status(125).stderr.contains("No space left on device"));
    assert_reports_up_to_the_cut(&scratch);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn tracing_stops_before_the_disk_is_full() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    let script = "mkdir disk && mount -t tmpfs -o size=8M none disk &&
                  \"$0\" record -o disk/file \"$1\" 3000000 && cp disk/file ptprof.data";
    let run = scratch.run("unshare", &["--mount", "sh", "-c", script, PTPROF, &program]).success();
    assert!(run.stderr.contains("incomplete: the disk is nearly full"), "{}", run.stderr);
    assert!((7 << 20..15 << 19).contains(&scratch.path("ptprof.data").metadata().unwrap().len()));
    assert!(trace_size(&open(&scratch, "ptprof.data")) > 1 << 20);
}

#[test]
fn a_killed_recorder_leaves_a_usable_file() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    let mut recorder = start_script(&scratch, &format!("{program} 3000000; echo; sleep 60"));
    wait_until("trace is written", || {
        scratch.path("ptprof.data").metadata().is_ok_and(|file| file.len() > 8 << 20)
    });
    send_signal("KILL", -i64::from(recorder.id()));
    recorder.wait().unwrap();
    assert_reports_up_to_the_cut(&scratch);
}

#[test]
fn a_signal_ends_the_program_and_finishes_the_recording() {
    // Ctrl-C reaches the process group; `kill` and `timeout` may reach ptprof alone.
    for (signal, number, sign) in [("INT", 2, -1), ("TERM", 15, 1)] {
        let scratch = Scratch::new();
        let mut recorder = start_script(&scratch, "echo; exec sleep 60");
        send_signal(signal, sign * i64::from(recorder.id()));
        assert_eq!(recorder.wait().unwrap().code(), Some(128 + number));
        assert_eq!(open(&scratch, "ptprof.data").info().incomplete, None);
    }
}

#[test]
fn doctor_names_the_backend_that_record_takes() {
    let scratch = Scratch::new();
    let doctor = scratch.ptprof(&["doctor"]).success().stdout;
    let record = scratch.ptprof(&["record", "true"]).success().stderr;
    assert_eq!(doctor.contains("will use Intel PT"), record.contains("recorded with Intel PT"));
    if let Some(cause) = doctor.lines().next().unwrap().strip_prefix("Intel PT  no   ") {
        assert!(record.contains(cause), "{record}");
        scratch.ptprof(&["record", "--backend", "hardware", "true"]).fails(125, cause);
    }
}
