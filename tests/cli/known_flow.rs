//! The whole Callgrind profile of a program that is small enough to count by eye, from a new
//! recording and from those that earlier versions wrote.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ptprof_decoder::{FORMAT_VERSION, OpenOptions, Recording};

use crate::callgrind_file::{CallgrindFile, Place};
use crate::support::{FREESTANDING, Scratch, stored_recordings, testdata};

#[test]
fn a_new_recording_gives_the_known_profile() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("known_flow.S", FREESTANDING)]);
    check(&scratch.path("ptprof.data"));
}

#[test]
fn every_stored_recording_still_gives_it() {
    let mut kinds = Vec::new();
    for path in stored_recordings() {
        let has_time = check(&path).events.len() == 5;
        let recording = Recording::open(&path, &OpenOptions::default()).unwrap();
        let kind = format!("v{}-{}", recording.info().format_version, recording.info().backend);
        assert_eq!(path.file_stem().unwrap(), kind.as_str());
        assert_eq!(has_time, kind.ends_with("hardware"));
        kinds.push(kind);
    }
    for version in 1..=FORMAT_VERSION {
        for backend in ["hardware", "imported", "software"] {
            let kind = format!("v{version}-{backend}");
            assert!(kinds.contains(&kind), "add testdata/recordings/{kind}.data");
        }
    }
}

fn check(recording: &Path) -> CallgrindFile {
    let (scratch, recording) = (Scratch::new(), recording.to_str().unwrap());
    scratch.ptprof(&["report", "--callgrind", "--strict", "-o", "profile", recording]).success();
    let file = CallgrindFile::read(&scratch.path("profile"));
    check_costs(&file);
    check_calls(&file);
    check_jumps(&file);
    file
}

/// The function, and the name in brackets on that line of `known_flow.S`.
fn label(place: &Place) -> String {
    assert!(place.file.ends_with("/known_flow.S") && place.object.ends_with("/known_flow"));
    let source = fs::read_to_string(testdata("programs/known_flow.S")).unwrap();
    let line = source.lines().nth(place.line as usize - 1).unwrap();
    format!("{} {}", place.function, &line[line.find('[').unwrap()..])
}

/// Each line costs what its comment says.
fn check_costs(file: &CallgrindFile) {
    let source = fs::read_to_string(testdata("programs/known_flow.S")).unwrap();
    let commented = (1..).zip(source.lines()).filter_map(|(number, line)| {
        Some((number, line.split_once(" // ")?.1.split(' ').next()?.parse().ok()?))
    });
    assert_eq!(file.instructions_by(|place| place.line), commented.collect());

    let by_function = [
        ("_start", 27),
        ("count_down", 64),
        ("leaf", 12),
        ("recurse", 5),
        ("recurse'2", 14),
        ("tail", 2),
    ];
    let by_function = by_function.map(|(name, cost)| (name.to_owned(), cost));
    assert_eq!(file.instructions_by(|place| place.function.clone()), by_function.into());
    assert_eq!(file.events[..4], ["Ir", "Bc", "Bct", "Bi"]);
    assert_eq!(file.totals[..4], [124, 28, 8, 4]);
    assert_eq!(file.summary, file.totals);
}

fn check_calls(file: &CallgrindFile) {
    let calls = file.calls.iter().map(|call| {
        let (from, to) = (label(&call.from), &call.to.function);
        format!("{from} -> {to} x{} {:?}", call.count, &call.inclusive[..4])
    });
    let expected = [
        "_start [round] -> count_down x4 [64, 20, 4, 0]",
        "_start [indirect] -> leaf x4 [8, 0, 0, 0]",
        "_start [first] -> recurse x1 [21, 4, 1, 0]",
        "_start [to tail] -> tail x1 [4, 0, 0, 0]",
        "tail [tail call] -> leaf x1 [2, 0, 0, 0]",
        "recurse [deeper] -> recurse'2 x1 [16, 3, 1, 0]",
        // These lie inside the call above, from the same site, and are not counted again.
        "recurse'2 [deeper] -> recurse'2 x2 [0, 0, 0, 0]",
        "recurse'2 [bottom] -> leaf x1 [2, 0, 0, 0]",
    ];
    assert_eq!(calls.collect::<BTreeSet<_>>(), expected.map(String::from).into());

    for call in &file.calls {
        let callee = file.costs.iter().filter(|(place, _)| place.function == call.to.function);
        let entry = callee.map(|(place, _)| (place.address, place.line)).min();
        assert_eq!(Some((call.to.address, call.to.line)), entry);
    }
}

fn check_jumps(file: &CallgrindFile) {
    let jumps = file.jumps.iter().map(|jump| {
        format!("{} -> {} {}/{:?}", label(&jump.from), label(&jump.to), jump.taken, jump.executed)
    });
    let expected = [
        "_start [again] -> _start [round] 3/Some(4)",
        "count_down [zero] -> count_down [done] 4/Some(20)",
        "count_down [back] -> count_down [top] 16/None",
        "recurse'2 [deepest] -> recurse'2 [bottom] 1/Some(3)",
    ];
    assert_eq!(jumps.collect::<BTreeSet<_>>(), expected.map(String::from).into());
}
