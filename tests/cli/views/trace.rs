//! `ptprof trace`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::{json, line_of, named, output, recorded, source_of, squeezed};
use crate::support::PTPROF;

fn items(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.starts_with('#')).collect()
}

fn column(line: &str, index: usize) -> &str {
    line.split_whitespace().nth(index).unwrap()
}

fn number(line: &str, index: usize) -> u64 {
    column(line, index).parse().unwrap()
}

#[test]
fn blocks_and_basic_blocks_begin_at_the_instruction_of_their_clock() {
    let scratch = recorded("counted_calls.c", &["100"]);
    let instructions = output(&scratch, "trace --instructions --ids");
    let instructions = items(&instructions);
    assert_eq!(json(&scratch, "report --json")["instructions"], instructions.len());
    assert!(instructions.iter().zip(0..).all(|(line, clock)| number(line, 2) == clock));

    for block in items(&output(&scratch, "trace")) {
        assert_eq!(column(block, 1), column(instructions[number(block, 0) as usize], 3));
    }
    let basic_blocks = output(&scratch, "trace --basic-blocks --ids");
    let basic_blocks = items(&basic_blocks);
    let ends = basic_blocks[1..].iter().map(|next| number(next, 1) as usize);
    for (basic, end) in basic_blocks.iter().zip(ends.chain([instructions.len()])) {
        let inside = &instructions[number(basic, 1) as usize..end];
        assert_eq!(column(basic, 2), column(inside[0], 3));
        assert!(inside.iter().all(|line| column(line, 1) == column(basic, 0)), "{basic}");
    }
}

#[test]
fn a_block_names_its_exit() {
    let scratch = recorded("counted_calls.c", &["100"]);
    let lines = squeezed(&output(&scratch, "trace --within inner"));
    let count =
        |words| lines.iter().filter(|it| it.contains(" inner+0x0 ") && it.contains(words)).count();
    let (taken, not_taken) = (count(" side exit 0 of 1 conditional "), count(" final exit "));
    assert!(taken > 0 && not_taken > 0 && taken + not_taken == 300, "{taken} + {not_taken}");
}

#[test]
fn a_window_or_a_tail_is_that_part_of_the_whole() {
    let scratch = recorded("counted_calls.c", &["30000"]);
    for (unit, clock_column) in [("blocks", 0), ("basic-blocks", 0), ("instructions", 1)] {
        let whole = output(&scratch, &format!("trace --{unit}"));
        let whole = items(&whole);
        let is_inside = |line: &&str| (500_003..700_001).contains(&number(line, clock_column));
        let inside: Vec<_> = whole.iter().copied().filter(is_inside).collect();
        let window = format!("trace --{unit} --from 500003 --to 700001");
        assert!(items(&output(&scratch, &window)) == inside, "{unit}");
        assert_eq!(
            items(&output(&scratch, &format!("{window} --last 7"))),
            inside[inside.len() - 7..]
        );
        let tail = output(&scratch, &format!("trace --{unit} --last 100000"));
        assert!(items(&tail) == whole[whole.len() - 100_000..], "{unit}");
    }
}

#[test]
fn calls_form_a_tree_with_their_costs() {
    let scratch = recorded("counted_calls.c", &["30000"]);
    let tree = output(&scratch, "trace --calls --within outer");
    let lines = items(&tree);
    // However the trace was cut, a call that makes none takes one line.
    assert_eq!(lines.len(), 30_000 * 5);
    let mut cost = 0;
    for call in lines.chunks(5) {
        assert!(call[0].contains("-  outer from main+0x") && call[0].ends_with(" {"), "{call:?}");
        assert!(call[1..4].iter().all(|line| line.contains("    inner from outer+0x")), "{call:?}");
        assert!(call[4].ends_with("  } outer"), "{call:?}");
        assert_eq!(number(call[4], 0) - number(call[0], 0), number(call[4], 1));
        cost += number(call[4], 1);
    }
    let summary = json(&scratch, "report --json");
    assert_eq!(named(&summary["functions"], "outer")["inclusive_instructions"], cost);
    let tail = output(&scratch, "trace --calls --within outer --last 12");
    assert_eq!(items(&tail), lines[lines.len() - 12..]);
}

#[test]
fn the_last_lines_explain_a_crash() {
    let scratch = recorded("recursive_crash.c", &["crash"]);
    assert!(output(&scratch, "report").contains("Exit status 139 (SIGSEGV)"));
    let crash =
        format!("recursive_crash.c:{}", line_of(&source_of("recursive_crash.c"), "the crash"));
    for unit in ["blocks", "instructions", "calls"] {
        let tail = output(&scratch, &format!("trace --{unit} --last 5"));
        assert_eq!(items(&tail).len(), 5);
        let notes: Vec<_> = tail.lines().skip(2 + 5).collect();
        assert!(
            notes[0].starts_with("# stopped before: store+0x") && notes[0].ends_with(&crash),
            "{tail}"
        );
        assert!(notes[1].starts_with("# unfinished: store from ping+0x"), "{tail}");
        assert!(notes.len() == 42 && notes[41].ends_with(" more frames"), "{tail}");
    }
}

#[test]
fn packets_can_be_narrowed_to_a_thread() {
    let scratch = recorded("threads_fork_exec.c", &[]);
    let all = output(&scratch, "trace --packets");
    assert_eq!(column(items(&all)[0], 1), "PSB");
    let summary = json(&scratch, "report --json");
    let of_thread = |thread: &serde_json::Value| {
        items(&output(&scratch, &format!("trace --packets --thread {}", thread["tid"]))).len()
    };
    let counts: Vec<_> = summary["threads"].as_array().unwrap().iter().map(of_thread).collect();
    assert!(counts.len() == 5 && !counts.contains(&0), "{counts:?}");
    assert_eq!(counts.iter().sum::<usize>(), items(&all).len());
}

#[test]
fn a_reader_that_leaves_is_no_failure() {
    let scratch = recorded("counted_calls.c", &["100000"]);
    for unit in ["--instructions", "--calls", "--packets"] {
        let mut command = scratch.command(PTPROF);
        command.args(["trace", unit]).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().take(5).count(), 5);
        let end = child.wait_with_output().unwrap();
        assert!(end.status.success() && end.stderr.is_empty(), "{end:?}");
    }
}
