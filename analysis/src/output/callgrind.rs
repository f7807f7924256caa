//! Callgrind's format, for KCachegrind and `callgrind_annotate`.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use ptprof_decoder::{ExitKind, ObjectId};
use rustc_hash::FxHashMap;

use super::{command_line, incompleteness, one_line};
use crate::frames::CallKind;
use crate::profile::{CallEdge, Instruction, Profile, Transfer};
use crate::symbols::path_bytes;
use crate::{Analysis, Cost};

/// The buffer is handed on at this size.
const FLUSH_BYTES: usize = 1 << 16;
/// The index of the file that code without debug information is said to be in.
const NO_FILE: u32 = 0;

/// Writes a profile with costs for each instruction and line, calls and jumps.
/// The `Ns` event is there if the profile has time.
pub fn write(analysis: &Analysis<'_>, profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = Writer::new(analysis, profile);
    writer.header()?;

    let mut stretches = vec![Vec::new(); profile.functions.len()];
    let mut start = 0;
    for stretch in
        profile.instructions.chunk_by(|a, b| (a.function, a.at.object) == (b.function, b.at.object))
    {
        stretches[stretch[0].function as usize].push(start..start + stretch.len());
        start += stretch.len();
    }
    let mut calls = vec![Vec::new(); profile.functions.len()];
    profile.call_edges.iter().for_each(|edge| calls[edge.caller as usize].push(edge));
    writer.find_entries(&stretches);

    for (function, (stretches, calls)) in (0..).zip(stretches.iter().zip(&calls)) {
        for &is_nested in writer.nestings(function) {
            writer.function(Activation { function, is_nested }, stretches, calls);
        }
        if writer.text.len() >= FLUSH_BYTES {
            out.write_all(&writer.text)?;
            writer.text.clear();
        }
    }
    writer.text.extend(b"\ntotals:");
    writer.cost(profile.total);
    out.write_all(&writer.text)
}

/// A function as Callgrind lists it: `f`, or `f'2` for all nested activations.
#[derive(Clone, Copy)]
struct Activation {
    function: u32,
    is_nested: bool,
}

#[derive(Clone, Copy, Default)]
struct Position {
    address: u64,
    file: u32,
    line: u32,
}

struct Writer<'a, 'r> {
    analysis: &'a Analysis<'r>,
    profile: &'a Profile,
    text: Vec<u8>,
    /// The file and line of each instruction.
    lines: Vec<(u32, u32)>,
    /// Where each function begins.
    entries: Vec<Position>,
    /// A name is taken out of here when it is first written. After that its id is enough.
    file_names: Vec<Option<Arc<str>>>,
    is_object_named: Vec<bool>,
    is_function_named: Vec<[bool; 2]>,
    /// Of the latest cost line. The next one is relative to it.
    position: Option<Position>,
    file: u32,
}

impl<'a, 'r> Writer<'a, 'r> {
    fn new(analysis: &'a Analysis<'r>, profile: &'a Profile) -> Self {
        let mut file_names = vec![Some("???".into())];
        let mut file_ids: FxHashMap<Arc<str>, u32> = FxHashMap::default();
        let mut latest: Option<(Arc<str>, u32)> = None;
        let lines = profile.lines(analysis.symbols).into_iter().map(|line| {
            let Some(line) = line else { return (NO_FILE, 0) };
            latest.take_if(|latest| !Arc::ptr_eq(&latest.0, &line.file));
            let (_, file) = latest.get_or_insert_with(|| {
                let id = *file_ids.entry(line.file.clone()).or_insert_with(|| {
                    file_names.push(Some(line.file.clone()));
                    file_names.len() as u32 - 1
                });
                (line.file, id)
            });
            (*file, line.line)
        });
        Self {
            analysis,
            profile,
            text: Vec::with_capacity(2 * FLUSH_BYTES),
            lines: lines.collect(),
            entries: Vec::new(),
            file_names,
            is_object_named: vec![false; analysis.recording.objects().len()],
            is_function_named: vec![[false; 2]; profile.functions.len()],
            position: None,
            file: NO_FILE,
        }
    }

    fn header(&mut self) -> io::Result<()> {
        let (recording, scope, text) =
            (self.analysis.recording, &self.analysis.scope, &mut self.text);
        writeln!(
            text,
            "# callgrind format\nversion: 1\ncreator: ptprof {}",
            env!("CARGO_PKG_VERSION")
        )?;
        writeln!(text, "pid: {}\ncmd: {}\npart: 1", recording.info().pid, command_line(recording))?;
        if let Some([thread]) = scope.threads.as_deref() {
            writeln!(text, "thread: {}", recording.threads()[thread.0 as usize].tid)?;
        }
        if let Some(reason) = incompleteness(recording, &self.profile.gaps) {
            writeln!(text, "desc: Incomplete: {reason}")?;
        }
        if let Some(function) = &scope.within {
            writeln!(text, "desc: Within: {}", one_line(function))?;
        }
        writeln!(text, "positions: instr line")?;
        let events = [
            ("Ir", "Instructions executed"),
            ("Bc", "Conditional branches executed"),
            ("Bct", "Conditional branches taken"),
            ("Bi", "Indirect jumps and calls"),
            ("Ns", "Elapsed nanoseconds"),
        ];
        let events = &events[..events.len() - usize::from(self.profile.total.time_ns == 0)];
        for (event, meaning) in events {
            writeln!(text, "event: {event} : {meaning}")?;
        }
        let names: Vec<_> = events.iter().map(|event| event.0).collect();
        write!(text, "events: {}\nsummary:", names.join(" "))?;
        self.cost(self.profile.total);
        Ok(())
    }

