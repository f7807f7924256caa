//! Call stacks of programs whose right answer is known by construction.

mod callgrind;
mod stacks;

use std::collections::HashMap;
use std::path::PathBuf;

use crate::support::{Run, Scratch, testdata};
use stacks::{Frames, frames_of, renamed_frames_of};

fn source(name: &str) -> PathBuf {
    testdata("programs/frames").join(name)
}

/// Makes `program` in a new scratch folder.
fn build(name: &str, compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    let mut words = compiler.split_whitespace();
    let mut command = scratch.command(words.next().unwrap());
    Run::of(command.args(words).args(["-o", "program"]).arg(source(name))).success();
    scratch
}

fn record(scratch: &Scratch) {
    scratch.ptprof(&["record", "--backend", "software", "./program"]).success();
}

/// Asserts that the program's frames are those that its source lists.
fn check(name: &str, compiler: &str) -> Frames {
    let scratch = build(name, compiler);
    record(&scratch);
    let frames = frames_of(&scratch.path("ptprof.data"));
    frames.check(&source(name), &format!("{name} built by {compiler}"));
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

c_programs!(tail_calls, stubs, recursion, longjmp, signals, fibers, longjmp_fibers, fork);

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
    assert!(frames.deepest < 100, "{}", frames.deepest);
}

#[test]
#[ignore = "needs go"]
fn a_goroutine_keeps_its_depth_while_its_stack_grows() {
    check("deep_goroutine.go", "go build");
}

#[test]
fn a_switch_at_every_level_of_a_recursion_takes_linear_time() {
    check("deep_fiber.c", "cc -O2");
}

/// The frames of a script's own functions.
fn frames_of_script(scratch: &Scratch, name: &str, node: &str) -> Frames {
    let script = source(name);
    let mut arguments = Vec::from_iter(node.split(' '));
    arguments.extend(["--perf-basic-prof", "--interpreted-frames-native-stack"]);
    arguments.push(script.to_str().unwrap());
    let map = scratch.record(&arguments).stdout;
    std::fs::remove_file(map.trim()).unwrap();
    // Such as `JS:~main /src/exceptions.js:34:14`.
    let own_name = |function: &str| {
        let (function, _) = function.split_once(' ').filter(|(_, file)| file.contains(name))?;
        Some(function.rsplit([':', '~', '^', '*']).next()?.to_owned())
    };
    renamed_frames_of(&scratch.path("ptprof.data"), &own_name)
}

fn check_script(scratch: &Scratch, name: &str, node: &str) {
    frames_of_script(scratch, name, node).check(&source(name), node);
}

#[test]
#[ignore = "needs Node.js"]
fn javascript_exceptions() {
    let scratch = Scratch::new();
    scratch.run("sh", &["-c", r#"strip -o stripped "$(command -v node)""#]).success();
    for node in ["node --no-sparkplug", "node --always-sparkplug", "./stripped --no-sparkplug"] {
        check_script(&scratch, "exceptions.js", node);
    }
}

#[test]
#[ignore = "needs Node.js"]
fn javascript_exceptions_do_not_deepen_the_stack_where_the_search_is_unseen() {
    let scratch = Scratch::new();
    let hide = r#"sed s/Iterator7AdvanceEv/Iterator7UnknownEv/g "$(command -v node)" > hidden"#;
    scratch.run("sh", &["-c", &format!("{hide} && chmod +x hidden")]).success();
    let frames = frames_of_script(&scratch, "exceptions.js", "./hidden --no-sparkplug");
    assert_eq!(frames.calls["mark"], 1000);
    // Node's own start goes about 400 deep.
    assert!(frames.deepest < 1000, "{}", frames.deepest);
}

#[test]
#[ignore = "needs Node.js with its symbols, as nodejs.org builds it"]
fn javascript_deoptimisation() {
    check_script(&Scratch::new(), "deoptimisation.js", "node --allow-natives-syntax");
}

#[test]
#[ignore = "needs clang and libclang-rt-dev"]
fn patched_xray_sleds() {
    for level in ["-O0", "-O2"] {
        check("xray.c", &format!("clang++ -xc -fxray-instrument {level}"));
    }
}

#[test]
#[ignore = "needs gcc, g++, clang and a static C library"]
fn stripped_programs() {
    for (name, compiler) in [
        ("tail_calls.c", "gcc -O2"),
        ("stubs.c", "gcc -O2 -static"),
        ("stubs.c", "clang -O2 -mretpoline"),
        ("signals.c", "gcc -O2 -static"),
        ("fibers.c", "gcc -O2 -static"),
        ("longjmp.c", "gcc -O2"),
        ("exceptions.cpp", "g++ -O2 -static"),
    ] {
        let scratch = build(name, compiler);
        let symbols =
            scratch.run("nm", &["--demangle", "--defined-only", "program"]).success().stdout;
        let names = symbols.lines().map(|line| {
            let address = line[..16].trim_start_matches('0');
            (format!("program+0x{address}"), line[19..].to_owned())
        });
        scratch.run("strip", &["program"]).success();
        record(&scratch);
        let names: HashMap<_, _> = names.collect();
        let rename = |name: &str| Some(names.get(name).map_or(name, |it| it).to_owned());
        let frames = renamed_frames_of(&scratch.path("ptprof.data"), &rename);
        frames.check(&source(name), &format!("{name} built by {compiler}"));
    }
}

#[test]
fn outer_frames_come_back_after_a_gap() {
    let scratch = build("long_loop.c", "cc -O2");
    record(&scratch);
    let path = scratch.path("ptprof.data");
    frames_of(&path).check(&source("long_loop.c"), "the whole trace");

    let mut bytes = std::fs::read(&path).unwrap();
    let psb = [0x02, 0x82].repeat(8);
    let psbs: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&psb)).collect();
    // No packet begins with these bytes.
    bytes[psbs[psbs.len() / 2] + 5000..][..32].copy_from_slice(&[0x02, 0xff].repeat(16));
    std::fs::write(&path, bytes).unwrap();

    let frames = frames_of(&path);
    let stacks: Vec<_> = frames.stacks.keys().collect();
    assert_eq!(stacks, ["main outer inner*3"]);
    assert!((500_000..1_000_000).contains(&frames.calls["mark"]));
    assert_eq!((frames.calls["outer"], frames.calls["inner"]), (1, 3));
}

#[test]
fn generated_code_is_named_and_may_move_a_frame() {
    let scratch = build("generated.c", "cc -O2");
    let map = scratch.ptprof(&["record", "--backend", "software", "./program"]).success().stdout;
    // The names must come from the recording.
    std::fs::remove_file(map).unwrap();
    frames_of(&scratch.path("ptprof.data")).check(&source("generated.c"), "");
}
