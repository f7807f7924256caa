//! `ptprof report`, plain and as JSON.

use super::{command_run, json, line_of, named, output, recorded, source_of, squeezed};
use crate::support::{PTPROF, Run};

#[test]
fn functions_loops_and_branches_have_their_known_counts() {
    let scratch = recorded("fast_path.c", &[]);
    let summary = json(&scratch, "report --json --within main");
    let functions = &summary["functions"];
    for (name, calls) in [("serve", 20_000), ("compute", 2_000), ("even", 5_000), ("odd", 15_000)] {
        assert_eq!(named(functions, name)["calls"], calls);
    }
    let own =
        functions.as_array().unwrap().iter().map(|it| it["self_instructions"].as_u64().unwrap());
    assert_eq!(summary["instructions"], own.sum::<u64>());
    assert_eq!(summary["instructions"], named(functions, "main")["inclusive_instructions"]);
    assert_eq!(named(&summary["inlined_functions"], "look_up")["hottest_call"]["caller"], "serve");

    // `serve` jumps backwards, but has no loop.
    let loops = summary["loops"].as_array().unwrap();
    let trips: Vec<_> = loops.iter().map(|it| [&it["entries"], &it["iterations"]]).collect();
    assert_eq!(trips, [[2_000, 80_000], [1, 20_000]]);

    let branch = named_branch(&summary["branches"]);
    assert_eq!(branch["line"], line_of(&source_of("fast_path.c"), "the branch"));
    assert!(
        branch["executions"] == 20_000 && (branch["taken"] == 2_000 || branch["taken"] == 18_000)
    );

    let text = squeezed(&output(&scratch, "report --within main"));
    assert_eq!(text[2..4], ["The trace is whole", "Only within main"]);
    assert!(text.iter().any(|line| line.contains(" 2,000 40.0 compute+0x")), "{text:#?}");
    command_run(&scratch, "report --within absent").fails(1, "no function named absent");
}

#[test]
fn a_function_whose_name_begins_like_its_object_still_shows_that() {
    let scratch = recorded("fast_path.c", &[]);
    scratch.run("cp", &["fast_path", "comp"]).success();
    scratch.record(&["./comp"]);
    let text = squeezed(&output(&scratch, "report --within main"));
    assert!(text.iter().any(|line| line.ends_with(" 2,000 compute comp")), "{text:#?}");
}

fn named_branch(branches: &serde_json::Value) -> &serde_json::Value {
    branches.as_array().unwrap().iter().find(|branch| branch["inlined"] == "look_up").unwrap()
}

#[test]
fn threads_and_processes_add_up() {
    let scratch = recorded("threads_fork_exec.c", &[]);
    let summary = json(&scratch, "report --json");
    let threads = summary["threads"].as_array().unwrap();
    for thread in threads {
        let alone = json(&scratch, &format!("report --json --thread {}", thread["tid"]));
        assert_eq!(alone["instructions"], thread["instructions"]);
    }
    let parent = json(&scratch, &format!("report --json --process {}", threads[0]["pid"]));
    assert_eq!(parent["threads"].as_array().unwrap().len(), 4);
    assert_eq!(named(&parent["functions"], "in_thread")["calls"], 600);
    assert!(output(&scratch, "report").contains(" instructions in 5 threads ("));
}

#[test]
#[ignore = "needs script, from util-linux"]
fn the_summary_fits_a_terminal_and_only_there_has_colour() {
    let scratch = recorded("threads_fork_exec.c", &[]);
    let on_terminal = |no_color: &str| {
        let mut script = scratch.command("script");
        script.args(["-qec", "stty cols 72 rows 24; \"$PTPROF\" report", "/dev/null"]);
        Run::of(script.envs([("PTPROF", PTPROF), ("TERM", "xterm"), ("NO_COLOR", no_color)]))
            .success()
            .stdout
    };
    assert!(on_terminal("").contains('\x1b') && !output(&scratch, "report").contains('\x1b'));
    let plain = on_terminal("1");
    assert!(!plain.contains('\x1b') && plain.lines().count() == 23, "{plain}");
    assert!(plain.lines().all(|line| line.chars().count() <= 72), "{plain}");
}
