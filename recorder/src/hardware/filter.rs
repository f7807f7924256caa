//! Turns `--filter FUNCTION[@FILE]` into the kernel's address filters.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

use super::problem::Problem;
use crate::error::Error;
use crate::options::{Options, Target};
use crate::os::file_system_of;
use crate::os::launch::find_program;
use crate::procfs::open_regular;

/// The ranges to trace.
#[derive(Default)]
pub(super) struct Filters {
    /// For the kernel. It names files by descriptor, as it cannot parse a path with a space.
    pub for_kernel: String,
    /// The same with real paths, for the recording.
    pub for_readers: Vec<u8>,
    files: Vec<File>,
}

impl Filters {
    /// `limit` is the number of ranges that the processor has.
    pub fn resolve(target: &Target, options: &Options, limit: usize) -> Result<Self, Error> {
        let mut filters = Filters::default();
        let mut count = 0;
        for filter in &options.hardware.filters {
            if limit == 0 {
                return Err(Problem::Unsupported("--filter").into());
            }
            let mut parts = filter.as_bytes().splitn(2, |&byte| byte == b'@');
            let function = &*String::from_utf8_lossy(parts.next().unwrap_or_default());
            let path = match (parts.next(), target) {
                (Some(file), _) => OsStr::from_bytes(file).into(),
                (None, Target::Process { pid, .. }) => format!("/proc/{pid}/exe").into(),
                (None, Target::Command(command)) => find_program(&command[0])?,
            };
            let refusal = |cause: &dyn std::fmt::Display| {
                Error::Refused(format!(
                    "cannot find {function:?} in {path:?}: {cause}; \
                     name a function that `nm -C FILE` lists, as FUNCTION@FILE"
                ))
            };
            let mut file = open_regular(&path).map_err(|cause| refusal(&cause))?;
            let mut image = Vec::new();
            file.read_to_end(&mut image).map_err(|cause| refusal(&cause))?;
            let elf = object::File::parse(&image[..]).map_err(|_| refusal(&"it is not ELF"))?;
            let ranges = ranges_of(&elf, function, options.demangle);
            if ranges.is_empty() {
                return Err(refusal(&"it has no such symbol"));
            }
            if is_on_overlay(&file) {
                return Err(Error::Refused(format!(
                    "--filter cannot be trusted for {path:?}, as Linux may ignore filters on an \
                     overlay file system: copy it to a volume or to /dev/shm"
                )));
            }
            let descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
            let real_path = std::fs::read_link(&descriptor).unwrap_or(path);
            for (offset, size) in ranges {
                let separator = if count == 0 { "" } else { "," };
                let range = format!("{separator}filter {offset:#x}/{size:#x}@");
                filters.for_kernel.extend([&*range, &descriptor]);
                filters
                    .for_readers
                    .extend([range.as_bytes(), real_path.as_os_str().as_bytes()].concat());
                count += 1;
            }
            filters.files.push(file);
        }
        if count > limit {
            return Err(Error::Refused(format!(
                "the filters need {count} address ranges and this processor has {limit}: \
                 name fewer functions, or one overload by its full signature"
            )));
        }
        Ok(filters)
    }
}

/// The file offset and size of each function with this name, and of its cold part.
fn ranges_of(elf: &object::File, function: &str, demangle: fn(&str) -> String) -> Vec<(u64, u64)> {
    let is_named = |symbol: &str| {
        let symbol = symbol.split_once(".cold").map_or(symbol, |(parent, _)| parent);
        let name = demangle(symbol);
        let rest = name.strip_prefix(function);
        symbol == function || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
    };
    let symbols = elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| {
        symbol.kind() == SymbolKind::Text && symbol.size() > 0 && symbol.name().is_ok_and(is_named)
    });
    let mut ranges = Vec::from_iter(symbols.filter_map(|symbol| {
        elf.segments().find_map(|segment| {
            let (start, size) = segment.file_range();
            let offset = symbol.address().checked_sub(segment.address()).filter(|&at| at < size)?;
            Some((start.checked_add(offset)?, symbol.size()))
        })
    }));
    ranges.sort_unstable();
    ranges.dedup();
    ranges
}

/// There Linux 6.1 compares the filter's inode with that of the layer below, and traces nothing.
fn is_on_overlay(file: &File) -> bool {
    file_system_of(file).is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}
