//! The recorded events' attributes, which say what ends each side-band record.

use rustc_hash::FxHashMap;

use super::fields::Fields;
use super::layout::{attr_flag, sample};
use crate::error::Defect;
use crate::limits;

/// The fields of a `perf_event_attr` that decoding needs.
#[derive(Clone, Copy)]
pub(super) struct Attribute {
    pub pmu_type: u32,
    pub config: u64,
    pub sample_type: u64,
    pub flags: u64,
}

impl Attribute {
    pub fn parse(bytes: &[u8]) -> Option<Attribute> {
        let mut fields = Fields(bytes);
        let (pmu_type, _size, config) = (fields.u32()?, fields.u32()?, fields.u64()?);
        let (_period, sample_type, _read_format) = (fields.u64()?, fields.u64()?, fields.u64()?);
        Some(Attribute { pmu_type, config, sample_type, flags: fields.u64()? })
    }

    /// The `sample_type` bits of the fields that end this event's side-band records.
    fn id_fields(&self) -> u64 {
        use sample::*;
        let fields = self.sample_type & (TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER);
        if self.flags & attr_flag::SAMPLE_ID_ALL != 0 { fields } else { 0 }
    }
}

/// Who wrote a record, when and where.
#[derive(Clone, Copy, Default)]
pub(super) struct SampleId {
    pub task: Option<(u32, u32)>,
    pub time_ns: Option<u64>,
    pub cpu: Option<u32>,
}

#[derive(Default)]
pub(super) struct Attributes {
    all: Vec<Attribute>,
    by_id: FxHashMap<u64, Attribute>,
    id_count: usize,
}

impl Attributes {
    pub fn add(&mut self, attribute: Attribute, ids: &[u8]) -> Result<(), Defect> {
        self.all.push(attribute);
        self.id_count += ids.len() / 8;
        limits::ATTRIBUTES.check(self.all.len())?;
        limits::EVENT_IDS.check(self.id_count)?;
        let mut ids = Fields(ids);
        self.by_id.extend(std::iter::from_fn(|| Some((ids.u64()?, attribute))));
        Ok(())
    }

    pub fn of_pmu(&self, pmu_type: u64) -> Option<Attribute> {
        self.all.iter().copied().find(|attribute| u64::from(attribute.pmu_type) == pmu_type)
    }

    /// Splits the payload of a kernel record into its body and its sample id.
    pub fn split<'a>(&self, payload: &'a [u8]) -> Option<(&'a [u8], SampleId)> {
        // Events may differ in their fields only if each record ends with its event's id. Records
        // that perf makes up have id 0, and the first event's fields.
        let mut selected = self.all.first()?.id_fields();
        if selected & sample::IDENTIFIER != 0 {
            let id = u64::from_le_bytes(*payload.last_chunk()?);
            selected = self.by_id.get(&id).map_or(selected, Attribute::id_fields);
        }
        let body_size = payload.len().checked_sub(8 * selected.count_ones() as usize)?;
        let (body, tail) = payload.split_at(body_size);
        let mut tail = Fields(tail);
        let mut take = |bit| if selected & bit != 0 { tail.u64() } else { None };
        let task = take(sample::TID).map(|pair| (pair as u32, (pair >> 32) as u32));
        let (time_ns, _, _) = (take(sample::TIME), take(sample::ID), take(sample::STREAM_ID));
        let cpu = take(sample::CPU).map(|cpu| cpu as u32).filter(|&cpu| cpu != u32::MAX);
        Some((body, SampleId { task, time_ns, cpu }))
    }
}
