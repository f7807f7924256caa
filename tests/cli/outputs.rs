//! What holds for every output: it depends on the recording alone, and fails cleanly.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::support::{FREESTANDING, PTPROF, Run, Scratch, testdata, wait_until};

/// Each command that reads a recording and takes `-o`.
pub const OUTPUTS: [&str; 12] = [
    "report",
    "report --json",
    "report --callgrind",
    "report --folded",
    "report --flamegraph",
    "report --perfetto",
    "report --lcov",
    "trace --blocks --ids",
    "trace --basic-blocks",
    "trace --calls",
    "trace --instructions",
    "report --parquet",
];

/// Those of them that can go to standard output.
const STREAMS: &[&str] = OUTPUTS.split_last().unwrap().1;

fn command(scratch: &Scratch, output: &str) -> Command {
    let mut command = scratch.command(PTPROF);
    command.args(output.split(' '));
    command
}

impl Run {
    /// Asserts status 1, and that the last message names the cause.
    #[track_caller]
    fn ends_in_error(self, cause: &str) {
        let stderr = self.status(1).stderr;
        assert!(stderr.lines().last().is_some_and(|line| line.contains(cause)), "{stderr}");
    }
}

/// The bytes of a file, or of every file under a folder.
fn contents(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    if path.is_dir() {
        fs::read_dir(path).unwrap().flat_map(|entry| contents(&entry.unwrap().path())).collect()
    } else {
        [(path.to_owned(), fs::read(path).unwrap())].into()
    }
}

/// Writes one output of `ptprof.data` to a path named after it, and gives its bytes.
fn write(scratch: &Scratch, output: &str, options: &[&str]) -> BTreeMap<PathBuf, Vec<u8>> {
    Run::of(command(scratch, output).args(["--strict", "-o", output]).args(options)).success();
    contents(&scratch.path(output))
}

#[test]
fn no_output_depends_on_the_number_of_jobs() {
    let scratch = Scratch::new();
    let [library, threads, calls] = ["library_work.c", "threads_fork_exec.c", "counted_calls.c"]
        .map(|source| scratch.compile(source, &[]));
    // Work is shared out by the megabyte of trace, and this makes about three.
    scratch.record(&["sh", "-c", &format!("{library} & {threads} & {calls} 250000; wait")]);
    for output in STREAMS {
        // Some run to hundreds of megabytes.
        let checksum = |jobs| {
            let script = format!("\"$0\" {output} --strict --jobs {jobs} -o - | cksum");
            scratch.run("bash", &["-o", "pipefail", "-c", &script, PTPROF]).success().stdout
        };
        assert_eq!(checksum(1), checksum(3), "{output}");
    }
    let tables = ["1", "2", "7"].map(|jobs| write(&scratch, "report --parquet", &["--jobs", jobs]));
    assert!(tables[0] == tables[1] && tables[0] == tables[2]);
}

#[test]
fn no_output_changes_when_the_program_is_rebuilt_or_deleted() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    scratch.record(&[&program]);
    let expected = OUTPUTS.map(|output| write(&scratch, output, &[]));
    let check = |when| {
        for (output, expected) in OUTPUTS.iter().zip(&expected) {
            assert!(write(&scratch, output, &[]) == *expected, "{output}, {when}");
        }
    };
    scratch.compile("counted_calls.c", &["-O0"]);
    check("rebuilt");
    fs::remove_file(program).unwrap();
    check("deleted");
}

#[test]
fn a_file_that_is_no_recording_is_named_with_what_to_do() {
    let scratch = Scratch::new();
    fs::write(scratch.path("empty"), "").unwrap();
    fs::write(scratch.path("text"), "# callgrind format\n".repeat(20)).unwrap();
    fs::create_dir(scratch.path("folder")).unwrap();
    let others = ["annotate main", "trace --packets", "diff missing"];
    for output in OUTPUTS.iter().chain(&others) {
        let run = Run::of(command(&scratch, output).arg("missing"));
        run.fails(1, "missing: no such file; make a recording with `ptprof record");
    }
    for file in ["empty", "text", "folder", PTPROF] {
        let words = format!("{file}: not a recording; make one with `ptprof record`");
        scratch.ptprof(&["report", "--callgrind", file]).fails(1, &words);
    }
    scratch.ptprof(&["report"]).fails(1, "ptprof.data: no such file");
    scratch.ptprof(&["run", "nonesuch"]).fails(127, "cannot find the program \"nonesuch\"");
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 3);
}

#[test]
#[ignore = "needs perf"]
fn a_perf_file_without_a_trace_is_refused() {
    let scratch = Scratch::new();
    scratch.run("perf", &["record", "-N", "-e", "dummy:u", "-o", "perf.data", "true"]).success();
    scratch.ptprof(&["report", "perf.data"]).fails(1, "holds no Intel PT trace; record with");
}

#[test]
fn a_write_error_is_an_error_and_a_closed_pipe_is_not() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("counted_calls.c", &[])]);
    let to_stdout = STREAMS.iter().map(|output| format!("{output} -o -"));
    let others = [
        "annotate outer",
        "trace --packets",
        "diff ptprof.data ptprof.data",
        "doctor",
        "man",
        "completions bash",
    ];
    for output in to_stdout.chain(others.map(String::from)) {
        let full = File::create("/dev/full").unwrap();
        Run::of(command(&scratch, &output).stdout(full)).ends_in_error("No space left on device");

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let run = Run::of(command(&scratch, &output).stdout(Stdio::from(writer)));
        assert!(!run.success().stderr.contains("pipe"), "{output}");
    }
}

