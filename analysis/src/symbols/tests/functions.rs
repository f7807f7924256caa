//! Function bounds, aliases, stubs, cold parts and landing pads.

use super::{Binary, Workshop};
use crate::symbols::Role;

fn check_names(binary: &Binary, context: &str) {
    let image = binary.image();
    let main = binary.address("main");
    assert_eq!(image.location(main + 4), "main+0x4", "{context}");
    assert!(image.owner(main).is_entry && !image.owner(main + 1).is_entry, "{context}");
    let count = binary.address("__impl_count");
    assert_eq!(image.name(count).name, "count", "{context}");
    assert_eq!(image.entries().filter(|&entry| entry == count).count(), 1, "{context}");

    let stubs_called_by = |caller| -> Vec<String> {
        let owners =
            binary.calls(caller).into_iter().map(|it| image.owner(it.near_branch_target()));
        let stubs = owners.filter(|owner| owner.role == Role::Stub && owner.is_entry);
        stubs.map(|stub| image.name(stub.entry).name).collect()
    };
    assert_eq!(stubs_called_by(count), ["strlen@plt"], "{context}");
    assert_eq!(stubs_called_by(main), ["dispatched@plt"], "{context}");
}

#[test]
fn names_functions_in_each_kind_of_file() {
    let workshop = Workshop::new();
    for flags in ["", "-no-pie", "-shared -fPIC -Wl,-Bsymbolic,-Ttext-segment=0x7000000"] {
        check_names(&workshop.shapes(&format!("cc -O2 {flags}")), flags);
    }
}

#[test]
#[ignore = "needs lld, mold and gcc-multilib"]
fn names_stubs_from_each_linker() {
    let workshop = Workshop::new();
    workshop.run("gcc -O2 -fcf-protection -c shapes.c other.c");
    let mut cases = vec![
        "-Wl,-z,ibtplt".to_owned(),
        "-fuse-ld=lld -Wl,-z,force-ibt".to_owned(),
        "-fuse-ld=lld -Wl,-z,retpolineplt".to_owned(),
        "-fuse-ld=lld -Wl,-z,retpolineplt,-z,now".to_owned(),
        "-static".to_owned(),
        "-static-pie".to_owned(),
        "-static -fuse-ld=lld".to_owned(),
        "-static -fuse-ld=mold".to_owned(),
    ];
    for linker in ["bfd", "gold", "lld", "mold"] {
        let variants = ["-Wl,-z,lazy", "-Wl,-z,now", "-no-pie", "-Wl,--emit-relocs"];
        cases.extend(variants.map(|flags| format!("-fuse-ld={linker} {flags}")));
    }
    for flags in cases {
        workshop.run(&format!("gcc {flags} shapes.o other.o -o program"));
        check_names(&workshop.open("program"), &flags);
    }
    for flags in ["-m32", "-m32 -fno-pie -no-pie"] {
        check_names(&workshop.shapes(&format!("gcc -O2 {flags}")), flags);
    }
}

#[test]
#[ignore = "needs gcc, lld and mold"]
fn cold_parts_belong_to_their_parents_with_or_without_symbols() {
    let workshop = Workshop::new();
    for linker in ["bfd", "gold", "lld", "mold"] {
        let binary = workshop.shapes(&format!("gcc -O2 -fuse-ld={linker}"));
        workshop.run("strip program -o stripped");
        let stripped = workshop.open("stripped");
        let (parents, colds) = (binary.addresses("twin"), binary.addresses("twin.cold"));
        assert_eq!((parents.len(), colds.len()), (2, 2));
        for (parent, cold) in parents.into_iter().zip(colds) {
            assert_eq!(binary.image().location(cold + 2), "twin.cold+0x2");
            for image in [binary.image(), stripped.image()] {
                let owner = image.owner(cold);
                assert!(owner.is_cold && !owner.is_entry, "{linker}");
                assert_eq!(owner.entry, parent, "{linker}");
                assert_eq!(image.parts(parent), [image.owner(parent).range, owner.range]);
                assert!(!image.entries().any(|entry| entry == cold));
            }
        }
    }
}

#[test]
#[ignore = "needs clang"]
fn llvm_splits_functions_in_two_ways() {
    let workshop = Workshop::new();
    // An outlined function has this name and is called, so it keeps a frame of its own.
    workshop.shapes("clang -O2");
    workshop.run("objcopy --redefine-sym complain=twin.cold.1 program");
    let binary = workshop.open("program");
    let outlined = binary.image().owner(binary.address("twin.cold.1"));
    assert!(outlined.is_entry && !outlined.is_cold);

    let binary = workshop.shapes("clang -O2 -fbasic-block-sections=all");
    let section = binary.image().owner(binary.address("twin.__part.1"));
    assert_eq!((section.entry, section.is_cold), (binary.address("twin"), true));
}

