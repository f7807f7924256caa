//! The feature sections of a perf.data file: facts about the machine and the command.

use std::ffi::OsString;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::fields::{Fields, os_string};
use super::layout::{RECORD_HEADER_SIZE, feature, misc};
use crate::config::Cpu;

#[derive(Default)]
pub(crate) struct Features {
    pub build_ids: FxHashMap<PathBuf, Vec<u8>>,
    pub cpu: Option<Cpu>,
    pub hostname: Vec<u8>,
    pub os_release: Vec<u8>,
    /// The recorded program if perf's command line sets it off with `--`, else all of that line.
    pub command: Vec<OsString>,
}

impl Features {
    /// Reads one section. `None` means that it is damaged.
    pub(super) fn read(&mut self, number: u32, section: &[u8]) -> Option<()> {
        fn text<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
            Some(Fields(fields.counted()?).string())
        }
        let mut fields = Fields(section);
        match number {
            feature::BUILD_ID => {
                while !fields.0.is_empty() {
                    let (_, flags, size) = (fields.u32()?, fields.u16()?, fields.u16()?);
                    let size = usize::from(size).checked_sub(RECORD_HEADER_SIZE)?;
                    self.read_build_id(flags, fields.bytes(size)?)?;
                }
            }
            feature::HOSTNAME => self.hostname = text(&mut fields)?.to_vec(),
            feature::OSRELEASE => self.os_release = text(&mut fields)?.to_vec(),
            feature::CPUID => self.cpu = Cpu::parse(text(&mut fields)?),
            feature::CMDLINE => {
                let words = (0..fields.u32()?).map(|_| text(&mut fields).map(os_string));
                self.command = words.collect::<Option<_>>()?;
                if let Some(dashes) = self.command.iter().position(|word| word == "--") {
                    self.command.drain(..=dashes);
                }
            }
            _ => {}
        }
        Some(())
    }

    pub(super) fn read_build_id(&mut self, flags: u16, payload: &[u8]) -> Option<()> {
        let mut fields = Fields(payload);
        let (_pid, padded) = (fields.u32()?, fields.bytes(24)?);
        let size = if flags & misc::BUILD_ID_SIZE != 0 { padded[20].min(20) } else { 20 };
        let id = &padded[..usize::from(size)];
        if id.iter().any(|&byte| byte != 0) {
            self.build_ids.insert(os_string(fields.string()).into(), id.to_vec());
        }
        Some(())
    }
}
