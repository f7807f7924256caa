//! Reads Callgrind files with `positions: instr line`, ours and Valgrind's.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

#[derive(Clone, Debug, Default)]
pub struct Place {
    pub object: String,
    pub file: String,
    pub function: String,
    pub address: u64,
    pub line: u64,
}

#[derive(Debug)]
pub struct Call {
    pub from: Place,
    pub to: Place,
    pub count: u64,
    pub inclusive: Vec<u64>,
}

#[derive(Debug)]
pub struct Jump {
    pub from: Place,
    pub to: Place,
    pub taken: u64,
    /// Of a conditional jump.
    pub executed: Option<u64>,
}

/// Each cost has one count for each event.
#[derive(Debug, Default)]
pub struct CallgrindFile {
    pub events: Vec<String>,
    pub summary: Vec<u64>,
    pub totals: Vec<u64>,
    pub costs: Vec<(Place, Vec<u64>)>,
    pub calls: Vec<Call>,
    pub jumps: Vec<Jump>,
}

/// Adds up the values of equal keys.
pub fn tally<K: Ord>(pairs: impl IntoIterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::new();
    pairs.into_iter().for_each(|(key, value)| *sums.entry(key).or_default() += value);
    sums
}

impl CallgrindFile {
    pub fn read(path: &Path) -> Self {
        let text = std::fs::read_to_string(path).unwrap();
        let mut reader = Reader::default();
        let mut lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        while let Some(line) = lines.next() {
            match line.find([':', '=']).map(|at| (&line[..=at], line[at + 1..].trim())) {
                Some((key @ ("calls=" | "jump=" | "jcnd="), value)) => {
                    reader.transfer(key, value, lines.next().unwrap());
                }
                Some((key, value)) => reader.setting(key, value),
                None => {
                    let cost = reader.cost_line(line);
                    reader.file.costs.push((reader.here.clone(), cost));
                }
            }
        }
        reader.file
    }

    pub fn instructions_by<K: Ord>(&self, key: impl Fn(&Place) -> K) -> BTreeMap<K, u64> {
        tally(self.costs.iter().map(|(place, cost)| (key(place), cost[0])))
    }
}

#[derive(Default)]
struct Reader {
    file: CallgrindFile,
    /// By table and id.
    names: HashMap<(&'static str, String), String>,
    here: Place,
    /// How the next call's or jump's target differs from `here`, by table.
    target: HashMap<&'static str, String>,
}

impl Reader {
    fn setting(&mut self, key: &str, value: &str) {
        match key {
            "positions:" => assert_eq!(value, "instr line"),
            "events:" => self.file.events = value.split(' ').map(String::from).collect(),
            "summary:" => self.file.summary = self.counts(value.split(' ')),
            "totals:" => self.file.totals = self.counts(value.split(' ')),
            "ob=" => self.here.object = self.name("object", value),
            "fl=" | "fi=" | "fe=" => self.here.file = self.name("file", value),
            "fn=" => self.here.function = self.name("function", value),
            "cob=" => self.aim("object", value),
            "cfi=" | "cfl=" | "jfi=" => self.aim("file", value),
            "cfn=" | "jfn=" => self.aim("function", value),
            _ => assert!(key.ends_with(':'), "unknown line {key}{value}"),
        }
    }

    fn aim(&mut self, table: &'static str, value: &str) {
        let name = self.name(table, value);
        self.target.insert(table, name);
    }

    fn name(&mut self, table: &'static str, value: &str) -> String {
        let (id, name) = value.split_once(')').unwrap();
        let key = (table, id.to_owned());
        if let Some(name) = name.strip_prefix(' ') {
            assert_eq!(self.names.insert(key.clone(), name.to_owned()), None, "{id}) is taken");
        }
        self.names[&key].clone()
    }

    fn transfer(&mut self, key: &str, value: &str, source: &str) {
        let mut words = value.split(' ');
        let mut counts = words.next().unwrap().split('/').map(|count| count.parse().unwrap());
        let (count, executed) = (counts.next().unwrap(), counts.next());
        assert_eq!(executed.is_some(), key == "jcnd=", "{key}{value}");
        let mut to = self.moved(&mut words);
        to.object = self.target.remove("object").unwrap_or(to.object);
        to.file = self.target.remove("file").unwrap_or(to.file);
        to.function = self.target.remove("function").unwrap_or(to.function);

        let (inclusive, from) = (self.cost_line(source), self.here.clone());
        match key {
            "calls=" => self.file.calls.push(Call { from, to, count, inclusive }),
            _ => self.file.jumps.push(Jump { from, to, taken: count, executed }),
        }
    }

    fn cost_line(&mut self, line: &str) -> Vec<u64> {
        let mut words = line.split_whitespace();
        self.here = self.moved(&mut words);
        self.counts(words)
    }

    /// `here`, at the position in the next two words.
    fn moved<'a>(&self, words: &mut impl Iterator<Item = &'a str>) -> Place {
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).unwrap(),
            None => text.parse().unwrap(),
        };
        let [address, line] = [self.here.address, self.here.line].map(|last| {
            let word = words.next().unwrap();
            match word.split_at(1) {
                ("*", "") => last,
                ("+", distance) => last + number(distance),
                ("-", distance) => last - number(distance),
                _ => number(word),
            }
        });
        Place { address, line, ..self.here.clone() }
    }

    fn counts<'a>(&self, words: impl Iterator<Item = &'a str>) -> Vec<u64> {
        let mut counts: Vec<_> = words.map(|word| word.parse().unwrap()).collect();
        assert!(counts.len() <= self.file.events.len());
        counts.resize(self.file.events.len(), 0);
        counts
    }
}
