//! The commands that answer questions, on programs whose answers are known by construction.

mod annotate;
mod diff;
mod formats;
mod run;
mod summary;
mod trace;

use serde_json::Value;

use crate::support::{Run, Scratch, testdata};

/// Builds a test program and records it as `ptprof.data`.
fn recorded(source: &str, arguments: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile(source, &[]);
    scratch.ptprof(&[&["record", &program], arguments].concat());
    scratch
}

/// A recording with a gap wherever the program's own code ran.
fn recorded_with_gaps() -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile("fast_path.c", &["-Wl,--build-id"]);
    scratch.ptprof(&["record", "--no-embed", &program]).success();
    std::fs::remove_file(program).unwrap();
    scratch
}

/// The output of a command, given as words between spaces, that has to succeed.
#[track_caller]
fn output(scratch: &Scratch, command: &str) -> String {
    command_run(scratch, command).success().stdout
}

fn command_run(scratch: &Scratch, command: &str) -> Run {
    scratch.ptprof(&command.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn json(scratch: &Scratch, command: &str) -> Value {
    serde_json::from_str(&output(scratch, command)).unwrap()
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not in {list}"))
}

fn source_of(program: &str) -> String {
    std::fs::read_to_string(testdata("programs").join(program)).unwrap()
}

/// The number of the line that has this comment.
fn line_of(source: &str, comment: &str) -> usize {
    source.lines().position(|line| line.contains(&format!("// {comment}"))).unwrap() + 1
}

/// Each line with single spaces between its words.
fn squeezed(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

const EVERY_VIEW: [&str; 11] = [
    "report",
    "report --json",
    "report --folded",
    "report --flamegraph -o -",
    "report --perfetto --max-calls 300 -o -",
    "report --lcov -o -",
    "annotate spin",
    "trace --blocks --within spin",
    "trace --basic-blocks --ids --from 1000 --to 300000",
    "trace --instructions --last 1000",
    "trace --calls",
];

#[test]
fn no_view_depends_on_the_number_of_jobs() {
    let scratch = recorded("deep_and_wide.c", &["3000", "3", "60000"]);
    for view in EVERY_VIEW {
        let bytes = |jobs: &str| {
            let mut command = scratch.command(crate::support::PTPROF);
            let output = command.args(view.split(' ')).args(["--jobs", jobs]).output().unwrap();
            assert!(output.status.success() && output.stdout.len() > 100, "{view}: {output:?}");
            output.stdout
        };
        assert!(bytes("1") == bytes("3"), "{view}");
    }
}

#[test]
fn every_view_marks_gaps_and_strict_fails_on_them() {
    let scratch = recorded_with_gaps();
    for (view, mark) in [
        ("report", "Incomplete: "),
        ("report --json", "\"is_complete\": false"),
        ("report --folded", "[incomplete trace];"),
        ("report --flamegraph -o -", "Incomplete: "),
        ("report --perfetto -o -", "gap: "),
        ("annotate __libc_start_main", "Incomplete: "),
        ("trace", "# gap at clock "),
        ("trace --calls", "# gap at clock "),
        ("diff ptprof.data ptprof.data", "New is incomplete: "),
    ] {
        let run = command_run(&scratch, view).success();
        assert!(run.stdout.contains(mark), "{view}");
        assert!(run.stderr.contains("warning: the trace is incomplete"), "{view}");
        command_run(&scratch, &format!("{view} --strict")).fails(1, "the trace is incomplete");
    }
    command_run(&scratch, "diff ptprof.data ptprof.data --fail-above 50").status(3);
}

#[test]
fn names_stay_text() {
    let scratch = recorded("odd_names.c", &[]);
    for view in ["report", "report --folded", "trace --calls", "annotate main", "annotate red"] {
        let text = output(&scratch, view);
        assert!(text.contains("red\u{fffd}[31m") && !text.contains('\x1b'), "{view}");
    }
    let svg = output(&scratch, "report --flamegraph -o -");
    assert!(svg.contains("&lt;script&gt;&amp;x&lt;/script&gt; (") && !svg.contains("<script>&x"));
    assert!(svg.contains("a:b,_12 ("));
    assert!(output(&scratch, "report --lcov -o -").contains("\nFNDA:1,a;b; 12\n"));
}

#[test]
fn a_report_never_replaces_its_recording() {
    let scratch = recorded("fast_path.c", &[]);
    for view in ["report --folded", "trace"] {
        command_run(&scratch, &format!("{view} -o ./ptprof.data")).fails(1, "is the recording");
    }
}
