//! XRay sleds and stack maps, against LLVM's own readers.

use super::{Workshop, parse_hex};
use crate::symbols::{LiveValue, SledKind};

#[test]
#[ignore = "needs clang, llvm and libclang-rt-dev"]
fn sleds_agree_with_llvm_xray() {
    let workshop = Workshop::new();
    for flags in ["", "-no-pie", "-fuse-ld=lld"] {
        let compiler =
            format!("clang -O2 -fxray-instrument -fxray-instruction-threshold=1 {flags}");
        let binary = workshop.shapes(&compiler);
        let listing = workshop.run("llvm-xray extract program");
        // - { id: 1, address: 0x2A0, function: 0x2A0, kind: function-enter, ...
        let entry = |line: &str| {
            let words: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).collect();
            let kind = match words[9] {
                "function-enter" => SledKind::Entry,
                "function-exit" => SledKind::Exit,
                "tail-exit" => SledKind::TailExit,
                other => panic!("{other}"),
            };
            (words[3].parse().unwrap(), parse_hex(words[5]), parse_hex(words[7]), kind)
        };
        let expected: Vec<_> = listing.lines().filter(|it| it.contains("id:")).map(entry).collect();
        assert!(expected.len() > 10);
        let sleds = binary.image().xray_sleds();
        let found = sleds.iter().map(|it| (it.xray_id, it.address, it.function, it.kind));
        assert_eq!(found.collect::<Vec<_>>(), expected, "{flags}");
    }
}

#[test]
#[ignore = "needs llvm and lld"]
fn stack_maps_agree_with_llvm_readobj() {
    let workshop = Workshop::new();
    workshop.run("llc -filetype=obj -relocation-model=pic stack_maps.ll -o maps.o");
    let listing = workshop.run("llvm-readobj --stackmap maps.o");
    let is_compared = |line: &&str| line.starts_with("Record ID") || line.contains(", size: ");
    let expected: Vec<_> = listing.lines().map(str::trim).filter(is_compared).collect();
    for flags in ["-no-pie", "-pie", "-pie -fuse-ld=lld"] {
        // Two object files give two tables.
        workshop.run(&format!("cc {flags} -Wl,-z,notext maps.o maps.o -o program"));
        let binary = workshop.open("program");
        let records = binary.image().stack_maps(&binary.finder);
        let mut found = Vec::new();
        for record in &records {
            let offset = record.address - record.function;
            found.push(format!("Record ID: {}, instruction offset: {offset}", record.id));
            found.extend(record.live_values.iter().map(|value| match *value {
                LiveValue::Register(register) => format!("Register R#{register},"),
                LiveValue::Direct(register, offset) => format!("Direct R#{register} + {offset},"),
                LiveValue::Indirect(register, offset) => format!("[R#{register} + {offset}],"),
                LiveValue::Constant(value) if value > i32::MAX.into() => format!("({value}),"),
                LiveValue::Constant(value) => format!("Constant {},", value as u32),
            }));
        }
        assert_eq!(found.len(), 2 * expected.len());
        for (found, expected) in found.iter().zip(expected.iter().cycle()) {
            assert!(expected.contains(found), "{found} is not in {expected}");
        }
        let statepoints = records.iter().filter(|record| record.id == 9);
        for (record, function) in statepoints.zip(binary.addresses("managed")) {
            assert_eq!((record.function, record.frame_size), (function, None), "{flags}");
            assert_eq!(record.address, binary.calls(function)[0].next_ip(), "{flags}");
        }
    }
}
