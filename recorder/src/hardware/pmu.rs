//! The `intel_pt` unit as sysfs describes it, and the configuration that suits it.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ptprof_decoder::perf::layout::pt_config;

use super::problem::Problem;
use crate::os::cpu::cpuid;

const PSB_PERIOD_SHIFT: u32 = 24;
const CYC_THRESHOLD_SHIFT: u32 = 19;

/// What this machine's Intel PT can do.
pub(crate) struct Pmu {
    folder: PathBuf,
    /// The `type` of its events.
    pub event_type: u32,
}

impl Pmu {
    pub fn discover() -> Result<Self, Problem> {
        Self::at(Path::new("/sys/bus/event_source/devices/intel_pt"))
            .ok_or_else(Problem::missing_pmu)
    }

    fn at(folder: &Path) -> Option<Self> {
        Some(Pmu { folder: folder.into(), event_type: read_number(folder.join("type"))? })
    }

    /// Capabilities are hexadecimal, without a prefix. An older kernel lacks the newer ones.
    fn capability(&self, name: &str) -> u32 {
        let text = fs::read_to_string(self.folder.join("caps").join(name)).unwrap_or_default();
        u32::from_str_radix(text.trim(), 16).unwrap_or(0)
    }

    /// From a capability that has a bit for each value allowed: the largest up to `wanted`, else
    /// the smallest.
    fn nearest(&self, capability: &str, wanted: u32) -> u64 {
        let allowed = self.capability(capability);
        let mut preferred = (0..=wanted).rev().chain(wanted + 1..16);
        preferred.find(|value| allowed >> value & 1 != 0).unwrap_or(0).into()
    }

    /// The event's `config`: branches, TSC and MTC at perf's default periods.
    pub fn config(&self, cycles: bool) -> Result<u64, Problem> {
        let mut config = pt_config::TSC;
        // Before the `pt` term existed branches were always on, and both bits were refused.
        if self.folder.join("format/pt").exists() {
            config |= pt_config::PT | pt_config::BRANCH;
        }
        if self.capability("mtc") != 0 {
            let shift = pt_config::MTC_PERIOD.trailing_zeros();
            config |= pt_config::MTC | self.nearest("mtc_periods", 3) << shift;
        }
        let has_cycles = self.capability("psb_cyc") != 0;
        if has_cycles {
            config |= self.nearest("psb_periods", 3) << PSB_PERIOD_SHIFT;
        }
        // PTWRITE is silent unless asked for. The FUP says which instruction wrote.
        if self.capability("ptwrite") != 0 {
            const PTW_WITH_FUP: u64 = 1 << 12 | 1 << 5;
            config |= PTW_WITH_FUP;
        }
        if cycles {
            if !has_cycles {
                return Err(Problem::Unsupported("--cycles"));
            }
            config |= pt_config::CYC | self.nearest("cycle_thresholds", 0) << CYC_THRESHOLD_SHIFT;
        }
        Ok(config)
    }

    /// How many address filters it has.
    pub fn filter_count(&self) -> usize {
        if self.capability("ip_filtering") == 0 {
            return 0;
        }
        self.capability("num_address_ranges") as usize
    }

    pub fn tsc_ctc_ratio(&self) -> (u32, u32) {
        let text = fs::read_to_string(self.folder.join("tsc_art_ratio")).unwrap_or_default();
        let (numerator, denominator) = text.trim().split_once(':').unwrap_or_default();
        numerator.parse().ok().zip(denominator.parse().ok()).unwrap_or_default()
    }

    pub fn max_nonturbo_ratio(&self) -> u32 {
        read_number(self.folder.join("max_nonturbo_ratio")).unwrap_or(0)
    }
}

pub(super) fn read_number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Family, model and stepping.
pub(super) fn processor() -> (u32, u32, u32) {
    let signature = cpuid(1).eax;
    let field = |shift: u32, bits: u32| signature >> shift & ((1 << bits) - 1);
    let family = field(8, 4) + if field(8, 4) == 15 { field(20, 8) } else { 0 };
    (family, field(16, 4) << 4 | field(4, 4), field(0, 4))
}

/// The CPUs that a traced thread may run on.
pub(super) fn online_cpus() -> Result<Vec<u32>, Problem> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    parse_cpu_list(&list).ok_or(Problem::NoDriver)
}

/// Parses a list such as `0-3,8`.
fn parse_cpu_list(list: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for item in list.trim().split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(capabilities: &[(&str, &str)], cycles: bool) -> Result<u64, Problem> {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text| {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("type", "8");
        write("format/pt", "config:0");
        capabilities.iter().for_each(|&(name, text)| write(&format!("caps/{name}"), text));
        Pmu::at(folder.path()).unwrap().config(cycles)
    }

    #[test]
    fn skylake_gets_the_configuration_that_perf_chooses() {
        let skylake =
            [("mtc", "1"), ("mtc_periods", "249"), ("psb_cyc", "1"), ("psb_periods", "3f")];
        assert_eq!(config(&skylake, false).unwrap(), 0x300e601);
        assert_eq!(config(&skylake, true).unwrap(), 0x300e603);
    }

    #[test]
    fn broadwell_has_only_tsc_packets() {
        assert_eq!(config(&[], false).unwrap(), 0x2401);
        assert!(matches!(config(&[], true), Err(Problem::Unsupported("--cycles"))));
    }

    #[test]
    fn a_period_that_is_not_offered_becomes_the_next_larger() {
        assert_eq!(config(&[("mtc", "1"), ("mtc_periods", "240")], false).unwrap(), 0x1a601);
    }

    #[test]
    fn cpu_lists_have_holes() {
        assert_eq!(parse_cpu_list("0-2,5\n"), Some(vec![0, 1, 2, 5]));
        assert_eq!(parse_cpu_list(""), None);
    }
}
