//! `ptprof annotate`.

use super::{command_run, output, recorded, source_of, squeezed};
use crate::support::Scratch;

#[test]
fn lines_branches_and_targets_have_their_known_counts() {
    let scratch = recorded("fast_path.c", &[]);
    let lines = squeezed(&output(&scratch, "annotate serve"));
    let has =
        |start: &str, end: &str| lines.iter().any(|it| it.starts_with(start) && it.ends_with(end));
    assert!(has("20,000 calls; self ", ""), "{lines:#?}");
    assert!(has("20,000 > inlined look_up fast_path.c:", "// the branch"), "{lines:#?}");
    assert!(has("2,000 > inlined look_up fast_path.c:", "// the slow path"), "{lines:#?}");
    assert!(has(". fast_path.c:", "unused();") && has(". ", "call unused+0x0"), "{lines:#?}");
    assert!(has("taken 2,000 (10.0%), not taken 18,000", "") || has("taken 18,000 (90.0%)", ""));
    assert!(has("never taken, not taken 20,000", "") || has("taken 20,000 (100.0%)", ""));
    assert!(has("to odd+0x0: 15,000 (75.0%)", "") && has("to even+0x0: 5,000 (25.0%)", ""));
}

#[test]
fn part_of_a_name_is_enough_unless_several_have_it() {
    let scratch = recorded("fast_path.c", &[]);
    assert!(
        output(&scratch, "annotate COMPU --within main").starts_with("Only within main\ncompute\n")
    );
    assert!(output(&scratch, "annotate look_up").starts_with("look_up, inlined in serve\n"));
    let stderr = command_run(&scratch, "annotate ve --within main").status(1).stderr;
    assert!(
        stderr.contains("2 functions match")
            && stderr.contains(" serve (")
            && stderr.contains(" even (")
    );
    command_run(&scratch, "annotate unused --within main").fails(1, "no function that ran matches");
}

#[test]
fn a_lone_cr_ends_a_line_as_it_does_for_the_compiler() {
    let scratch = Scratch::new();
    let [with_lf, with_cr] = ["\n", "\r"].map(|end| {
        std::fs::write(scratch.path("old.c"), source_of("fast_path.c").replace('\n', end)).unwrap();
        scratch.run("cc", &["-O1", "-g", "old.c", "-o", "old"]).success();
        output(&scratch, "record ./old");
        let text = output(&scratch, "annotate compute");
        text.lines().filter(|line| line.contains("sink += key;")).collect::<String>()
    });
    assert!(with_lf.contains("80,000") && with_lf == with_cr, "{with_lf}\n{with_cr}");
}

#[test]
fn sources_may_be_latin_1_with_crlf_but_must_be_regular_files() {
    let scratch = Scratch::new();
    let source =
        source_of("fast_path.c").replace('\n', "\r\n").replace("the inner loop", "caf~ \x1b!");
    let latin_1: Vec<_> =
        source.bytes().map(|byte| if byte == b'~' { 0xe9 } else { byte }).collect();
    std::fs::write(scratch.path("old.c"), latin_1).unwrap();
    scratch.run("cc", &["-O1", "-g", "old.c", "-o", "old"]).success();
    output(&scratch, "record ./old");
    let text = output(&scratch, "annotate compute");
    assert!(
        text.contains("// caf\u{fffd} \\u{1b}!\n") && text.contains("sink += key;\n"),
        "{text}"
    );

    std::fs::remove_file(scratch.path("old.c")).unwrap();
    scratch.run("mkfifo", &["old.c"]).success();
    let text = output(&scratch, "annotate compute");
    assert!(text.contains("old.c (not found") && text.contains("80,000  old.c:"), "{text}");
}
