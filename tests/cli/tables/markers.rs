//! `xray_sleds` and `stack_maps`.

use super::reader::Tables;
use super::rules;
use crate::support::{Scratch, testdata};

fn tables_of(scratch: &Scratch, source: &str, flags: &[&str]) -> Tables {
    let source = testdata("programs").join(source);
    scratch.run("clang", &[&[source.to_str().unwrap(), "-o", "program"], flags].concat()).success();
    // Hardware cannot see code being patched.
    scratch.ptprof(&["record", "--backend", "software", "./program"]).success();
    let tables = Tables::write(scratch, "tables", &["--strict"]);
    rules::check(&tables);
    tables
}

#[test]
#[ignore = "needs clang and libclang-rt-dev"]
fn sleds_are_counted_before_and_after_patching() {
    let scratch = Scratch::new();
    let tables = tables_of(&scratch, "patched_sleds.c", &["-O2", "-fxray-instrument"]);
    let sleds = tables.rows("xray_sleds");
    let found = sleds.iter().map(|row| {
        let function = row.text("location").split('+').next().unwrap();
        (
            function,
            row.int("xray_id"),
            row.text("kind"),
            row.int("executions"),
            row.optional("function_id"),
        )
    });
    let traced = tables.function("traced");
    let id = traced.optional("function_id");
    let expected = [
        ("traced", 1, "entry", 15, id),
        ("traced", 1, "exit", 15, id),
        ("idle", 2, "entry", 0, None),
        ("idle", 2, "exit", 0, None),
    ];
    assert_eq!(found.take(4).collect::<Vec<_>>(), expected);
    assert_eq!(traced.int("calls"), 15);
    assert!(tables.rows("objects").iter().any(|row| row.text("kind") == "patched"));
}

#[test]
#[ignore = "needs clang"]
fn a_statepoint_counts_its_call_and_joins_to_it() {
    let scratch = Scratch::new();
    let tables = tables_of(&scratch, "safepoints.ll", &["-O0", "-no-pie"]);
    let records = tables.by("stack_maps", &["id"]);
    let (plain, statepoint) = (&records[&vec![7]], &records[&vec![9]]);
    assert_eq!(plain.int("executions"), 12);
    assert!(plain.field("live_values").to_string().ends_with(r#", "42"]"#), "{plain:?}");
    assert_eq!(statepoint.int("function_id"), tables.function("main").int("function_id"));

    let place = statepoint.key(&["object_id", "address"]);
    assert_eq!(
        tables.by("instructions", &["object_id", "address"])[&place].int("executions"),
        12,
        "a jump leads there too"
    );
    let edges = tables.rows("call_edges");
    let collect = tables.function("collect").int("function_id");
    let edge = edges.iter().find(|row| row.int("callee_id") == collect).unwrap();
    assert_eq!(edge.key(&["object_id", "return_address"]), place);
    assert_eq!((statepoint.int("executions"), edge.int("count")), (3, 3));
}