    /// A function lies in the file of its entry or, if that did not run, of what did.
    fn find_entries(&mut self, stretches: &[Vec<Range<usize>>]) {
        let entries = self.profile.functions.iter().zip(stretches).map(|(function, stretches)| {
            let address = function.symbol.entry;
            let mut firsts = stretches.iter().map(|stretch| stretch.start);
            let entry =
                firsts.clone().find(|&id| self.profile.instructions[id].at.address == address);
            let (file, line) = entry.or(firsts.next()).map_or((NO_FILE, 0), |id| self.lines[id]);
            Position { address, file, line }
        });
        self.entries = entries.collect();
    }

    fn nestings(&self, function: u32) -> &'static [bool] {
        if self.profile.functions[function as usize].is_recursive {
            &[false, true]
        } else {
            &[false]
        }
    }

    /// The nestings that count for an activation. Code that runs in another function's frame,
    /// as a stub does, gets that frame's nesting, which says nothing about itself.
    fn counted(&self, activation: Activation) -> &'static [bool] {
        match (self.nestings(activation.function).len(), activation.is_nested) {
            (1, _) => &[false, true],
            (_, false) => &[false],
            (_, true) => &[true],
        }
    }

    fn function(
        &mut self,
        activation: Activation,
        stretches: &[Range<usize>],
        calls: &[&CallEdge],
    ) {
        let profile = self.profile;
        self.text.push(b'\n');
        self.object(b"ob=", profile.functions[activation.function as usize].symbol.object);
        self.file = self.entries[activation.function as usize].file;
        self.file_name(b"fl=", self.file);
        self.function_name(b"fn=", activation);
        self.position = None;

        let counted = self.counted(activation);
        for stretch in stretches {
            let first = profile.instructions[stretch.start].at;
            let mut transfers =
                &profile.transfers[profile.transfers.partition_point(|jump| jump.from < first)..];
            for id in stretch.clone() {
                let instruction = &profile.instructions[id];
                let leaving =
                    transfers.iter().take_while(|jump| jump.from <= instruction.at).count();
                let leaving = transfers.split_off(..leaving).unwrap_or_default();
                let cost: Cost = counted.iter().map(|&is_nested| instruction.cost(is_nested)).sum();
                if cost == Cost::default() {
                    continue;
                }
                self.go_to(self.position_of(id));
                self.cost(cost);
                for jump in leaving.iter().filter(|jump| jump.from == instruction.at) {
                    self.jump(activation, instruction, cost.instructions, jump);
                }
            }
        }
        for edge in calls {
            self.call(activation, edge);
        }
    }

    fn jump(
        &mut self,
        from: Activation,
        instruction: &Instruction,
        executions: u64,
        jump: &Transfer,
    ) {
        let count: u64 =
            self.counted(from).iter().map(|&is_nested| jump.count.get(is_nested)).sum();
        if count == 0
            || !matches!(jump.kind, ExitKind::Conditional | ExitKind::Jump | ExitKind::IndirectJump)
        {
            return;
        }
        let Some(id) = self.profile.instruction_id(jump.to) else { return };
        let (function, mut target) = (self.profile.instructions[id].function, self.position_of(id));
        if function != from.function {
            // The format has no jumps between objects, and a tail call is listed as a call.
            let object_of = |function: u32| self.profile.functions[function as usize].symbol.object;
            let edges = &self.profile.call_edges;
            let edge = edges.get(edges.partition_point(|edge| edge.site < instruction.at));
            let is_call = edge
                .is_some_and(|edge| edge.site == instruction.at && edge.kind == CallKind::TailCall);
            if object_of(function) != object_of(from.function)
                || is_call && jump.kind != ExitKind::Conditional
            {
                return;
            }
            // KCachegrind takes the file named here for the function's own.
            let file = self.entries[function as usize].file;
            target =
                if target.file == file { target } else { Position { file, line: 0, ..target } };
        }
        if target.file != self.file {
            self.file_name(b"jfi=", target.file);
        }
        if function != from.function {
            self.function_name(b"jfn=", Activation { function, is_nested: false });
        }
        if jump.kind == ExitKind::Conditional {
            self.number(b"jcnd=", count);
            self.number(b"/", executions);
        } else {
            self.number(b"jump=", count);
        }
        self.text.push(b' ');
        self.coordinates(target);
        self.text.extend(b"\n* *\n");
    }

    fn call(&mut self, caller: Activation, edge: &CallEdge) {
        let unknown = Position {
            address: edge.site.address,
            file: self.entries[edge.caller as usize].file,
            line: 0,
        };
        let site =
            self.profile.instruction_id(edge.site).map_or(unknown, |id| self.position_of(id));
        let entry = self.entries[edge.callee as usize];
        for is_nested in [false, true] {
            let by_caller = self
                .counted(caller)
                .iter()
                .map(|&caller| edge.calls[usize::from(caller)].get(is_nested));
            let Some(calls) = by_caller.reduce(|a, b| a + b).filter(|calls| calls.count > 0) else {
                continue;
            };
            self.switch_file(site.file);
            self.object(b"cob=", self.profile.functions[edge.callee as usize].symbol.object);
            self.file_name(b"cfi=", entry.file);
            self.function_name(b"cfn=", Activation { function: edge.callee, is_nested });
            self.number(b"calls=", calls.count);
            self.text.push(b' ');
            self.coordinates(entry);
            self.text.push(b'\n');
            self.go_to(site);
            self.cost(calls.inclusive);
        }
    }

    fn position_of(&self, instruction: usize) -> Position {
        let (file, line) = self.lines[instruction];
        Position { address: self.profile.instructions[instruction].at.address, file, line }
    }

    fn switch_file(&mut self, file: u32) {
        if std::mem::replace(&mut self.file, file) != file {
            self.file_name(b"fi=", file);
        }
    }

    /// Begins a cost line.
    fn go_to(&mut self, position: Position) {
        self.switch_file(position.file);
        self.coordinates(position);
        self.position = Some(position);
    }

    fn coordinates(&mut self, position: Position) {
        // KCachegrind reads a difference as 32 bits.
        let distance =
            |from: Position| i32::try_from(position.address.wrapping_sub(from.address) as i64).ok();
        match self.position.and_then(|from| Some((distance(from)?, from.line))) {
            Some((distance, line)) => {
                self.difference(distance.into());
                self.text.push(b' ');
                self.difference(i64::from(position.line) - i64::from(line));
            }
            None => {
                self.text.extend(format!("{:#x}", position.address).as_bytes());
                self.number(b" ", position.line.into());
            }
        }
    }

    fn difference(&mut self, difference: i64) {
        match difference {
            0 => self.text.push(b'*'),
            ..0 => self.number(b"-", difference.unsigned_abs()),
            _ => self.number(b"+", difference.unsigned_abs()),
        }
    }

    /// Ends a line with the counts, but for trailing zeros.
    fn cost(&mut self, cost: Cost) {
        let counts =
            [cost.instructions, cost.conditionals, cost.taken, cost.indirect, cost.time_ns];
        for &count in &counts[..=counts.iter().rposition(|&count| count != 0).unwrap_or(0)] {
            self.number(b" ", count);
        }
        self.text.push(b'\n');
    }

    #[inline(always)]
    fn number(&mut self, prefix: &[u8], number: u64) {
        self.text.extend_from_slice(prefix);
        match number {
            0..10 => self.text.push(b'0' + number as u8),
            _ => self.text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
        }
    }

    fn object(&mut self, key: &[u8], object: ObjectId) {
        let is_named = std::mem::replace(&mut self.is_object_named[object.0 as usize], true);
        let path = &self.analysis.recording.objects()[object.0 as usize].path;
        self.name(
            key,
            object.0,
            (!is_named).then(|| one_line(&path.to_string_lossy()).as_bytes().into()),
        );
    }

    fn file_name(&mut self, key: &[u8], file: u32) {
        let name = self.file_names[file as usize].take();
        self.name(key, file, name.map(|name| path_bytes(&name)));
    }

    fn function_name(&mut self, key: &[u8], Activation { function, is_nested }: Activation) {
        let is_named = &mut self.is_function_named[function as usize][usize::from(is_nested)];
        let name = (!std::mem::replace(is_named, true)).then(|| {
            let name =
                self.analysis.symbols.name(self.profile.functions[function as usize].symbol).name;
            format!("{}{}", one_line(&name), if is_nested { "'2" } else { "" }).into_bytes()
        });
        self.name(key, 2 * function + u32::from(is_nested), name);
    }

    fn name(&mut self, key: &[u8], index: u32, name: Option<Vec<u8>>) {
        self.text.extend_from_slice(key);
        self.number(b"(", u64::from(index) + 1);
        self.text.push(b')');
        if let Some(name) = name {
            self.text.push(b' ');
            // Without a name the line would only refer to the id.
            self.text.extend_from_slice(if name.trim_ascii().is_empty() { b"???" } else { &name });
        }
        self.text.push(b'\n');
    }
}
