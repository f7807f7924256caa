//! Follows one thread of a software recording from branch to branch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use ptprof_decoder::{ItemBlock, Packet};
use rustc_hash::FxHashMap;

/// Instructions up to and including one branch.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: u64,
    pub instructions: u32,
    pub exit: Exit,
}

#[derive(Clone, Copy)]
pub enum Exit {
    Conditional {
        is_taken: bool,
    },
    Direct {
        pushes: Option<u64>,
    },
    Indirect {
        to: u64,
        pushes: Option<u64>,
    },
    Return {
        to: u64,
    },
    SystemCall,
    /// A signal or the end of the thread came before the instruction at this address.
    Cut {
        at: u64,
    },
}

/// A packet that says something about the flow.
#[derive(Clone, Copy, Debug)]
enum Token {
    Bits(u64, u8),
    Target(u64),
    Enable(u64),
    Disable,
    Interrupt(u64),
    End,
}

pub struct Walk<'r> {
    code: &'r BTreeMap<u64, &'r [u8]>,
    /// From each start, the number of instructions and the last of them.
    runs: FxHashMap<u64, (u32, Instruction)>,
    buffers: std::vec::IntoIter<&'r [u8]>,
    bytes: &'r [u8],
    last_ip: u64,
    ahead: Option<Token>,
    bits: (u64, u8),
    returns: Vec<u64>,
    /// `None` while tracing is off.
    ip: Option<u64>,
}

impl<'r> Walk<'r> {
    pub fn new(code: &'r BTreeMap<u64, &'r [u8]>, buffers: Vec<&'r [u8]>) -> Self {
        Walk {
            code,
            runs: FxHashMap::default(),
            buffers: buffers.into_iter(),
            bytes: &[],
            last_ip: 0,
            ahead: None,
            bits: (0, 0),
            returns: Vec::new(),
            ip: None,
        }
    }

    pub fn next(&mut self) -> Result<Option<Run>> {
        let start = match self.ip.take() {
            Some(ip) => ip,
            None => match self.take()? {
                Token::Enable(ip) => ip,
                Token::End => return Ok(None),
                token => bail!("{token:?} while tracing is off"),
            },
        };
        let (instructions, branch) = self.run_at(start)?;
        if let (0, Token::Interrupt(at)) = (self.bits.1, self.peek()?)
            && (start..=branch.ip()).contains(&at)
        {
            self.take()?;
            let Token::Disable = self.take()? else { bail!("no TIP.PGD after a FUP") };
            let instructions = self.decode(start)?.take_while(|next| next.ip() < at).count() as u32;
            return Ok(Some(Run { start, instructions, exit: Exit::Cut { at } }));
        }
        Ok(Some(Run { start, instructions, exit: self.follow(&branch)? }))
    }

    /// The run without its first `count` instructions.
    pub fn skip(&self, run: Run, count: u32) -> Result<Run> {
        let first = self.decode(run.start)?.nth(count as usize).context("the run is shorter")?;
        Ok(Run { start: first.ip(), instructions: run.instructions - count, ..run })
    }

    fn follow(&mut self, branch: &Instruction) -> Result<Exit> {
        let (next, target) = (branch.next_ip(), branch.near_branch_target());
        let is_call = branch.mnemonic() == Mnemonic::Call;
        let pushes = (is_call && target != next).then_some(next);
        self.returns.extend(pushes);
        let (to, exit) = if branch.flow_control() == FlowControl::ConditionalBranch {
            let is_taken = self.bit()?;
            (if is_taken { target } else { next }, Exit::Conditional { is_taken })
        } else if target != 0 {
            (target, Exit::Direct { pushes })
        } else if branch.mnemonic() == Mnemonic::Ret
            && (self.bits.1 > 0 || matches!(self.peek()?, Token::Bits(..)))
        {
            self.bit()?;
            let to = self.returns.pop().context("a compressed return has no call")?;
            (to, Exit::Return { to })
        } else {
            match self.take()? {
                Token::Target(to) if branch.mnemonic() == Mnemonic::Ret => {
                    (to, Exit::Return { to })
                }
                Token::Target(to) => (to, Exit::Indirect { to, pushes }),
                Token::Disable => return Ok(Exit::SystemCall),
                token => bail!("{token:?} at the branch at {:#x}", branch.ip()),
            }
        };
        self.ip = Some(to);
        Ok(exit)
    }

    fn run_at(&mut self, start: u64) -> Result<(u32, Instruction)> {
        if let Some(&run) = self.runs.get(&start) {
            return Ok(run);
        }
        let mut instructions = (1..).zip(self.decode(start)?);
        let run = instructions.find(|(_, last)| last.flow_control() != FlowControl::Next);
        let run = run.with_context(|| format!("no branch after {start:#x}"))?;
        self.runs.insert(start, run);
        Ok(run)
    }

    fn decode(&self, address: u64) -> Result<impl Iterator<Item = Instruction> + 'r> {
        let piece = self.code.range(..=address).next_back();
        let bytes = piece.and_then(|(start, &bytes)| bytes.get((address - start) as usize..));
        let bytes = bytes.with_context(|| format!("no code at {address:#x}"))?;
        Ok(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter())
    }

    fn bit(&mut self) -> Result<bool> {
        if self.bits.1 == 0 {
            let Token::Bits(bits, count) = self.take()? else { bail!("a TNT bit is missing") };
            self.bits = (bits, count);
        }
        self.bits.1 -= 1;
        Ok(self.bits.0 >> self.bits.1 & 1 == 1)
    }

    fn take(&mut self) -> Result<Token> {
        self.peek().inspect(|_| self.ahead = None)
    }

    fn peek(&mut self) -> Result<Token> {
        match self.ahead {
            Some(token) => Ok(token),
            None => self.read().inspect(|&token| self.ahead = Some(token)),
        }
    }

    fn read(&mut self) -> Result<Token> {
        let mut is_in_psb = false;
        loop {
            if self.bytes.is_empty() {
                let Some(bytes) = self.buffers.next() else { return Ok(Token::End) };
                self.bytes = bytes;
                continue;
            }
            let (packet, length) = Packet::parse(self.bytes, ItemBlock::Closed)?;
            self.bytes = &self.bytes[length..];
            if let Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) =
                packet
            {
                self.last_ip = ip.resolve(self.last_ip).unwrap_or(self.last_ip);
            }
            match packet {
                Packet::Psb => (is_in_psb, self.last_ip) = (true, 0),
                Packet::PsbEnd => is_in_psb = false,
                Packet::Tnt { bits, count, .. } => return Ok(Token::Bits(bits, count)),
                Packet::Tip(_) => return Ok(Token::Target(self.last_ip)),
                Packet::TipPge(_) => return Ok(Token::Enable(self.last_ip)),
                Packet::TipPgd(_) => return Ok(Token::Disable),
                Packet::Fup(_) if !is_in_psb => return Ok(Token::Interrupt(self.last_ip)),
                _ => {}
            }
        }
    }
}
