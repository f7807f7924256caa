//! Code that is generated, patched or replaced is run and decoded in the right version.

use std::fs;

use super::{Scenarios, scenarios};

scenarios! { "changing_code.c":
    writable_code_is_rewritten => "rewritten",
    code_is_made_executable_after_each_change => "write_xor_execute",
    shared_code_is_written_through_its_file => "shared_file",
    a_store_changes_the_next_instruction => "self_modifying",
    code_changes_while_other_threads_run_it => "changed_under_threads",
    parent_and_child_change_their_own_copies => "forked",
    the_programs_text_is_patched_and_restored => "patched_text",
    the_programs_text_is_patched_through_proc => "patched_through_proc",
    a_full_cache_is_cleared_under_running_threads => "full_cache",
}

#[test]
fn two_libraries_take_turns_at_one_address() {
    let changing = Scenarios::build("changing_code.c", &["-ldl"]);
    for (name, times) in [("once.so", "-DTIMES=1"), ("twice.so", "-DTIMES=2")] {
        let library = changing.scratch.compile("software/library.c", &["-shared", "-fPIC", times]);
        fs::rename(library, changing.scratch.path(name)).unwrap();
    }
    changing.check("reloaded_library");
}

#[test]
fn the_vdso_is_traced() {
    let flow = Scenarios::build("changing_code.c", &[]).check("vdso");
    assert!(flow.count(|object, _| object.path.as_os_str() == "[vdso]") > 10 * 1000);
}
