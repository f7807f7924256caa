//! Checks against real compilers and linkers, and against the tools that read their output.

mod damage;
mod debug_files;
mod functions;
mod lines;
mod llvm_sections;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSymbol};
use tempfile::TempDir;

use super::debug_files::Finder;
use super::image::Image;
use super::{InlineFrame, SymbolOptions, Warnings};

/// A scratch folder that holds copies of the test programs.
struct Workshop(TempDir);

impl Workshop {
    fn new() -> Self {
        let workshop = Workshop(TempDir::new().unwrap());
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/programs/names");
        for source in fs::read_dir(sources).unwrap().map(Result::unwrap) {
            fs::copy(source.path(), workshop.0.path().join(source.file_name())).unwrap();
        }
        workshop
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a shell script there, and returns what it prints.
    fn run(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.0).env_remove("DEBUGINFOD_URLS");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Builds `shapes.c` and `other.c` into `program`.
    fn shapes(&self, compiler: &str) -> Binary {
        self.run(&format!("{compiler} shapes.c other.c -o program"));
        self.open("program")
    }

    /// The same, but `.debug_info` passes for compressed and cannot be inflated.
    fn shapes_with_unreadable_units(&self, compiler: &str) -> Binary {
        self.shapes(compiler);
        self.run(
            "objcopy --remove-section=.debug_info program
             objcopy --add-section .placeholder=other.c program",
        );
        let mut binary = self.open("program");
        let name = memchr::memmem::rfind(&binary.bytes, b".placeholder").unwrap();
        binary.bytes[name..][..12].copy_from_slice(b".zdebug_info");
        binary
    }

    fn open(&self, name: &str) -> Binary {
        let path = self.path(name);
        let options = SymbolOptions { symfs: None, debuginfod: None };
        let finder = Finder { options, warnings: Warnings::default() };
        Binary { bytes: fs::read(&path).unwrap(), path, finder }
    }
}

struct Binary {
    path: PathBuf,
    bytes: Vec<u8>,
    finder: Finder,
}

impl Binary {
    fn image(&self) -> Image<'_> {
        Image::of_elf(&self.path, &self.bytes, &self.finder)
    }

    /// The addresses of the symbols of one name, in the order of their source files.
    fn addresses(&self, name: &str) -> Vec<u64> {
        let file = object::File::parse(&*self.bytes).unwrap();
        file.symbols().filter(|it| it.name() == Ok(name)).map(|it| it.address()).collect()
    }

    fn address(&self, name: &str) -> u64 {
        *self.addresses(name).first().unwrap_or_else(|| panic!("no symbol {name}"))
    }

    fn instructions(&self, range: std::ops::Range<u64>) -> Vec<iced_x86::Instruction> {
        let elf = super::elf::Elf::parse(&self.bytes);
        let bitness = u32::from(elf.address_size()) * 8;
        iced_x86::Decoder::with_ip(bitness, elf.bytes_in(&range), range.start, 0).iter().collect()
    }

    /// The direct calls in the hot part of the function at `entry`.
    fn calls(&self, entry: u64) -> Vec<iced_x86::Instruction> {
        let mut instructions = self.instructions(self.image().owner(entry).range);
        instructions.retain(|instruction| instruction.is_call_near());
        instructions
    }

    /// The inlining of the store in `inner`, as `function file:line` for each level.
    fn deepest_frames(&self, inlines: u64) -> Vec<String> {
        let addresses: Vec<u64> = (inlines..inlines + 16).collect();
        let frames = self.image().inline_frames(&self.finder, &addresses);
        let describe = |InlineFrame { function, line }: &InlineFrame| {
            let line = line.as_ref().unwrap();
            format!("{function} {}:{}", line.file.rsplit('/').next().unwrap(), line.line)
        };
        frames.iter().max_by_key(|frames| frames.len()).unwrap().iter().map(describe).collect()
    }
}

/// What [`Binary::deepest_frames`] should be: the lines that `shapes.c` marks.
const FRAMES: [&str; 3] = ["inlines shapes.c:21", "outer shapes.c:16", "inner shapes.c:12"];

fn parse_hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}
