//! Encodes packets.

use ptprof_decoder::packet::PSB;

use super::Program;

#[derive(Default)]
pub struct Trace {
    pub bytes: Vec<u8>,
    last_ip: u64,
}

impl Trace {
    pub const TIP: u8 = 0x0d;
    pub const PGE: u8 = 0x11;
    pub const PGD: u8 = 0x01;
    pub const FUP: u8 = 0x1d;

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend(bytes);
        self
    }

    pub fn psb(&mut self) -> &mut Self {
        self.last_ip = 0;
        self.raw(&PSB)
    }

    /// The IP forms that can give `address` now, shortest first, each with its payload's size.
    pub fn forms(&self, address: u64) -> Vec<(u8, usize)> {
        let shares = |bits: u32| address >> bits == self.last_ip >> bits;
        let is_canonical = (address << 16) as i64 >> 16 == address as i64;
        let all = [
            (1, 2, shares(16)),
            (2, 4, shares(32)),
            (3, 6, is_canonical),
            (4, 6, shares(48)),
            (6, 8, true),
        ];
        all.into_iter().filter(|form| form.2).map(|(form, size, _)| (form, size)).collect()
    }

    pub fn ip_in_form(&mut self, opcode: u8, address: u64, (form, size): (u8, usize)) -> &mut Self {
        self.last_ip = address;
        self.raw(&[opcode | form << 5]).raw(&address.to_le_bytes()[..size])
    }

    pub fn ip(&mut self, opcode: u8, address: u64) -> &mut Self {
        self.ip_in_form(opcode, address, self.forms(address)[0])
    }

    pub fn tnt(&mut self, outcomes: &[bool], is_long: bool) -> &mut Self {
        let marked = outcomes.iter().fold(1, |bits, &taken| bits << 1 | u64::from(taken));
        match is_long {
            true => self.raw(&[0x02, 0xa3]).raw(&marked.to_le_bytes()[..6]),
            false => self.raw(&[u8::try_from(marked << 1).unwrap()]),
        }
    }

    pub fn tsc(&mut self, tsc: u64) -> &mut Self {
        self.raw(&[0x19]).raw(&tsc.to_le_bytes()[..7])
    }

    /// Reads words such as `on:a tnt:tn tip:b fup:c pgd`. `on:a` is a PSB+ with tracing on at `a`,
    /// `off` one with tracing off, and `stop:a` an interrupt at `a` that is not traced.
    pub fn parse(text: &str, program: &Program) -> Vec<u8> {
        let mut trace = Trace::default();
        text.split_whitespace().for_each(|word| trace.word(word, program));
        trace.bytes
    }

    fn word(&mut self, word: &str, program: &Program) {
        let (name, value) = word.split_once(':').unwrap_or((word, ""));
        let mut expand = |text: String| text.split(' ').for_each(|word| self.word(word, program));
        match name {
            "on" => return expand(format!("psb mode:64 fup:{value} psbend")),
            // libipt forgets the last address at an overflow, so the next is sent whole.
            "ovf" => return expand("hex:02f3 whole".into()),
            "whole" => return self.last_ip = 0,
            "off" => return expand("psb psbend".into()),
            "stop" => return expand(format!("fup:{value} pgd")),
            _ => {}
        }
        let outcomes: Vec<bool> = value.chars().map(|outcome| outcome == 't').collect();
        let number = || value.parse::<u64>().unwrap();
        match (name, value) {
            ("psb", _) => self.psb(),
            ("psbend", _) => self.raw(&[0x02, 0x23]),

            ("mode", "64") => self.raw(&[0x99, 0x01]),
            ("mode", "32") => self.raw(&[0x99, 0x02]),
            ("tsx", "commit") => self.raw(&[0x99, 0x20]),
            ("tsx", "begin") => self.raw(&[0x99, 0x21]),
            ("tsx", "abort") => self.raw(&[0x99, 0x22]),
            ("pip", _) => self.raw(&[0x02, 0x43, 0, 1, 0, 0, 0, 0]),
            ("tnt", _) => self.tnt(&outcomes, outcomes.len() > 6),
            ("pgd", "") => self.raw(&[Self::PGD]),
            ("pgd", _) => self.ip(Self::PGD, program.address(value)),
            ("pge", _) => self.ip(Self::PGE, program.address(value)),
            ("tip", _) => self.ip(Self::TIP, program.address(value)),
            ("fup", _) => self.ip(Self::FUP, program.address(value)),
            ("tsc", _) => self.tsc(number()),
            ("ptw", _) => self.raw(&[0x02, 0x32]).raw(&number().to_le_bytes()),
            ("ptw+", _) => self.raw(&[0x02, 0xb2]).raw(&number().to_le_bytes()),
            ("hex", _) => self.raw(&hex(value)),
            _ => panic!("unknown packet {word}"),
        };
    }
}

pub fn hex(digits: &str) -> Vec<u8> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    digits.as_bytes().chunks(2).map(byte).collect()
}
