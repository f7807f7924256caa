//! Random executions of random programs, encoded with every freedom that the hardware has.

use ptprof_decoder::{DecodeOptions, Phrasing};

use crate::support::{
    Op, PerfFile, Program, Random, Settings, Trace, decode_flows, flows_for_any_cut,
};

/// Instructions of each length that cannot be mistaken for branches.
const PLAIN: [&[u8]; 5] = [
    &[0x90],
    &[0xf3, 0xa4],
    &[0x48, 0x01, 0xc3],
    &[0xb8, 0xc3, 0xe8, 0x74, 0xff],
    &[0x48, 0xb8, 0x02, 0x82, 0x02, 0x82, 0x02, 0x82, 0x02, 0x82],
];

/// Direct jumps and calls only go forward, since no trace can tell how often a cycle of them ran.
fn random_program(random: &mut Random) -> Program {
    let count = 4 + random.below(150);
    let mut ops = Vec::new();
    for index in 0..count {
        let later = index + 1 + random.below((count - index).min(20));
        ops.push(match random.below(20) {
            // libipt's output cannot show whether a branch to the next instruction was taken.
            0..5 => Op::Conditional(
                Some(random.below(count)).filter(|&to| to != index + 1).unwrap_or(0),
            ),
            5 => Op::Jump(later),
            6 | 7 => Op::Call(later),
            8 => Op::IndirectJump,
            9 => Op::IndirectCall,
            10..13 => Op::Return,
            13 if random.one_in(2) => Op::Syscall,
            13 => Op::PtWrite,
            _ => Op::Plain(PLAIN[random.below(PLAIN.len())].to_vec()),
        });
    }
    ops.push(Op::IndirectJump);
    Program::new(ops)
}

/// A processor that chooses at random wherever the manual lets it.
struct Processor<'a> {
    random: &'a mut Random,
    trace: Trace,
    outcomes: Vec<bool>,
    deferred: Vec<u64>,
    /// The calls since the PSB, up to 64.
    calls: Vec<usize>,
    tsc: u64,
    tnt_capacity: usize,
    defers: bool,
    compresses_returns: bool,
}

impl Processor<'_> {
    fn filler(&mut self) {
        match self.random.below(12) {
            0 => self.trace.raw(&vec![0; 1 + self.random.below(20)]),
            1 => self.trace.raw(&[0x59, self.random.word() as u8]),
            2 => self.trace.raw(&[self.random.word() as u8 & 0xf8 | 3]),
            3 => self.trace.raw(&[0xff, 0x81, self.random.word() as u8 & 0xfe]),
            _ => &mut self.trace,
        };
    }

    fn ip(&mut self, opcode: u8, address: u64) {
        let forms = self.trace.forms(address);
        let form = forms[if self.random.one_in(3) { self.random.below(forms.len()) } else { 0 }];
        self.trace.ip_in_form(opcode, address, form);
        self.filler();
    }

    fn flush(&mut self) {
        if !self.outcomes.is_empty() {
            self.trace.tnt(&self.outcomes, self.outcomes.len() > 6 || self.random.one_in(20));
            self.outcomes.clear();
            self.filler();
        }
        for target in std::mem::take(&mut self.deferred) {
            self.ip(Trace::TIP, target);
        }
    }

    fn outcome(&mut self, is_taken: bool) {
        self.outcomes.push(is_taken);
        if self.outcomes.len() == self.tnt_capacity || self.random.one_in(30) {
            self.flush();
        }
    }

    fn target(&mut self, address: u64, may_defer: bool) {
        if may_defer && self.defers && !self.random.one_in(8) {
            self.deferred.push(address);
        } else {
            self.flush();
            self.ip(Trace::TIP, address);
        }
    }

    fn call(&mut self, return_to: usize) {
        self.calls.push(return_to);
        self.calls.drain(..self.calls.len().saturating_sub(64));
    }

    fn time(&mut self) {
        self.tsc += self.random.below(1000) as u64;
        self.trace.tsc(self.tsc);
    }

    fn psb(&mut self, at: Option<u64>) {
        self.flush();
        self.calls.clear();
        self.trace.psb();
        let first = self.random.below(3);
        for fact in (first..first + 3).map(|fact| fact % 3) {
            match (fact, at) {
                (0, _) => self.time(),
                (1, _) => _ = self.trace.raw(&[0x99, 0x01]),
                (_, Some(address)) => self.ip(Trace::FUP, address),
                (_, None) => {}
            }
        }
        self.trace.raw(&[0x02, 0x23]);
    }

    /// Goes into a kernel that is not traced, and comes back at `address`.
    fn visit_kernel(&mut self, address: u64) {
        self.flush();
        self.trace.raw(&[Trace::PGD]);
        match self.random.below(6) {
            0 => self.psb(None),
            1 => self.time(),
            2 => _ = self.trace.raw(&[0x99, 0x01]),
            _ => self.filler(),
        }
        self.ip(Trace::PGE, address);
    }

    fn locate(&mut self, address: u64) {
        self.flush();
        self.ip(Trace::FUP, address);
    }
}

pub struct Execution {
    pub file: PerfFile,
    addresses: Vec<u64>,
    ptwrites: Vec<(u64, usize)>,
    /// The two reference decoders part ways after a return that is not compressed.
    #[cfg_attr(not(feature = "libipt"), expect(dead_code))]
    suits_libipt: bool,
}

