//! Damaged files give fewer answers, and never a panic.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{Binary, Workshop};
use crate::symbols::elf::Elf;
use crate::symbols::image::Image;
use crate::symbols::text_maps;

fn ask_everything(image: &Image, binary: &Binary, code: &[u64]) {
    let addresses: Vec<u64> = image.entries().chain(code.iter().copied()).collect();
    for &address in &addresses {
        let owner = image.owner(address);
        assert!(owner.range.contains(&address.min(u64::MAX - 1)));
        assert!(image.parts(owner.entry).contains(&owner.range));
        assert!(!image.name(owner.entry).name.contains(char::is_control));
        assert!(!image.location(address).contains(char::is_control));
        image.landing_pad(address);
    }
    assert_eq!(image.inline_frames(&binary.finder, &addresses).len(), addresses.len());
    assert_eq!(image.lines(&binary.finder, &addresses).len(), addresses.len());
    image.xray_sleds();
    image.stack_maps(&binary.finder);
}

fn runner() -> TestRunner {
    // `PROPTEST_CASES` asks for a longer run.
    let config = Config { rng_seed: RngSeed::Fixed(1), ..Config::default() };
    TestRunner::new(Config { failure_persistence: None, ..config })
}

/// Overwrites a few places, each in a section or header picked with equal chance.
fn damage(binary: &Binary) {
    let elf = Elf::parse(&binary.bytes);
    let base = binary.bytes.as_ptr().addr();
    let sections = elf.sections.iter().map(|section| section.bytes).filter(|it| !it.is_empty());
    let mut targets: Vec<_> = sections.map(|it| (it.as_ptr().addr() - base, it.len())).collect();
    let header_bytes = elf.sections.len() * 64;
    targets.extend([(0, 800), (binary.bytes.len() - header_bytes, header_bytes)].repeat(4));
    let main = binary.address("main");
    let code: Vec<u64> = (main..main + 600).step_by(13).chain([0, u64::MAX]).collect();
    let edit = (any::<Index>(), any::<Index>(), prop_oneof![Just(0), Just(255), any::<u8>()], 1..9);
    let outcome = runner().run(&prop::collection::vec(edit, 1..12), |edits| {
        let mut bytes = binary.bytes.clone();
        for (target, position, value, count) in edits {
            let &(start, length) = target.get(&targets);
            let rest = &mut bytes[start + position.index(length)..];
            rest.iter_mut().take(count as usize).for_each(|byte| *byte = value);
        }
        ask_everything(&Image::of_elf(&binary.path, &bytes, &binary.finder), binary, &code);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn damaged_elf_and_dwarf() {
    let workshop = Workshop::new();
    for flags in ["-g", "-g -gz", "-gdwarf-4 -gsplit-dwarf"] {
        damage(&workshop.shapes(&format!("cc -O2 {flags}")));
    }
}

#[test]
fn damaged_line_programs_without_their_units() {
    let workshop = Workshop::new();
    damage(&workshop.shapes_with_unreadable_units("cc -O2 -gdwarf-5"));
}

#[test]
#[ignore = "needs clang and llvm"]
fn damaged_exception_tables_sleds_and_stack_maps() {
    let workshop = Workshop::new();
    workshop.run(
        "llc -filetype=obj stack_maps.ll -o maps.o
         clang++ -O1 -g1 -fxray-instrument -fxray-instruction-threshold=1 -c containers.cpp
         clang++ -no-pie containers.o maps.o -o program",
    );
    damage(&workshop.open("program"));
}

#[test]
fn damaged_text_maps() {
    let binary = Workshop::new().open("other.c");
    let line = "(0x)?([0-3]{1,2}|f{15,17})[ \t]([0-3]{1,2}|f{16}|[tTD]) (a|a.cold|\x1b|_Z|)\r?\n";
    let outcome = runner().run(&prop::collection::vec(line, 0..12), |lines| {
        for read in [text_maps::perf_map, text_maps::kallsyms] {
            let image = Image::of_table(&binary.path, read(lines.concat().as_bytes()));
            ask_everything(&image, &binary, &[0, 1, 0x11, 0x22, 0x33, u64::MAX]);
        }
        Ok(())
    });
    outcome.unwrap();
}