#[test]
fn stripped_files_keep_their_function_bounds() {
    let workshop = Workshop::new();
    let binary = workshop.shapes("cc -O2");
    workshop.run("strip program -o stripped");
    let mut without_sections = workshop.open("stripped");
    // e_shoff, then e_shnum and e_shstrndx
    without_sections.bytes[0x28..0x30].fill(0);
    without_sections.bytes[0x3c..0x40].fill(0);
    for stripped in [workshop.open("stripped"), without_sections] {
        for name in ["main", "inlines", "other", "complain"] {
            let entry = binary.address(name);
            let owner = stripped.image().owner(entry);
            assert!(owner.is_entry);
            assert_eq!(owner.range, binary.image().owner(entry).range);
            assert_eq!(stripped.image().name(entry).name, format!("stripped+{entry:#x}"));
        }
    }
}

#[test]
#[ignore = "needs gcc and glibc"]
fn stripped_thunks_and_resolvers_are_known_by_their_code() {
    let workshop = Workshop::new();
    let binary = workshop.shapes("gcc -O2 -static -fcf-protection=none -mfunction-return=thunk");
    workshop.run("strip program");
    let stripped = workshop.open("program");
    for (name, role) in [
        ("__x86_return_thunk", Role::Stub),
        ("_dl_runtime_resolve_fxsave", Role::Resolver),
        ("_dl_runtime_resolve_xsavec", Role::Resolver),
        ("main", Role::Plain),
    ] {
        for image in [binary.image(), stripped.image()] {
            let owner = image.owner(binary.address(name));
            assert_eq!((owner.role, owner.is_cold), (role, false), "{name}");
        }
    }
}

#[test]
#[ignore = "needs g++ and clang++"]
fn only_calls_inside_try_have_a_landing_pad() {
    let workshop = Workshop::new();
    for compiler in ["g++ -O0", "clang++ -O0"] {
        workshop.run(&format!("{compiler} containers.cpp -o program"));
        let binary = workshop.open("program");
        let image = binary.image();
        let calls = binary.calls(binary.address("guarded"));
        assert_eq!(image.landing_pad(calls[0].next_ip()), None, "{compiler}");
        let pad = image.landing_pad(calls[1].next_ip()).unwrap();
        // The pad lies between the call and the handler, and nothing falls into it.
        let between = binary.instructions(calls[1].ip()..binary.address("in_handler"));
        let before_pad = between.iter().find(|it| it.next_ip() == pad).unwrap();
        assert!(before_pad.is_jmp_short_or_near(), "{compiler}");
    }
}

#[test]
#[ignore = "needs bolt-16"]
fn follows_the_layout_that_bolt_makes() {
    let workshop = Workshop::new();
    workshop.shapes("gcc -O2 -gdwarf-4 -fno-reorder-blocks-and-partition -Wl,--emit-relocs");
    workshop.run(
        "printf 'no_lbr\n1 twin/1 0 9\n1 twin/2 0 9\n1 inlines 0 9\n1 main 0 9\n' > profile
         llvm-bolt-16 program -o bolted -data=profile -update-debug-sections \
             -reorder-blocks=ext-tsp -split-functions -split-strategy=all
         ./bolted",
    );
    let binary = workshop.open("bolted");
    check_names(&binary, "bolted");
    assert_eq!(binary.deepest_frames(binary.address("inlines")), super::FRAMES);
    let colds = binary.addresses("twin.cold.0");
    assert_eq!(colds.len(), 2);
    for (parent, cold) in binary.addresses("twin").into_iter().zip(colds) {
        assert_eq!(binary.image().owner(cold).entry, parent);
        assert_eq!(binary.image().location(cold), "twin.cold.0+0x0");
    }
}

#[test]
#[ignore = "needs go"]
fn stripped_go_programs_keep_their_names() {
    let workshop = Workshop::new();
    workshop.run(
        "echo 'package main; func main() { println(1) }' > main.go
         go build -o program main.go; strip program -o stripped",
    );
    let (binary, stripped) = (workshop.open("program"), workshop.open("stripped"));
    for name in ["main.main", "runtime.mallocgc"] {
        assert_eq!(stripped.image().location(binary.address(name) + 1), format!("{name}+0x1"));
    }
}
