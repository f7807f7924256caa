//! `ptprof diff`, across builds in other folders and with shifted lines.

use serde_json::Value;

use super::{command_run, json, line_of, named, output, source_of, squeezed};
use crate::support::Scratch;

/// Builds `source` in a folder of its own, and records it as `NAME.data`.
fn build(scratch: &Scratch, name: &str, source: &str, flags: &[&str]) {
    std::fs::create_dir(scratch.path(name)).unwrap();
    let (file, program) = (format!("{name}/main.c"), format!("{name}/{name}"));
    std::fs::write(scratch.path(&file), source).unwrap();
    scratch.run("cc", &[&["-O2", &file, "-o", &program], flags].concat()).success();
    output(scratch, &format!("record -o {name}.data {program}"));
}

/// The test program with lines added above everything, and inside a function.
fn shifted() -> String {
    format!("\n\n\n{}", source_of("fast_path.c").replace("// Lines may", "\n\n// Lines may"))
}

fn compare(old: &[&str], new_source: &str, new: &[&str]) -> (Scratch, Value) {
    let scratch = Scratch::new();
    build(&scratch, "old", &source_of("fast_path.c"), old);
    build(&scratch, "new", new_source, new);
    let diff = json(&scratch, "diff old.data new.data --json --within main");
    (scratch, diff)
}

/// Asserts that the first branch is on this line, and explains the change to within a tenth.
#[track_caller]
fn assert_cause(diff: &Value, line: Option<usize>) {
    let (cause, change) = (&diff["branches"][0], diff["change"].as_f64().unwrap());
    assert_eq!(cause["line"].as_u64(), line.map(|line| line as u64), "{diff:#}");
    assert!((cause["cost"].as_f64().unwrap() / change - 1.0).abs() < 0.1, "{diff:#}");
}

#[test]
fn the_inlined_branch_behind_a_regression_comes_first() {
    let (scratch, diff) = compare(&["-g"], &shifted(), &["-g", "-DLIMIT=70"]);
    let line = line_of(&shifted(), "the branch");
    assert_cause(&diff, Some(line));
    // The loop in `compute` runs three times as often, but it has not changed.
    let [cause] = &diff["branches"].as_array().unwrap()[..] else { panic!("{diff:#}") };
    assert!(cause["inlined"] == "look_up" && cause["cost"] == diff["change"], "{diff:#}");
    assert!(cause["went"]["old"] == 2_000 && cause["went"]["new"] == 6_000, "{diff:#}");
    assert_eq!(named(&diff["functions"], "compute")["calls"]["new"], 6_000);
    let changes =
        diff["functions"].as_array().unwrap().iter().map(|it| it["change"].as_i64().unwrap());
    assert_eq!(diff["change"], changes.sum::<i64>());

    let text = squeezed(&output(&scratch, "diff old.data new.data"));
    let first = &text[text.iter().position(|line| line.starts_with("Cost ")).unwrap() + 1];
    assert!(
        first.contains(" 10.0% -> 30.0% ") && first.ends_with(&format!("main.c:{line}")),
        "{first}"
    );

    command_run(&scratch, "diff old.data new.data --fail-above 5").fails(3, "more than 5%");
    output(&scratch, "diff old.data new.data --fail-above 500");
    output(&scratch, "diff new.data old.data --fail-above 0");
}

#[test]
fn a_branch_is_matched_when_the_compiler_turns_it_round() {
    let turned = shifted().replace("if (key < LIMIT)", "if (__builtin_expect(key < LIMIT, 0))");
    let (_, diff) = compare(&["-g"], &turned, &["-g", "-DLIMIT=70"]);
    assert_cause(&diff, Some(line_of(&turned, "the branch")));
    assert_eq!(diff["branches"][0]["went"]["old"], 2_000, "{diff:#}");
}

#[test]
fn a_branch_is_matched_when_its_function_is_no_longer_inlined() {
    let outlined = shifted().replace("inline __attribute__((always_inline))", "ALONE");
    let (_, diff) = compare(&["-g"], &outlined, &["-g", "-DLIMIT=10"]);
    assert_cause(&diff, Some(line_of(&outlined, "the branch")));
}

#[test]
fn a_branch_is_matched_without_debug_information() {
    assert_cause(&compare(&[], &shifted(), &["-DLIMIT=70"]).1, None);
}

#[test]
fn a_loop_that_runs_longer_is_the_cause() {
    let longer = shifted().replace("rounds = 40", "rounds = 100");
    assert_cause(&compare(&["-g"], &longer, &["-g"]).1, Some(line_of(&longer, "the inner loop")));
}

#[test]
fn a_branch_that_now_always_goes_the_other_way_is_the_cause() {
    let flipped =
        shifted().replace("40, never;", "40, never = 1;").replace("sink = 0;", "compute(0);");
    assert_cause(&compare(&["-g"], &flipped, &["-g"]).1, Some(line_of(&flipped, "never true")));
}

#[test]
fn a_new_branch_is_the_cause() {
    let added = shifted().replace("// Lines may", "if (request % 3 == 0) compute(1); // added\n//");
    let (_, diff) = compare(&["-g"], &added, &["-g"]);
    assert_cause(&diff, Some(line_of(&added, "added")));
    assert_eq!(diff["branches"][0]["status"], "new");
}

#[test]
fn a_new_branch_is_the_cause_in_a_function_that_used_to_be_inlined() {
    let added = shifted().replace("inline __attribute__((always_inline))", "ALONE");
    let added = added
        .replace("    if (key < LIMIT)", "if (key & 1) compute(1); // added\nif (key < LIMIT)");
    assert_cause(&compare(&["-g"], &added, &["-g"]).1, Some(line_of(&added, "added")));
}

#[test]
fn rust_functions_match_although_their_hashes_differ() {
    const SOURCE: &str = "
        #[inline(never)] fn work<T: Into<u64>>(n: T) -> u64 {
            (0..n.into()).map(std::hint::black_box).sum()
        }
        fn main() { std::hint::black_box(work(std::hint::black_box(1000u32))); }";
    let scratch = Scratch::new();
    for (name, rounds) in [("old", "1000"), ("new", "9000")] {
        std::fs::write(scratch.path("job.rs"), SOURCE.replace("1000", rounds)).unwrap();
        scratch.run("rustc", &["-O", "-g", &format!("-Cmetadata={name}"), "job.rs"]).success();
        output(&scratch, &format!("record -o {name}.data ./job"));
    }
    let diff = json(&scratch, "diff old.data new.data --json --within job::work");
    let [work] = &diff["functions"].as_array().unwrap()[..] else { panic!("{diff:#}") };
    assert!(work["calls"]["old"] == 1 && work["calls"]["new"] == 1, "{diff:#}");
    assert_eq!(diff["branches"][0]["status"], "changed", "{diff:#}");
}
