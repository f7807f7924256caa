//! The translations of one address space, and the branches between them.
//!
//! Threads run all the while. New code is complete before one store makes it reachable, and dead
//! code stays intact, only unreachable, until the whole cache is cleared.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use iced_x86::InstructionInfoFactory;

use super::assembler::{Assembler, Exit};
use super::emit::{Emitted, emit};
use super::fragment::{Fragment, MAX_LENGTH};
use super::marks::Mark;
use crate::os::PAGE_SIZE;
use crate::software::runtime::block::Action;
use crate::software::runtime::label;
use crate::software::runtime::shared::{CodeMemory, TABLE_ENTRIES};

/// Ends a list. The first element of each vector of list nodes is unused.
const NONE: u32 = 0;

/// Puts the addresses of one page in neighbouring buckets. Translation works through a page or two
/// at a time, and would otherwise spend much of its time on misses of the processor's cache.
#[derive(Default)]
struct NearbyHasher(u64);

impl Hasher for NearbyHasher {
    fn write(&mut self, bytes: &[u8]) {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let address = u64::from_ne_bytes(bytes.try_into().expect("the keys are addresses"));
        let bucket = ((address / PAGE_SIZE).wrapping_mul(ODD) >> 32) + address % PAGE_SIZE / 8;
        // The table takes its bucket from the low bits, and compares the high ones first.
        self.0 = address.wrapping_mul(ODD) & !0 << 40 | bucket;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// An address that direct branches lead to.
#[derive(Clone, Copy, Default)]
struct Entry {
    /// The offset of its translation or, until there is one, of a stub; 0 for neither.
    code: u32,
    is_translated: bool,
    /// The list of branches that lead here.
    links: u32,
}

#[derive(Clone, Copy, Default)]
struct Link {
    site: u32,
    /// The translation that holds the branch.
    owner: u32,
    next: u32,
}

/// Where indirect branches to an address land. Pads whose addresses end alike form a chain.
#[derive(Clone, Copy, Default)]
struct Pad {
    address: u64,
    code: u32,
    /// The branch to the next pad.
    site: u32,
    next: u32,
}

struct Translation {
    source: Range<u64>,
    /// Its part of `Cache::entry_addresses`.
    entries: Range<u32>,
    pad: u32,
    is_alive: bool,
}

/// How a fragment will be entered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Direct,
    /// By an indirect branch that is waiting for it.
    Indirect,
    /// Perhaps by an indirect branch, later.
    IndirectAhead,
}

/// The code cache.
pub struct Cache {
    code: Assembler,
    emitted: Emitted,
    entries: HashMap<u64, Entry, BuildHasherDefault<NearbyHasher>>,
    entry_addresses: Vec<u64>,
    links: Vec<Link>,
    pads: Vec<Pad>,
    /// The first pad for each entry of the lookup table.
    chains: Vec<u32>,
    translations: Vec<Translation>,
    /// Live translations by the page on which they start.
    by_page: BTreeMap<u64, Vec<u32>>,

    /// What has been added and not published: exits with their owners,
    new_exits: Vec<(Exit, u32)>,
    /// entries that older branches wait for,
    awaited: Vec<Entry>,
    /// and pads.
    new_pads: Vec<(u32, Way)>,
}

impl Cache {
    /// `memory` starts with the runtime.
    pub fn new(memory: CodeMemory) -> Self {
        let mut cache = Cache {
            code: Assembler::new(memory),
            emitted: Emitted::default(),
            entries: HashMap::default(),
            entry_addresses: Vec::new(),
            links: Vec::new(),
            pads: Vec::new(),
            chains: Vec::new(),
            translations: Vec::new(),
            by_page: BTreeMap::new(),
            new_exits: Vec::new(),
            awaited: Vec::new(),
            new_pads: Vec::new(),
        };
        cache.clear();
        cache
    }

    /// Drops all translations. No thread may be in one, or about to enter one.
    pub fn clear(&mut self) {
        self.code.clear();
        self.entries.clear();
        self.entry_addresses.clear();
        self.links = vec![Link::default()];
        self.pads = vec![Pad::default()];
        self.chains = vec![NONE; TABLE_ENTRIES];
        self.translations.clear();
        self.by_page.clear();
        for index in 0..=u16::MAX {
            self.code.memory.set_table_entry(index, label::missing_pad());
        }
    }

    /// Whether another fragment is sure to fit, and the stubs of every entry after it.
    pub fn has_room(&self) -> bool {
        const FRAGMENT: usize = 256 * MAX_LENGTH;
        self.code.room() as usize > FRAGMENT + 32 * (self.entries.len() + self.new_exits.len())
    }

    pub fn mark_at(&self, offset: u32) -> Option<Mark> {
        self.code.mark_at(offset)
    }

    /// The offset at which a direct branch enters `address`.
    pub fn entry(&self, address: u64) -> Option<u32> {
        self.entries.get(&address).filter(|entry| entry.is_translated).map(|entry| entry.code)
    }

    pub fn has(&self, address: u64, way: Way) -> bool {
        if way == Way::Direct {
            return self.entry(address).is_some();
        }
        let new = self.new_pads.iter().map(|&(pad, _)| pad);
        self.chain(address).chain(new).any(|pad| self.pads[pad as usize].address == address)
    }

