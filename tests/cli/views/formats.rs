//! Folded stacks, flame graphs, coverage and timelines.

use std::collections::{BTreeMap, BTreeSet};

use super::{command_run, json, line_of, output, recorded, source_of};
use crate::support::{Scratch, testdata};

fn stacks(scratch: &Scratch, options: &str) -> Vec<(String, u64)> {
    let folded = output(scratch, &format!("report --folded{options}"));
    let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    lines.map(|(stack, cost)| (stack.into(), cost.parse().unwrap())).collect()
}

fn names(stacks: Vec<(String, u64)>) -> Vec<String> {
    stacks.into_iter().map(|(stack, _)| stack).collect()
}

#[test]
fn stacks_have_inlined_frames_and_fold_recursion() {
    assert_eq!(
        names(stacks(&recorded("fast_path.c", &[]), " --within serve")),
        ["serve", "serve;even", "serve;look_up_[i]", "serve;look_up_[i];compute", "serve;odd"]
    );
    assert_eq!(
        names(stacks(&recorded("recursive_crash.c", &[]), " --within ping")),
        ["ping", "ping;pong", "ping;pong;ping", "ping;pong;ping;store"]
    );
}

#[test]
fn stacks_give_every_function_its_cost_in_the_summary() {
    for (program, arguments) in [
        ("recursive_crash.c", &[][..]),
        ("threads_fork_exec.c", &[]),
        ("deep_and_wide.c", &["5000", "3", "1000"]),
    ] {
        let scratch = recorded(program, arguments);
        let (mut own, mut inclusive) = (BTreeMap::new(), BTreeMap::new());
        let stacks = stacks(&scratch, "");
        for (stack, cost) in &stacks {
            let frames = || stack.split(';').filter(|frame| !frame.ends_with("_[i]"));
            *own.entry(frames().next_back().unwrap()).or_insert(0) += cost;
            for frame in frames().collect::<BTreeSet<_>>() {
                *inclusive.entry(frame).or_insert(0) += cost;
            }
        }

        let summary = json(&scratch, "report --json");
        let mut expected = BTreeMap::new();
        for function in summary["functions"].as_array().unwrap() {
            let name = function["name"].as_str().unwrap();
            *expected.entry(name).or_insert(0) += function["self_instructions"].as_u64().unwrap();
            if source_of(program).contains(&format!(" {name}(")) && own.contains_key(name) {
                assert_eq!(function["inclusive_instructions"], inclusive[name], "{name}");
            }
        }
        expected.retain(|_, cost| *cost > 0);
        assert_eq!(own, expected, "{program}");
        let total = format!("total_samples=\"{}\"", summary["instructions"]);
        assert!(output(&scratch, "report --flamegraph -o -").contains(&total), "{program}");
    }
}

#[test]
fn coverage_includes_code_that_never_ran() {
    let scratch = recorded("fast_path.c", &[]);
    let (coverage, source) = (output(&scratch, "report --lcov -o -"), source_of("fast_path.c"));
    let line = |comment| line_of(&source, comment);
    for record in [
        format!("SF:{}", testdata("programs/fast_path.c").display()),
        format!("DA:{},20000", line("the branch")),
        format!("DA:{},2000", line("the slow path")),
        format!("DA:{},0", line("never runs")),
        "FNDA:0,unused".into(),
        "FNDA:20000,look_up".into(),
        "FNDA:15000,odd".into(),
    ] {
        assert!(coverage.lines().any(|line| line == record), "{record} is not in\n{coverage}");
    }
    for (comment, counts) in [("the branch", ["18000", "2000"]), ("never true", ["0", "20000"])] {
        let prefix = format!("BRDA:{},", line(comment));
        let sides = coverage.lines().filter(|record| record.starts_with(&prefix));
        let sides: BTreeSet<_> = sides.map(|record| record.rsplit(',').next().unwrap()).collect();
        assert_eq!(sides, counts.into());
    }

    let stripped = scratch.compile("fast_path.c", &["-g0"]);
    scratch.ptprof(&["record", &stripped]).success();
    command_run(&scratch, "report --lcov").fails(1, "build with -g");
}

#[test]
#[ignore = "needs genhtml, from lcov"]
fn genhtml_reads_the_coverage() {
    let scratch = recorded("fast_path.c", &[]);
    output(&scratch, "report --lcov");
    let run = scratch.run("genhtml", &["--branch-coverage", "-o", "html", "ptprof.info"]).success();
    assert!(run.stdout.contains("(6 of 7 functions)") && run.stderr.is_empty(), "{run:?}");
}

/// Reads a timeline with Perfetto's own schema, and prints each call's caller, name and cost.
const READ_TIMELINE: &str = r#"
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
names, stacks, times = {}, {}, {}
for packet in Trace.FromString(open("ptprof.pftrace", "rb").read()).packet:
    names.update((name.iid, name.name) for name in packet.interned_data.event_names)
    if packet.HasField("track_descriptor"):
        stacks[packet.track_descriptor.uuid] = []
    if packet.HasField("track_event"):
        event = packet.track_event
        stack = stacks[event.track_uuid]
        assert packet.timestamp >= times.get(event.track_uuid, 0)
        times[event.track_uuid] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stack.append(names[event.name_iid])
            print(*stack[-2:], event.debug_annotations[1].uint_value)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            stack.pop()
        else:
            print("note:", names[event.name_iid])
assert not any(stacks.values())
"#;

#[test]
#[ignore = "needs python3 with the perfetto and protobuf packages"]
fn perfettos_schema_reads_the_timeline_and_merging_keeps_the_slow_calls() {
    let scratch = recorded("rare_slow_call.c", &[]);
    let read = |command| {
        output(&scratch, command);
        scratch.run("python3", &["-c", READ_TIMELINE]).success().stdout
    };
    let count = |calls: &str, pair| calls.lines().filter(|line| line.starts_with(pair)).count();
    let whole = read("report --perfetto");
    assert_eq!([count(&whole, "main handle "), count(&whole, "handle rebuild ")], [5000, 5]);
    assert!(!whole.contains("merged"));
    let is_software = json(&scratch, "report --json")["backend"] == "software";
    assert_eq!(whole.contains("note: time is stretched"), is_software);

    let merged = read("report --perfetto --within main --max-calls 200");
    assert!(
        count(&merged, "main handle ") < 200 && count(&merged, "handle rebuild ") == 5,
        "{merged}"
    );
    assert!(merged.contains(" calls are merged into their callers"));
}