#[test]
fn a_report_that_fails_leaves_the_previous_one_whole() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("counted_calls.c", &[])]);
    for output in OUTPUTS {
        write(&scratch, output, &[]);
    }
    scratch.record(&["ls"]);
    let before = contents(&scratch.path(""));
    for output in OUTPUTS {
        // No file may pass 512 bytes.
        let script = format!("trap '' XFSZ; ulimit -f 1; exec \"$0\" {output} -o '{output}'");
        scratch.run("sh", &["-c", &script, PTPROF]).ends_in_error("File too large");
        assert!(contents(&scratch.path("")) == before, "{output}");
    }
}

#[test]
fn a_report_that_strict_refuses_leaves_the_previous_one_whole() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("counted_calls.c", &[])]);
    for output in OUTPUTS {
        write(&scratch, output, &[]);
    }
    let recording = File::options().write(true).open(scratch.path("ptprof.data")).unwrap();
    recording.set_len(recording.metadata().unwrap().len() - 1000).unwrap();
    let before = contents(&scratch.path(""));
    for output in OUTPUTS {
        Run::of(command(&scratch, output).args(["--strict", "-o", output]))
            .ends_in_error("the trace is incomplete");
        assert!(contents(&scratch.path("")) == before, "{output}");
    }
}

#[test]
fn a_fifo_or_a_device_in_place_of_the_program_is_a_gap_in_every_output() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &["-Wl,--build-id"]);
    scratch.record(&["--no-embed", &program]);
    for replace in [&["mkfifo"][..], &["ln", "-s", "/dev/zero"]] {
        fs::remove_file(&program).unwrap();
        Run::of(scratch.command(replace[0]).args(&replace[1..]).arg(&program)).success();
        for output in OUTPUTS {
            let mut command = scratch.command("timeout");
            command.args(["60", PTPROF]).args(output.split(' ')).args(["--strict", "-o", output]);
            Run::of(&mut command).ends_in_error("counted_calls not found");
        }
    }
}

#[test]
fn a_function_may_be_named_by_any_bytes() {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    let [name, renaming] = [&b"caf\xe9"[..], b"outer=caf\xe9"].map(OsStr::from_bytes);
    Run::of(scratch.command("objcopy").arg("--redefine-sym").arg(renaming).arg(&program)).success();
    scratch.record(&[&program]);
    for reader in ["annotate", "report --within"] {
        let text = Run::of(command(&scratch, reader).arg(name)).success().stdout;
        assert!(text.contains("caf\u{fffd}") && text.contains("1,000"), "{text}");
    }
}

#[test]
fn a_report_that_is_killed_leaves_nothing_behind() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("counted_calls.c", &[]), "1000000"]);
    fs::write(scratch.path("out"), "previous").unwrap();
    let before = contents(&scratch.path(""));
    let mut report = command(&scratch, "trace --instructions -o out").spawn().unwrap();
    let counters = format!("/proc/{}/io", report.id());
    wait_until("it writes", || !fs::read_to_string(&counters).unwrap().contains("wchar: 0\n"));
    report.kill().unwrap();
    assert_eq!(report.wait().unwrap().code(), None);
    assert!(contents(&scratch.path("")) == before);
}

#[test]
fn a_report_never_replaces_its_own_recording() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("known_flow.S", FREESTANDING)]);
    std::os::unix::fs::symlink("ptprof.data", scratch.path("link")).unwrap();
    let before = contents(&scratch.path(""));
    for (output, path) in OUTPUTS.iter().zip(["ptprof.data", "link"].iter().cycle()) {
        Run::of(command(&scratch, output).args(["-o", path])).fails(1, path);
        assert!(contents(&scratch.path("")) == before, "{output}");
    }
}

#[test]
fn paths_and_arguments_of_any_bytes_reach_every_output() {
    let scratch = Scratch::new();
    let [source, program, recording, report, argument] = [
        &b"caf\xc3\xa9 \xe9 \\x41.c"[..],
        b"./pro gram \xff",
        b"\xc3\xa9 \xfe.data",
        b"out \xfd",
        b"1\n\xfc",
    ]
    .map(OsStr::from_bytes);
    // Latin-1, with CRLF.
    let text = fs::read_to_string(testdata("programs/counted_calls.c")).unwrap();
    let text = text.replace("inner();", "inner(); // caf\u{e9}").replace('\n', "\r\n");
    fs::write(scratch.path(source), Vec::from_iter(text.chars().map(|it| it as u8))).unwrap();
    Run::of(scratch.command("cc").args(["-g", "-o"]).args([program, source])).success();
    Run::of(command(&scratch, "record -o").args([recording, program, argument])).success();

    for output in OUTPUTS {
        let _ = fs::remove_file(scratch.path(report));
        Run::of(command(&scratch, output).arg(recording).args(["--strict", "-o"]).arg(report))
            .success();
        assert!(
            contents(&scratch.path(report)).values().all(|bytes| !bytes.is_empty()),
            "{output}"
        );
    }
    let callgrind = Run::of(command(&scratch, "report --callgrind -o -").arg(recording)).success();
    let header = callgrind.stdout.lines().skip_while(|line| !line.starts_with("cmd: "));
    assert_eq!(header.clone().nth(1), Some("part: 1"));
    assert!(callgrind.stdout.contains("/pro gram "));
    // The tools that read these two open the source.
    for output in ["report --callgrind -o -", "report --lcov -o -"] {
        let text = command(&scratch, output).arg(recording).output().unwrap().stdout;
        let mut lines = text.split(|&byte| byte == b'\n');
        assert!(lines.any(|line| line.ends_with(source.as_bytes())), "{output}");
    }
    let annotated = Run::of(command(&scratch, "annotate outer").arg(recording)).success().stdout;
    assert!(annotated.contains("inner(); // caf") && !annotated.contains('\r'), "{annotated}");
}
