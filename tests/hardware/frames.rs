//! The hardware's traces give the same call stacks as the software recorder's.

#[path = "../cli/frames/stacks.rs"]
mod stacks;

use crate::programs::WITH_KNOWN_STACKS;
use crate::support::{Scratch, testdata};

#[test]
#[ignore = "needs Intel PT"]
fn stacks_are_those_that_the_programs_list() {
    for program in WITH_KNOWN_STACKS {
        let scratch = Scratch::new();
        scratch.ptprof(&["record", "--backend", "hardware", &program.path()]).success();
        let frames = stacks::frames_of(&scratch.path("ptprof.data"));
        frames.check(&testdata("programs").join(program.0), program.0);
    }
}