/// With `is_habitual` the run is long, and most branches go the way they always do.
pub fn random_execution(seed: u64, is_habitual: bool) -> Execution {
    let random = &mut Random::new(seed);
    let program = random_program(random);
    let (count, address) = (program.ops.len(), |index: usize| program.addresses[index]);
    let (steps, calm) =
        if is_habitual { (1_500_000, 20_000) } else { (random.below(3000), 8 << random.below(8)) };
    let suits_libipt = random.one_in(2);
    let mut cpu = Processor {
        trace: Trace::default(),
        outcomes: Vec::new(),
        deferred: Vec::new(),
        calls: Vec::new(),
        tsc: 1,
        tnt_capacity: [1, 6, 6, 47][random.below(4)],
        defers: random.one_in(2),
        compresses_returns: !random.one_in(4),
        random,
    };
    let (mut at, mut addresses, mut ptwrites) = (0, Vec::new(), Vec::new());
    cpu.psb(Some(address(at)));
    for _ in 0..steps {
        let choice = if is_habitual && !cpu.random.one_in(30) {
            Random::new(seed << 16 | at as u64).word()
        } else {
            cpu.random.word()
        };
        let anywhere = (choice >> 1) as usize % count;
        match cpu.random.below(calm) {
            0 => cpu.psb(Some(address(at))),
            event @ 1..=3 => {
                cpu.locate(address(at));
                at = if event == 1 { at } else { anywhere };
                match event {
                    3 => cpu.target(address(at), false),
                    _ => cpu.visit_kernel(address(at)),
                }
                continue;
            }
            4 => {
                cpu.flush();
                cpu.time();
            }
            _ => {}
        }

        addresses.push(address(at));
        let next = at + 1;
        at = match program.ops[at] {
            Op::Plain(_) => next,
            Op::Jump(target) => target,
            Op::Call(target) => {
                if target != next {
                    cpu.call(next);
                }
                target
            }
            Op::Conditional(target) => {
                let is_taken = choice & 1 == 1;
                cpu.outcome(is_taken);
                if is_taken { target } else { next }
            }
            Op::IndirectJump | Op::IndirectCall => {
                if program.ops[at] == Op::IndirectCall {
                    cpu.call(next);
                }
                cpu.target(address(anywhere), true);
                anywhere
            }
            Op::Return => match cpu.calls.pop() {
                Some(back) if cpu.compresses_returns && !cpu.random.one_in(10) => {
                    cpu.outcome(true);
                    back
                }
                back => {
                    let target = back.filter(|_| cpu.random.one_in(2)).unwrap_or(anywhere);
                    cpu.target(address(target), false);
                    if suits_libipt {
                        cpu.calls.clear();
                    }
                    target
                }
            },
            Op::Syscall => {
                cpu.visit_kernel(address(next));
                next
            }
            Op::PtWrite => {
                let (value, has_fup) = (cpu.random.word(), cpu.random.one_in(2));
                ptwrites.push((value, addresses.len() - 1));
                cpu.flush();
                cpu.trace.raw(&[0x02, if has_fup { 0xb2 } else { 0x32 }]).raw(&value.to_le_bytes());
                if has_fup {
                    cpu.locate(address(at));
                }
                next
            }
        };
    }
    cpu.locate(address(at));
    cpu.trace.raw(&[Trace::PGD]);

    let mut file = PerfFile::running(&program, &Settings { has_time: true, ..Settings::default() });
    let (trace, mut written) = (&cpu.trace.bytes, 0);
    let starts = ptprof_decoder::Packets::at(trace, 0).map(|(offset, _)| offset);
    for end in starts.filter(|&start| start > 0 && cpu.random.one_in(100)).chain([trace.len()]) {
        file.thread_trace(written, &trace[written..end]);
        written = end;
    }
    Execution { file, addresses, ptwrites, suits_libipt }
}

/// Names the seed if a test fails.
pub struct Seed(pub u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}", self.0);
        }
    }
}

#[test]
fn random_executions_decode_to_the_truth() {
    for seed in (0..300).map(Seed) {
        let execution = random_execution(seed.0, false);
        let flow = flows_for_any_cut(&execution.file.open()).remove(0);
        assert_eq!(flow.gaps(), 0);
        assert!(flow.addresses() == execution.addresses);
        assert_eq!(flow.ptwrites(), execution.ptwrites);

        #[cfg(feature = "libipt")]
        if execution.suits_libipt {
            let intels =
                flows_for_any_cut(&execution.file.open_with(ptprof_decoder::Decoder::Libipt));
            flow.assert_same(&intels[0]);
        }
    }
}

#[test]
fn long_executions_decode_to_the_truth_in_phrases() {
    let mut phrases = 0;
    for seed in (0..6).map(Seed) {
        let execution = random_execution(seed.0, true);
        let options = DecodeOptions {
            phrasing: if seed.0 % 3 == 0 { Phrasing::Any } else { Phrasing::Framed },
            ticks: seed.0 % 2 == 1,
            // Phrases are learnt between batches.
            batch_bytes: 1 << 16,
            ..DecodeOptions::default()
        };
        let flow = decode_flows(&execution.file.open(), &options, 1).remove(0);
        assert!(flow.gaps() == 0 && flow.addresses() == execution.addresses);
        assert_eq!(flow.ptwrites(), execution.ptwrites);
        phrases += flow.phrases;
    }
    assert!(phrases > 1000, "only {phrases} phrases");
}
