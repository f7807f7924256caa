//! Builds and records the programs in `testdata/programs/frames`.

use std::collections::HashMap;
use std::path::PathBuf;

use super::stacks::{Frames, frames_of};
use crate::support::{Run, Scratch, testdata};

pub fn source(name: &str) -> PathBuf {
    testdata("programs/frames").join(name)
}

/// Makes `program` in a new scratch folder.
pub fn build(name: &str, compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    let mut words = compiler.split_whitespace();
    let mut command = scratch.command(words.next().unwrap());
    Run::of(command.args(words).args(["-o", "program"]).arg(source(name))).success();
    scratch
}

/// Asserts that the program's frames are those that its source lists.
pub fn check(name: &str, compiler: &str, backend: &str) -> Frames {
    let scratch = build(name, compiler);
    scratch.ptprof(&["record", "--backend", backend, "./program"]).success();
    let frames = frames_of(&scratch.path("ptprof.data"), &HashMap::new());
    frames.check(&source(name), &format!("{name} built by {compiler}"));
    frames
}
