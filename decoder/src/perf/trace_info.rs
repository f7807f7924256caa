//! The AUXTRACE_INFO record, which with the trace's attribute gives its settings.

use std::ops::Range;
use std::path::PathBuf;

use super::attributes::Attributes;
use super::fields::{Fields, os_string};
use super::layout::{attr_flag, pt_config, pt_info};
use crate::config::{Cpu, TraceConfig, TscConversion};
use crate::errata::Errata;
use crate::error::Defect;

/// The record's array. Words that an old perf did not write are 0.
#[derive(Default)]
pub(crate) struct TraceInfo {
    words: [u64; pt_info::FILTER_LENGTH + 1],
    /// The address filters, as they were given to the kernel.
    pub filter_text: Vec<u8>,
}

/// One entry of the kernel's filter syntax, `filter 0x1130/0x20@/bin/prog`.
pub(crate) struct FileFilter {
    pub path: Option<PathBuf>,
    /// File offsets, or addresses if there is no file.
    pub range: Range<u64>,
    pub stops: bool,
}

impl TraceInfo {
    /// Gives `None` for another kind of trace.
    pub(super) fn parse(payload: &[u8]) -> Option<TraceInfo> {
        let mut fields = Fields(payload);
        let (kind, _spare) = (fields.u32()?, fields.u32()?);
        let words = std::array::from_fn(|_| fields.u64().unwrap_or(0));
        let has_filters = words[pt_info::FILTER_LENGTH] != 0;
        let filter_text = if has_filters { fields.string().to_vec() } else { Vec::new() };
        (kind == pt_info::KIND).then_some(TraceInfo { words, filter_text })
    }

    pub fn is_snapshot(&self) -> bool {
        self.words[pt_info::IS_SNAPSHOT] != 0
    }

    /// The settings, all but the filters.
    pub(super) fn config(
        &self,
        attributes: &Attributes,
        cpu: Option<Cpu>,
    ) -> Result<TraceConfig, Defect> {
        use pt_info::*;
        let words = &self.words;
        let attribute = attributes.of_pmu(words[PMU_TYPE]).ok_or(Defect::NoTrace)?;
        let bits = attribute.config;
        let branches_off = bits & (pt_config::PT | pt_config::BRANCH) == pt_config::PT;
        if branches_off || bits & pt_config::NOTNT != 0 {
            return Err(Defect::NoBranches);
        }
        let setting = |mask: u64| (bits & mask).unbounded_shr(mask.trailing_zeros());
        let is_on = |index: usize| setting(words[index]) != 0;
        Ok(TraceConfig {
            cpu,
            errata: Errata::of(cpu),
            return_compression: !is_on(NORETCOMP_MASK),
            has_time: is_on(TSC_MASK) && words[HAS_TIME_ZERO] != 0,
            tsc_conversion: TscConversion {
                shift: words[TIME_SHIFT].min(63) as u32,
                mult: words[TIME_MULT],
                zero: words[TIME_ZERO],
            },
            mtc_period: is_on(MTC_MASK).then(|| setting(words[MTC_PERIOD_MASK]) as u8 & 15),
            tsc_ctc_ratio: (words[TSC_CTC_NUMERATOR] as u32, words[TSC_CTC_DENOMINATOR] as u32),

            max_nonturbo_ratio: words[MAX_NONTURBO_RATIO] as u8,
            traces_kernel: attribute.flags & attr_flag::EXCLUDE_KERNEL == 0,
            filters: Vec::new(),
        })
    }

    /// ptprof writes real paths, which may hold the kernel's separators. So an entry ends only
    /// where another begins.
    pub fn filters(&self) -> impl Iterator<Item = FileFilter> {
        let text = self.filter_text.as_slice();
        let mut starts = (0..text.len())
            .filter(|&at| (at == 0 || is_separator(&text[at - 1])) && action(&text[at..]).is_some())
            .peekable();
        let entries = std::iter::from_fn(move || {
            let (start, end) = (starts.next()?, starts.peek());
            Some(&text[start..end.map_or(text.len(), |next| next - 1)])
        });
        entries.filter_map(FileFilter::parse)
    }
}

fn is_separator(byte: &u8) -> bool {
    b" ,\n".contains(byte)
}

/// If `text` begins with an entry: whether its action is other than `filter`, and what follows.
fn action(text: &[u8]) -> Option<(bool, &[u8])> {
    ["filter ", "start ", "stop "].into_iter().find_map(|action| {
        let place = text.strip_prefix(action.as_bytes())?;
        place.first()?.is_ascii_digit().then_some((action != "filter ", place))
    })
}

impl FileFilter {
    fn parse(entry: &[u8]) -> Option<FileFilter> {
        let (stops, place) = action(entry)?;
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => text.parse().ok(),
        };
        let mut parts = place.splitn(2, |&byte| byte == b'@');
        let (start, size) = str::from_utf8(parts.next()?).ok()?.split_once('/')?;
        let start = number(start)?;
        Some(FileFilter {
            path: parts.next().map(|path| os_string(path).into()),
            range: start..start.checked_add(number(size)?)?,
            stops,
        })
    }
}
