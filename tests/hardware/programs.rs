//! The programs that the tests record. They are kept between runs, so that a slow machine can
//! use those that a fast one built.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::support::{Scratch, testdata};

/// A source in `testdata/programs` and its flags.
#[derive(Clone, Copy, Hash)]
pub struct Program(pub &'static str, &'static [&'static str]);

// Most are static, as the dynamic linker alone runs ten times more instructions.
pub const CALLS: Program = Program("counted_calls.c", &["-static"]);
pub const CALLS_DYNAMIC: Program = Program("counted_calls.c", &[]);
pub const FAMILY: Program = Program("threads_fork_exec.c", &["-static"]);
pub const FAMILY_DYNAMIC: Program = Program("threads_fork_exec.c", &[]);
pub const NARROW: Program = Program("bare_32_bit.c", &["-m32", "-nostdlib", "-static"]);
pub const SERVER: Program = Program("calls_on_request.c", &["-static"]);
pub const GENERATOR: Program = Program("code_without_file.c", &["-static"]);
pub const STALLED_DISK: Program = Program("stalled_disk.c", &["-shared", "-fPIC"]);
/// These list the stacks that they must give.
pub const WITH_KNOWN_STACKS: [Program; 7] = [
    Program("frames/tail_calls.c", &["-O2", "-static"]),
    Program("frames/stubs.c", &["-O2"]),
    Program("frames/longjmp.c", &["-O2", "-static"]),
    Program("frames/signals.c", &["-O2", "-static"]),
    Program("frames/fibers.c", &["-O2", "-static"]),
    Program("frames/fork.c", &["-O2", "-static"]),
    Program("frames/exceptions.cpp", &["-O2", "-static-pie", "-lstdc++"]),
];

/// The calls that [`FAMILY`] makes.
pub const FAMILY_CALLS: &[(&str, u64)] =
    &[("in_main", 100), ("in_thread", 600), ("in_child", 300), ("after_exec", 400)];
/// The calls that [`CALLS`] makes without an argument.
pub const DEFAULT_CALLS: &[(&str, u64)] = &[("outer", 1000), ("inner", 3000)];

impl Program {
    pub fn path(self) -> String {
        let Program(source, flags) = self;
        let mut version = DefaultHasher::new();
        (self, fs::read(testdata("programs").join(source)).unwrap()).hash(&mut version);
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:x}", version.finish()));
        let path = folder.join(source.trim_end_matches(".c"));
        if !path.exists() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::copy(Scratch::new().compile(source, flags), &path).unwrap();
        }
        path.into_os_string().into_string().unwrap()
    }
}

#[test]
#[ignore = "needs a static C library"]
fn the_programs_build() {
    let all =
        [CALLS, CALLS_DYNAMIC, FAMILY, FAMILY_DYNAMIC, NARROW, SERVER, GENERATOR, STALLED_DISK];
    for program in all.into_iter().chain(WITH_KNOWN_STACKS) {
        assert!(fs::read(program.path()).unwrap().starts_with(b"\x7fELF"));
    }
}