    fn chain(&self, address: u64) -> impl Iterator<Item = u32> {
        let first = self.chains[usize::from(address as u16)];
        std::iter::successors(Some(first), |&pad| Some(self.pads[pad as usize].next))
            .take_while(|&pad| pad != NONE)
    }

    /// Translates a planned fragment, and returns its exits. Nothing leads to it until
    /// [`Cache::publish`].
    pub fn add(
        &mut self,
        fragment: &Fragment,
        way: Way,
        info: &mut InstructionInfoFactory,
    ) -> &[Exit] {
        emit(&mut self.code, info, fragment, way != Way::Direct, &mut self.emitted);
        let (id, source) = (self.translations.len() as u32, fragment.range());
        let first_entry = self.entry_addresses.len() as u32;
        for &(address, code) in &self.emitted.entries {
            let entry = self.entries.entry(address).or_default();
            if !entry.is_translated {
                (entry.code, entry.is_translated) = (code, true);
                self.entry_addresses.push(address);
                if entry.links != NONE {
                    self.awaited.push(*entry);
                }
            }
        }
        let pad = self.emitted.pad.map_or(NONE, |(code, site)| {
            self.pads.push(Pad { address: source.start, code, site, next: NONE });
            self.new_pads.push((self.pads.len() as u32 - 1, way));
            self.pads.len() as u32 - 1
        });
        self.new_exits.extend(self.emitted.exits.iter().map(|&exit| (exit, id)));
        self.by_page.entry(source.start / PAGE_SIZE).or_default().push(id);
        let entries = first_entry..self.entry_addresses.len() as u32;
        self.translations.push(Translation { source, entries, pad, is_alive: true });
        &self.emitted.exits
    }

    /// Completes what has been added, and then lets threads reach it.
    pub fn publish(&mut self) {
        for (Exit { site, target }, owner) in self.new_exits.drain(..) {
            let entry = self.entries.entry(target).or_default();
            if entry.code == 0 {
                entry.code = self.code.stub(target, Action::MissingEntry as u32);
            }
            self.code.memory.patch(site, entry.code);
            self.links.push(Link { site, owner, next: entry.links });
            entry.links = self.links.len() as u32 - 1;
        }
        while let Some(entry) = self.awaited.pop() {
            let mut link = entry.links;
            while link != NONE {
                self.code.memory.patch(self.links[link as usize].site, entry.code);
                link = self.links[link as usize].next;
            }
        }
        while let Some((pad, way)) = self.new_pads.pop() {
            // A pad that may never be used goes behind the others.
            let address = self.pads[pad as usize].address;
            let previous = self.chain(address).last().filter(|_| way == Way::IndirectAhead);
            if previous.is_none() {
                self.set_next_pad(Some(pad), address, self.chains[usize::from(address as u16)]);
            }
            self.set_next_pad(previous, address, pad);
        }
    }

    /// Makes `next` follow `previous` in the chain for `address`, or start it.
    fn set_next_pad(&mut self, previous: Option<u32>, address: u64, next: u32) {
        let code = if next == NONE { label::missing_pad() } else { self.pads[next as usize].code };
        match previous {
            Some(previous) => {
                let previous = &mut self.pads[previous as usize];
                previous.next = next;
                self.code.memory.patch(previous.site, code);
            }
            None => {
                self.chains[usize::from(address as u16)] = next;
                self.code.memory.set_table_entry(address as u16, code);
            }
        }
    }

    /// Makes the translations that overlap `range` unreachable, and returns whether there were
    /// any. Everything must have been published.
    pub fn invalidate(&mut self, range: Range<u64>) -> bool {
        let mut dying = Vec::new();
        let pages = range.start.saturating_sub(MAX_LENGTH as u64) / PAGE_SIZE
            ..range.end.div_ceil(PAGE_SIZE);
        for (_, ids) in self.by_page.range_mut(pages) {
            dying.extend(ids.extract_if(.., |id| {
                let source = &self.translations[*id as usize].source;
                source.start < range.end && range.start < source.end
            }));
        }
        for &id in &dying {
            let Translation { ref entries, pad, .. } = self.translations[id as usize];
            for index in entries.clone() {
                self.unlink(self.entry_addresses[index as usize]);
            }
            if pad != NONE {
                let Pad { address, next, .. } = self.pads[pad as usize];
                let previous = self.chain(address).take_while(|&other| other != pad).last();
                self.set_next_pad(previous, address, next);
            }
        }
        // Only now, so that a thread in one of them cannot pass on to another.
        for &id in &dying {
            self.translations[id as usize].is_alive = false;
        }
        !dying.is_empty()
    }

    /// Points the live branches to `address` at a stub, and forgets the dead ones.
    fn unlink(&mut self, address: u64) {
        let entry = self.entries.get_mut(&address).expect("translated addresses have entries");
        let mut id = std::mem::take(entry).links;
        while id != NONE {
            let link = &mut self.links[id as usize];
            let next = link.next;
            if self.translations[link.owner as usize].is_alive {
                if entry.code == 0 {
                    entry.code = self.code.stub(address, Action::MissingEntry as u32);
                }
                self.code.memory.patch(link.site, entry.code);
                link.next = std::mem::replace(&mut entry.links, id);
            }
            id = next;
        }
    }
}
