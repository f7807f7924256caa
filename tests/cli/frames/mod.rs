//! Call stacks of programs whose right answer is known by construction.

mod stacks;

use crate::support::{Run, Scratch, testdata};
use stacks::{Frames, frames_of};

/// Builds a program of `testdata/programs/frames`, records it and checks its frames.
fn check(source: &str, compiler: &str) -> Frames {
    let scratch = Scratch::new();
    let source = testdata("programs/frames").join(source);
    let mut words = compiler.split_whitespace();
    let mut build = scratch.command(words.next().unwrap());
    Run::of(build.args(words).args(["-o", "program"]).arg(&source)).success();
    scratch.ptprof(&["record", "--backend", "software", "./program"]).success();
    let frames = frames_of(&scratch.path("ptprof.data"));
    frames.check(&source, &format!("{} built by {compiler}", source.display()));
    frames
}

/// One test with `cc`, and one with each compiler at each level.
macro_rules! c_programs {
    ($($name:ident),*) => {$(
        mod $name {
            const SOURCE: &str = concat!(stringify!($name), ".c");

            #[test]
            fn built_by_cc() {
                super::check(SOURCE, "cc -O2");
            }

            #[test]
            #[ignore = "needs gcc and clang"]
            fn built_by_other_compilers() {
                for compiler in ["gcc -O0", "clang -O0", "clang -O2"] {
                    super::check(SOURCE, compiler);
                }
            }
        }
    )*};
}

c_programs!(tail_calls, stubs, recursion, longjmp, signals, fibers, fork);

#[test]
fn fibers_with_a_switch_of_their_own() {
    check("fibers.c", "cc -O2 -DHAND_WRITTEN");
}

#[test]
#[ignore = "needs gcc, clang, lld and mold"]
fn stubs_and_thunks_of_each_kind() {
    for compiler in [
        "gcc -O2 -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk",
        "gcc -O2 -fcf-protection=none -mindirect-branch=thunk-inline -mfunction-return=thunk-inline",
        "gcc -O2 -fcf-protection -Wl,-z,ibtplt",
        "gcc -O2 -fno-plt",
        "gcc -O2 -static",
        "gcc -O2 -fuse-ld=mold",
        "clang -O2 -mretpoline -fuse-ld=lld -Wl,-z,retpolineplt",
    ] {
        for source in ["stubs.c", "longjmp.c", "fork.c", "signals.c", "fibers.c"] {
            check(source, compiler);
        }
    }
}

#[test]
#[ignore = "needs g++, clang++, libc++-dev and libunwind-dev"]
fn exceptions_under_both_unwinders() {
    let llvm = "clang++ -stdlib=libc++ -rtlib=compiler-rt -unwindlib=libunwind";
    for (compiler, is_libgcc) in [("g++", true), ("clang++", true), (llvm, false)] {
        for level in ["-O0", "-O2"] {
            let frames = check("exceptions.cpp", &format!("{compiler} {level}"));
            assert_eq!(frames.calls.contains_key("_Unwind_Find_FDE"), is_libgcc);
        }
    }
}

#[test]
fn rust_panics() {
    for level in [0, 2] {
        check("panics.rs", &format!("rustc --edition=2024 -Copt-level={level}"));
    }
}

#[test]
#[ignore = "needs go"]
fn goroutines() {
    let frames = check("goroutines.go", "go build");
    assert!(frames.deepest < 5100, "{}", frames.deepest);
}

#[test]
#[ignore = "needs clang and libclang-rt-dev"]
fn patched_xray_sleds() {
    for level in ["-O0", "-O2"] {
        check("xray.c", &format!("clang++ -xc -fxray-instrument {level}"));
    }
}
