//! Random instruction sequences leave the same registers, and take the same path, as they do when
//! they are single-stepped. `PTPROF_SEEDS=0..500` tries more of them.

mod generator;

use std::fs;
use std::ops::Range;

use super::flow::Flow;
use super::single_stepping::{assert_same, steps};
use super::{record_as_native, recorder};
use crate::support::{Run, Scratch};

/// Where the code lies decides how its RIP-relative operands are translated.
#[derive(Clone, Copy, Debug)]
enum Placement {
    /// Far from the code cache.
    PositionIndependent,
    /// Below 2 GiB.
    Fixed,
    /// Near the code cache.
    Library,
}

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("PTPROF_SEEDS") else { return usual };
    let (start, end) = text.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

/// Builds a seed's program. Six seeds in a row have each placement, read-only and writable.
fn build(scratch: &Scratch, seed: u64, system_calls: bool) -> (String, &'static str) {
    use Placement::*;
    let placement = [PositionIndependent, Fixed, Library][seed as usize % 3];
    let protection = ["read-only", "writable"][seed as usize % 2];
    println!("seed {seed}: {placement:?}, {protection}");
    fs::write(scratch.path("code.s"), generator::generate(seed, system_calls)).unwrap();
    let flags: &[&str] = match placement {
        PositionIndependent => &["code.s", "-fPIE", "-pie"],
        Fixed => &["code.s", "-fno-PIE", "-no-pie"],
        Library => {
            scratch.run("cc", &["-shared", "-o", "code.so", "code.s"]).success();
            &["./code.so"]
        }
    };
    (scratch.compile("software/random_code.c", flags), protection)
}

#[test]
fn registers_and_trace_equal_single_stepping() {
    let scratch = Scratch::new();
    let stepper = scratch.compile("software/single_step.c", &[]);
    for seed in seeds(0..6) {
        let (program, protection) = build(&scratch, seed, true);
        let command = [&program, "2", protection];
        let native =
            scratch.run(&stepper, &[&["steps", "between"], &command[..]].concat()).success();
        let recorded = Run::of(&mut recorder(&scratch, &[], &command)).success();
        assert_eq!(recorded.stdout, native.stdout);

        // The two runs are loaded at different pages.
        let stepped: Vec<_> = steps(&scratch).iter().map(|address| address % 4096).collect();
        let traced: Vec<_> = Flow::of(&scratch).sequence.iter().map(|(at, _)| at % 4096).collect();
        assert!(stepped.len() > 3000);
        let start = traced.windows(100).position(|window| window == &stepped[..100]).unwrap();
        assert_same(&traced[start..traced.len().min(start + stepped.len())], &stepped);
    }
}

/// Each signal makes the recorder work out the program's registers at some point of a translation,
/// and the program goes on from those. Any mistake changes the result or the trace.
#[test]
fn signals_at_random_points_change_nothing() {
    let scratch = Scratch::new();
    for seed in seeds(6..12) {
        let (program, protection) = build(&scratch, seed, false);
        let symbols = scratch.run("nm", &[if seed % 3 == 2 { "code.so" } else { &program }]).stdout;
        let [start, end] = ["run", "end"].map(|name| {
            let line = symbols.lines().find(|line| line.ends_with(&format!(" t {name}"))).unwrap();
            u64::from_str_radix(&line[..16], 16).unwrap()
        });
        let owner = if seed % 3 == 2 { "code.so" } else { "random_code" };
        let [calm, stormy] = ["calm", "signals"].map(|weather| {
            record_as_native(&scratch, &[], &[&program, "3000", protection, weather]).success();
            let flow = Flow::of(&scratch);
            flow.count(|object, at| object.path.ends_with(owner) && (start..end).contains(&at))
        });
        assert!(calm > 3000 * 1000);
        assert_eq!(stormy, calm);
    }
}
