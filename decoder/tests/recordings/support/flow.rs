//! Collects the flow of each thread.

use std::ops::ControlFlow;

use ptprof_decoder::{
    Arrival, Batch, Consumer, DecodeOptions, Event, ExitKind, GapReason, InOrder, Loss, Phrasing,
    Recording, Run, decode,
};

use super::Program;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Run { addresses: Vec<u64>, kind: ExitKind },
    Arrival(Arrival),
    Gap(GapReason),
    Exec,
    PtWrite { value: u64, clock: usize },
}

/// What one thread did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flow {
    pub items: Vec<Item>,
    /// How many phrases the items came in.
    pub phrases: usize,
    /// Where each gap with a known place lies.
    pub gap_addresses: Vec<u64>,
    clock: usize,
}

impl Flow {
    pub fn addresses(&self) -> Vec<u64> {
        let of_run = |item: &Item| match item {
            Item::Run { addresses, .. } => addresses.clone(),
            _ => Vec::new(),
        };
        self.items.iter().flat_map(of_run).collect()
    }

    pub fn gap_reasons(&self) -> impl Iterator<Item = &GapReason> {
        self.items
            .iter()
            .filter_map(|item| if let Item::Gap(reason) = item { Some(reason) } else { None })
    }

    pub fn has_gap(&self, reason: GapReason) -> bool {
        self.gap_reasons().any(|found| *found == reason)
    }

    pub fn gaps(&self) -> usize {
        self.gap_reasons().count()
    }

    /// The value of each PTWRITE, and how many instructions ran before it.
    pub fn ptwrites(&self) -> Vec<(u64, usize)> {
        let of_item = |item: &Item| match *item {
            Item::PtWrite { value, clock } => Some((value, clock)),
            _ => None,
        };
        self.items.iter().filter_map(of_item).collect()
    }

    /// Shows only the first difference.
    #[track_caller]
    pub fn assert_same(&self, other: &Flow) {
        let same = self.items.iter().zip(&other.items).take_while(|(a, b)| a == b).count();
        let near = |flow: &Flow| {
            Vec::from_iter(flow.items.iter().skip(same.saturating_sub(2)).take(5).cloned())
        };
        assert!(
            self.items == other.items,
            "expected {:x?}\n\nfound {:x?}",
            near(self),
            near(other)
        );
    }

    /// The labels of the instructions, with `#overflow` and the like for gaps.
    pub fn text(&self, program: &Program) -> String {
        let mut words = Vec::new();
        for item in &self.items {
            match item {
                Item::Run { addresses, .. } => {
                    words.extend(addresses.iter().map(|&at| program.label(at)))
                }
                Item::Exec => words.push("#exec"),
                Item::Gap(reason) => words.push(match reason {
                    GapReason::Overflow | GapReason::Lost(Loss::Overflow) => "#overflow",
                    GapReason::Lost(Loss::BufferFull) => "#full",
                    GapReason::Lost(Loss::Snapshot) => "#snapshot",
                    GapReason::Lost(Loss::SideBand | Loss::UnknownThread) => "#whose",
                    GapReason::Lost(_) | GapReason::NoSynchronisation => "#lost",
                    GapReason::MissingCode(_) => "#no-code",
                    GapReason::BadPacket(_) | GapReason::BadInstruction => "#bad",
                    GapReason::Mismatch | GapReason::ReturnWithoutCall => "#mismatch",
                    GapReason::EndlessLoop => "#loop",
                    GapReason::TooMuchWork => "#work",
                }),
                Item::Arrival(_) | Item::PtWrite { .. } => {}
            }
        }
        words.join(" ")
    }
}

struct Collector<'a>(&'a InOrder<Vec<Flow>>);

impl Consumer for Collector<'_> {
    fn passes_through(&mut self, entering: &Run, _: &Run) -> bool {
        entering.entry & 1 == 0
    }

    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        batch.in_order(self.0, |flows| {
            for piece in batch.pieces {
                let flow = &mut flows[piece.thread.0 as usize];
                let mut ticks = 0;
                for (steps, event) in piece.stretches() {
                    flow.phrases +=
                        steps.iter().filter(|&&id| !batch.steps.parts(id).is_empty()).count();
                    let with_parts = steps
                        .iter()
                        .flat_map(|id| [std::slice::from_ref(id), batch.steps.parts(*id)]);
                    for step in with_parts.flatten().map(|&id| batch.steps.step(id)) {
                        ticks += usize::from(step.tick.is_some());
                        flow.items.extend(step.arrival.map(Item::Arrival));
                        for run in step.runs.iter().map(|&id| batch.steps.run(id)) {
                            let ran = run.block.instructions().take(run.instructions as usize);
                            let addresses =
                                ran.map(|at| run.entry.wrapping_add(at.offset.into())).collect();
                            flow.items.push(Item::Run { addresses, kind: run.kind });
                            flow.clock += run.instructions as usize;
                        }
                    }
                    flow.items.extend(event.map(|event| match *event {
                        Event::Gap(ref gap) => {
                            flow.gap_addresses.extend(gap.at.map(|at| at.address));
                            Item::Gap(gap.reason.clone())
                        }
                        Event::Exec => Item::Exec,
                        Event::PtWrite { value, ahead, .. } => {
                            Item::PtWrite { value, clock: flow.clock + ahead as usize }
                        }
                    }));
                }
                assert_eq!(ticks, piece.times.len());
            }
        });
        ControlFlow::Continue(())
    }
}

/// The flow of each thread.
pub fn decode_flows(
    recording: &Recording,
    options: &DecodeOptions<'_>,
    workers: usize,
) -> Vec<Flow> {
    let flows = InOrder::new(vec![Flow::default(); recording.threads().len()]);
    decode(recording, options, &mut Vec::from_iter((0..workers).map(|_| Collector(&flows))));
    flows.into_inner()
}

/// The same, having checked that it does not depend on cuts, workers, ticks or phrases.
#[track_caller]
pub fn flows_for_any_cut(recording: &Recording) -> Vec<Flow> {
    let cut = |slice_bytes, batch_bytes, ticks| DecodeOptions {
        slice_bytes,
        batch_bytes,
        ticks,
        phrasing: if batch_bytes < u64::MAX { Phrasing::Framed } else { Phrasing::None },
        ..Default::default()
    };
    let whole = decode_flows(recording, &cut(u64::MAX, u64::MAX, false), 1);
    for (options, workers) in
        [(cut(0, 1, false), 2), (cut(0, u64::MAX, true), 1), (cut(200, 700, true), 2)]
    {
        for (flow, whole) in decode_flows(recording, &options, workers).iter().zip(&whole) {
            whole.assert_same(flow);
        }
    }
    whole
}
