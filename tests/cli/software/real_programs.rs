//! Programs written by others behave as they do natively, and their traces have no gaps.

use std::fs;

use ptprof_decoder::ObjectKind;

use super::flow::Flow;
use super::record_as_native;
use crate::support::{Scratch, testdata};

/// Runs a shell command with one file at hand. The command must print something.
#[track_caller]
fn check(scratch: &Scratch, (name, text): (&str, &str), command: &str) -> Flow {
    fs::write(scratch.path(name), text).unwrap();
    let run = record_as_native(scratch, &[], &["sh", "-ec", command]).success();
    assert!(!run.stdout.is_empty());
    Flow::of(scratch)
}

fn generated_instructions(flow: &Flow) -> u64 {
    flow.count(|object, _| matches!(object.kind, ObjectKind::Generated { .. }))
}

#[test]
fn the_c_compiler() {
    let source = fs::read_to_string(testdata("programs/software/stepped.c")).unwrap();
    check(&Scratch::new(), ("in.c", &source), "cc -O1 in.c -o out; cksum out");
}

#[test]
fn this_test_binary() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(std::env::current_exe().unwrap(), scratch.path("tests")).unwrap();
    let command = "./tests --test-threads 2 software::real_programs::a_panic | grep -o '1 passed'";
    check(&scratch, ("unused", ""), command);
}

/// Something for the test above to run: unwinding, on a thread of its own.
#[test]
fn a_panic_unwinds_its_thread() {
    assert!(std::thread::spawn(|| std::panic::resume_unwind(Box::new(()))).join().is_err());
}

#[test]
#[ignore = "needs xz"]
fn xz_with_threads() {
    let text: String = (0..40_000u64).map(|n| format!("{}\n", n * n)).collect();
    let command = "xz -1 -T4 --block-size=32KiB -c in | cksum";
    assert!(check(&Scratch::new(), ("in", &text), command).recording.threads().len() > 4);
}

#[test]
#[ignore = "needs git"]
fn git() {
    let command = "rm -rf .git; git init -q; git add in; git write-tree; git grep -c --threads 2 a";
    check(&Scratch::new(), ("in", "a\nb\na\n"), command);
}

#[test]
#[ignore = "needs nodejs"]
fn node_with_its_compilers_and_a_worker() {
    let script = "
        const { Worker, isMainThread } = require('worker_threads');
        const add = (a, b) => a + b;
        let sum = 0;
        for (let i = 0; i < 1e6; i++) sum = add(sum, i) % 1000003;
        console.log(sum, add('de', 'optimised'), 'aab'.repeat(999).replace(/a+b/g, 'c').length);
        if (isMainThread) new Worker(__filename);";
    assert!(
        generated_instructions(&check(&Scratch::new(), ("in.js", script), "node in.js")) > 1 << 20
    );
}

#[test]
#[ignore = "needs a JDK"]
fn java_with_threads_and_implicit_null_checks() {
    let source = "
        public class Main {
            static int length(int[] array) {
                try { return array.length; } catch (NullPointerException e) { return -1; }
            }
            public static void main(String[] arguments) throws Exception {
                long[] sums = new long[2];
                Thread thread = new Thread() { public void run() {
                    for (int i = 0; i < 300000; i++) sums[0] += new int[i % 50].length;
                }};
                thread.start();
                for (int i = 1; i < 300000; i++) sums[1] += length(i % 99999 == 0 ? null : new int[2]);
                System.gc();
                thread.join();
                System.out.println(sums[0] + sums[1]);
            }
        }";
    let scratch = Scratch::new();
    fs::write(scratch.path("Main.java"), source).unwrap();
    scratch.run("javac", &["Main.java"]).success();
    assert!(generated_instructions(&check(&scratch, ("unused", ""), "java -cp . Main")) > 1 << 20);
}

#[test]
#[ignore = "needs golang-go"]
fn go_preempts_a_loop_by_signal() {
    // With one processor, nothing but a signal that rewrites its context can stop the loop.
    let source = "
        package main
        import (\"runtime\"; \"sync/atomic\"; \"os\")
        func main() {
            runtime.GOMAXPROCS(1)
            var stop int32
            done := make(chan int)
            go func() { for atomic.LoadInt32(&stop) == 0 {}; done <- 1 }()
            runtime.Gosched()
            runtime.GC()
            atomic.StoreInt32(&stop, 1)
            <-done
            defer func() { os.Stdout.WriteString(recover().(error).Error()) }()
            var nothing *int
            *nothing = 1
        }";
    let scratch = Scratch::new();
    fs::write(scratch.path("main.go"), source).unwrap();
    let mut build = scratch.command("go");
    crate::support::Run::of(build.args(["build", "main.go"]).env("GOCACHE", scratch.path("cache")))
        .success();
    check(&scratch, ("unused", ""), "./main");
}

/// A slice that is quick. `docs/software-recorder.md` has the command for the whole suites.
#[test]
#[ignore = "needs libpython3.11-testsuite"]
fn cpythons_own_tests_of_signals_threads_subprocesses_and_mmap() {
    let script = "
import unittest
names = '''test_signal.PosixTests test_signal.RaiseSignalTest test_threading.TimerTests
    test_threading.LockTests test_mmap.MmapTests
    test_subprocess.POSIXProcessTestCase.test_preexec
    test_subprocess.POSIXProcessTestCase.test_terminate
    test_subprocess.ProcessTestCase.test_communicate'''
suite = unittest.defaultTestLoader.loadTestsFromNames('test.' + name for name in names.split())
result = unittest.TestResult()
suite.run(result)
print(result.testsRun, len(result.skipped), result.errors, result.failures)
assert result.testsRun > 50";
    check(&Scratch::new(), ("in.py", script), "/usr/bin/python3 in.py");
}
