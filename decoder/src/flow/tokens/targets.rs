//! Numbers the targets of TIP packets.

use rustc_hash::FxHashMap;

use super::Token;
use crate::SpaceId;
use crate::flow::graph::View;
use crate::flow::hot::LANES;
use crate::flow::walker::{Bits, Input};

/// A direct-mapped cache of tokens: each entry is an address of the trace above its token.
type Recent = [i64; 1 << 13];

pub(in crate::flow) struct Targets {
    numbers: Numbers,
    /// One for each space whose addresses are translated, and one for all others. The one that was
    /// used last is the last.
    caches: Vec<(Option<SpaceId>, Box<Recent>)>,
}

/// By translated address.
#[derive(Default)]
struct Numbers {
    tokens: FxHashMap<u64, Token>,
    addresses: Vec<u64>,
}

impl Numbers {
    fn is_full(&self) -> bool {
        self.addresses.len() > usize::from(u16::MAX - Token::FIRST_TARGET)
    }
}

impl Targets {
    pub fn new() -> Self {
        Self { numbers: Numbers::default(), caches: Vec::new() }
    }

    /// Once the numbers run out, TIPs to further targets are treated as rare packets.
    pub fn is_full(&self) -> bool {
        self.numbers.is_full()
    }

    pub fn input(&self, token: Token) -> Input {
        match token.0.checked_sub(Token::FIRST_TARGET) {
            Some(index) => {
                Input::Tip { address: self.numbers.addresses[usize::from(index)], bitness: None }
            }
            None if token == Token::TICK => Input::Tick,
            None => Input::Tnt(Bits(token.0 as u8 >> 1)),
        }
    }

    /// For the addresses in the trace of one space.
    pub fn numbering<'a>(&'a mut self, view: View<'a>) -> Numbering<'a> {
        let owner = (view.space() != view.own).then_some(view.own);
        match self.caches.iter().rposition(|cache| cache.0 == owner) {
            Some(index) => self.caches[index..].rotate_left(1),
            None => {
                self.caches.drain(..self.caches.len().saturating_sub(LANES));
                let mut recent = Box::new([0; _]);
                // Zeros would stand for address 0 there.
                recent[0] = 1 << 16;
                self.caches.push((owner, recent));
            }
        }
        let recent = &mut *self.caches.last_mut().expect("it was just put there").1;
        Numbering { recent, numbers: &mut self.numbers, view }
    }
}

pub(in crate::flow) struct Numbering<'a> {
    recent: &'a mut Recent,
    numbers: &'a mut Numbers,
    view: View<'a>,
}

impl Numbering<'_> {
    #[inline(always)]
    pub(super) fn token(&mut self, address: u64) -> Option<Token> {
        let index = (address ^ address >> 13) as usize % self.recent.len();
        let entry = self.recent[index];
        if (entry >> 16) as u64 == address {
            Some(Token(entry as u16))
        } else {
            self.number(address, index)
        }
    }

    #[cold]
    fn number(&mut self, address: u64, index: usize) -> Option<Token> {
        let (numbers, translated) = (&mut *self.numbers, self.view.translate(address));
        let token = match numbers.tokens.get(&translated) {
            Some(&token) => token,
            None if numbers.is_full() => return None,
            None => {
                let token = Token(Token::FIRST_TARGET + numbers.addresses.len() as u16);
                numbers.addresses.push(translated);
                numbers.tokens.insert(translated, token);
                token
            }
        };
        let entry = (address << 16) as i64 | i64::from(token.0);
        if (entry >> 16) as u64 == address {
            self.recent[index] = entry;
        }
        Some(token)
    }
}
