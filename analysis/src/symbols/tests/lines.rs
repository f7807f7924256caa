//! Lines and inlining.

use std::fmt::Write;
use std::path::{Component, Path, PathBuf};

use super::{Binary, FRAMES, Workshop};
use crate::symbols::elf::Elf;

#[test]
fn finds_inlined_calls_and_their_lines() {
    let workshop = Workshop::new();
    for flags in ["-gdwarf-4", "-gdwarf-5", "-g -gz", "-g -ffunction-sections -Wl,--gc-sections"] {
        let binary = workshop.shapes(&format!("cc -O2 {flags}"));
        assert_eq!(binary.deepest_frames(binary.address("inlines")), FRAMES, "{flags}");
        let addresses = [binary.address("other"), binary.address("_start")];
        let lines = binary.image().lines(&binary.finder, &addresses);
        let line = lines[0].as_ref().unwrap();
        let source = workshop.path("other.c").canonicalize().unwrap();
        assert_eq!((Path::new(&*line.file), line.line), (&*source, 16), "{flags}");
        assert_eq!(lines[1], None, "{flags}");
    }
}

#[test]
fn lines_of_version_5_need_no_compressed_units() {
    let workshop = Workshop::new();
    let lines = |binary: Binary| {
        let text = Elf::parse(&binary.bytes).section(".text").unwrap().addresses.clone();
        binary.image().lines(&binary.finder, &Vec::from_iter(text.rev()))
    };
    for flags in ["", "-ffunction-sections -Wl,--gc-sections"] {
        let compiler = format!("cc -O2 -gdwarf-5 {flags}");
        let expected = lines(workshop.shapes(&compiler));
        assert!(expected.iter().flatten().count() > 100);
        assert_eq!(lines(workshop.shapes_with_unreadable_units(&compiler)), expected, "{flags}");
    }
    let expected = lines(workshop.shapes("cc -O2 -gdwarf-4"));
    assert_eq!(lines(workshop.shapes("cc -O2 -gdwarf-4 -gz")), expected);
}

#[test]
#[ignore = "needs gcc, clang, llvm and dwz"]
fn reads_each_way_of_storing_dwarf() {
    let workshop = Workshop::new();
    for (compiler, afterwards) in [
        ("gcc -g -flto", ""),
        ("gcc -g -m32", ""),
        ("gcc -g -gdwarf64", ""),
        ("gcc -gdwarf-2", ""),
        ("gcc -g", "objcopy --compress-debug-sections=zlib-gnu program"),
        ("gcc -g", "objcopy --compress-debug-sections=zstd program"),
        ("gcc -g -m32", "objcopy --compress-debug-sections=zlib program"),
        ("gcc -g", "cp program copy; dwz -m shared.debug program copy"),
        ("gcc -gdwarf-4 -gsplit-dwarf", ""),
        ("gcc -gdwarf-5 -gsplit-dwarf", ""),
        ("gcc -gdwarf-5 -gsplit-dwarf -fdebug-types-section", ""),
        ("clang -g -gsplit-dwarf", ""),
        ("clang -gdwarf-4 -gsplit-dwarf", "llvm-dwp -e program -o program.dwp; rm *.dwo"),
        ("clang -gdwarf-5 -gsplit-dwarf", "llvm-dwp -e program -o program.dwp; rm *.dwo"),
        ("clang -g -gsplit-dwarf -fsplit-dwarf-inlining", "rm *.dwo"),
    ] {
        workshop.run("rm -f *.dwo *.dwp");
        workshop.shapes(&format!("{compiler} -O2"));
        workshop.run(afterwards);
        let binary = workshop.open("program");
        let frames = binary.deepest_frames(binary.address("inlines"));
        assert_eq!(frames, FRAMES, "{compiler}; {afterwards}");
    }
}

#[test]
#[ignore = "needs g++, clang++, llvm and libc6-dbg"]
fn agrees_with_llvm_symbolizer() {
    let workshop = Workshop::new();
    for compiler in ["g++ -O2 -g", "clang++ -O2 -g"] {
        workshop.run(&format!("{compiler} containers.cpp -o program"));
        compare(&workshop, &workshop.open("program"), 1);
    }
    compare(&workshop, &workshop.open(workshop.run("cc -print-file-name=libc.so.6").trim()), 23);
}

/// Compares the files and lines of every level, at every `stride`th instruction.
fn compare(workshop: &Workshop, binary: &Binary, stride: usize) {
    let text = Elf::parse(&binary.bytes).section(".text").unwrap().addresses.clone();
    let addresses: Vec<u64> =
        binary.instructions(text).iter().step_by(stride).map(|it| it.ip()).collect();
    let list = addresses.iter().fold(String::new(), |mut list, address| {
        writeln!(list, "{address:#x}").unwrap();
        list
    });
    std::fs::write(workshop.path("addresses"), list).unwrap();
    let command = "llvm-symbolizer --output-style=JSON --no-demangle --obj";
    let answers = workshop.run(&format!("{command} {} < addresses", binary.path.display()));
    assert_eq!(answers.lines().count(), addresses.len());

    let image = binary.image();
    let all_frames = image.inline_frames(&binary.finder, &addresses);
    let lines = image.lines(&binary.finder, &addresses);
    assert!(all_frames.iter().filter(|frames| frames.len() > 1).count() > addresses.len() / 10);
    for ((answer, frames), line) in answers.lines().zip(all_frames).zip(lines) {
        assert_eq!(frames.last().and_then(|frame| frame.line.clone()), line);
        let answer: serde_json::Value = serde_json::from_str(answer).unwrap();
        let levels = answer["Symbol"].as_array().unwrap();
        assert_eq!(frames.len().max(1), levels.len(), "{answer}");
        for (depth, level) in levels.iter().rev().enumerate() {
            let line = frames.get(depth).and_then(|frame| frame.line.as_ref());
            assert_eq!(level["Line"], line.map_or(0, |line| line.line), "{answer}");
            // Where the compiler's folder is relative, LLVM 14 puts it in front twice.
            let file = normal(level["FileName"].as_str().unwrap());
            assert!(line.is_none_or(|line| file.ends_with(&*line.file)), "{line:?} {answer}");
            let symbol = level["FunctionName"].as_str().unwrap();
            if depth > 0 && symbol.starts_with("_Z") {
                assert_eq!(*frames[depth].function, crate::symbols::names::demangle(symbol));
            }
        }
    }
}

fn normal(path: &str) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in Path::new(path).components() {
        if component != Component::ParentDir || !normal.pop() {
            normal.push(component);
        }
    }
    normal
}
