//! Turns symbols into names for people, and into keys that match across builds.

use std::fmt::{self, Write};

use cpp_demangle::{BorrowedSymbol, DemangleOptions, ParseOptions};

/// The names of a function. None holds a control character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    /// Demangled, without Rust's hash: `std::vector<int>::size() const`, `puts@plt`, or
    /// `libc.so.6+0x1234` if there is no symbol.
    pub name: String,
    /// As in the symbol table; empty if there is no symbol.
    pub symbol: String,
    /// The name without the parts that change from build to build.
    pub key: String,
}

/// Substitutions let a short C++ symbol stand for gigabytes. Such a one stays mangled.
const MAX_DEMANGLED_BYTES: usize = 1 << 20;
/// Deep enough for expression templates, and within the 2 MB stack of a worker thread.
const MAX_NESTING: u32 = 400;

impl Name {
    pub(super) fn of_symbol(symbol: &[u8]) -> Name {
        let symbol = printable(symbol);
        let name = demangle(&symbol);
        let stable = without_clone_numbers(&symbol);
        let key = if stable == symbol { name.clone() } else { demangle(&stable) };
        Name { name, symbol, key }
    }

    pub(super) fn without_symbol(name: String) -> Name {
        Name { key: name.clone(), name, symbol: String::new() }
    }
}

/// Makes text that stays on one line and cannot steer a terminal.
pub(super) fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, "\u{fffd}")
}

/// The same for a path, which has to be opened again: a byte that is not UTF-8 becomes `\xe9`.
pub(super) fn printable_path(path: &[u8]) -> String {
    let chunks = path.utf8_chunks().flat_map(|chunk| {
        let valid = printable(chunk.valid().as_bytes()).replace(r"\x", r"\x5cx");
        [valid, chunk.invalid().escape_ascii().to_string()]
    });
    chunks.collect()
}

/// The bytes of a source file's path. They hold no ASCII control character.
pub(crate) fn path_bytes(printable_path: &str) -> Vec<u8> {
    let mut pieces = printable_path.split(r"\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2).unwrap_or_default();
        bytes.extend(u8::from_str_radix(digits, 16).ok().into_iter().chain(rest.bytes()));
    }
    bytes
}

/// The name that a C++ or Rust symbol stands for; any other symbol as it is.
pub fn demangle(symbol: &str) -> String {
    let (mangled, suffix) = symbol.split_at(symbol.find('@').unwrap_or(symbol.len()));
    let mut name = Bounded(String::new());
    let written = if !mangled.starts_with("_Z") && !mangled.starts_with("_R") {
        None
    } else if let Ok(rust) = rustc_demangle::try_demangle(mangled) {
        write!(name, "{rust:#}").ok()
    } else {
        demangle_cpp(mangled, &mut name)
    };
    written.map_or_else(|| symbol.to_owned(), |()| name.0 + suffix)
}

fn demangle_cpp(mangled: &str, name: &mut Bounded) -> Option<()> {
    let options = ParseOptions::default().recursion_limit(MAX_NESTING);
    let (parsed, unparsed) =
        BorrowedSymbol::with_tail_and_options(mangled.as_bytes(), &options).ok()?;
    parsed.structured_demangle(name, &DemangleOptions::new().recursion_limit(MAX_NESTING)).ok()?;
    // The library cannot read some of GCC's `enable_if` return types, that of `std::swap` for one.
    if unparsed.is_empty() { Some(()) } else { name.write_str("(...)").ok() }
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

/// Drops the suffixes of optimised copies, as in `f.isra.0` and `f.llvm.1234`. A piece such as
/// `f.part.1` runs beside `f`, so it loses only its number.
fn without_clone_numbers(symbol: &str) -> String {
    const COPIES: [&str; 6] = ["isra", "constprop", "lto_priv", "llvm", "__uniq", "specialized"];
    const PIECES: [&str; 2] = ["part", "cold"];
    let mut words = symbol.split('.').peekable();
    let mut kept = Vec::from_iter(words.next());
    while let Some(word) = words.next() {
        let is_number = |it: &&str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit());
        let is_copy = COPIES.contains(&word);
        let had_number = (is_copy || PIECES.contains(&word)) && words.next_if(is_number).is_some();
        if !(is_copy && had_number) {
            kept.push(word);
        }
    }
    kept.join(".")
}

/// Whether `wanted` spells a demangled name, perhaps without its parameters, its last template
/// arguments or its return type.
pub fn is_named(name: &str, wanted: &str) -> bool {
    name.match_indices(wanted).any(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + wanted.len()..]);
        let is_return_type = before.ends_with(' ')
            && !before.contains('(')
            && before.matches('<').count() == before.matches('>').count();
        let is_template =
            after.starts_with('<') && !after.split('(').next().is_some_and(|it| it.contains(">::"));
        (before.is_empty() || is_return_type)
            && (after.is_empty() || after.starts_with('(') || is_template)
    })
}

/// Fits a name into `width` characters. Parameter and template lists go first, from the
/// innermost out; then the return type and the like; then the leading qualifiers.
pub fn shorten(name: &str, width: usize) -> String {
    let fits = |text: &str| text.chars().nth(width).is_none();
    let mut short = name.to_owned();
    for (template_depth, keeps_parameters) in [(1, true), (1, false), (0, false)] {
        if fits(&short) {
            return short;
        }
        short = elide_lists(name, template_depth, keeps_parameters);
    }
    if fits(&short) {
        return short;
    }
    short = bare(&short);
    if fits(&short) {
        return short;
    }
    // The end of a qualified name says the most; of any other, the start.
    let characters: Vec<char> = short.chars().collect();
    let Some(room) = width.checked_sub(1) else { return String::new() };
    let head = if short.contains("::") { room / 4 } else { room - room / 4 };
    let tail = &characters[characters.len() - (room - head)..];
    characters[..head].iter().chain(&['…']).chain(tail).collect()
}

/// Leaves only the qualified name, and any offset, of a C++ function whose lists are elided.
fn bare(elided: &str) -> String {
    let lists = ["(…)", "()"].iter().filter_map(|list| elided.rfind(list)).max();
    let Some((name, rest)) = lists.map(|start| elided.split_at(start)) else {
        return elided.into();
    };
    let name = name.replace("(anonymous namespace)::", "");
    let before_operator = name.split("operator").next().unwrap_or_default();
    let name = &name[before_operator.rfind(' ').map_or(0, |space| space + 1)..];
    let offset = rest.find(".cold+").or(rest.find("+0x")).map_or("", |start| &rest[start..]);
    name.replace("<…>", "").replace("(…)", "") + offset
}

/// Replaces the contents of lists with an ellipsis.
fn elide_lists(name: &str, template_depth: usize, keeps_parameters: bool) -> String {
    let mut short = String::new();
    let mut depth = 0usize;
    // The depth of the list that is being left out.
    let mut elided = None;
    let mut rest = name;
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_length(rest).unwrap_or(first.len_utf8()));
        let is_open = matches!(token, "<" | "(");
        if matches!(token, ">" | ")") {
            depth = depth.saturating_sub(1);
            elided = elided.filter(|&list| list != depth);
        }
        if elided.is_none() {
            // Rust's `<T as Trait>::f` begins with the type's name, which is no list.
            let is_kept = match token {
                "<" => short.is_empty() || depth < template_depth,
                _ => keeps_parameters || after.starts_with(')'),
            };
            short.push_str(token);
            if is_open && !is_kept {
                short.push('…');
                elided = Some(depth);
            }
        }
        depth += usize::from(is_open);
        rest = after;
    }
    short
}

/// The length of a leading token whose brackets open or close no list.
fn token_length(text: &str) -> Option<usize> {
    const OPERATORS: [&str; 12] =
        ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "()", "<", ">"];
    if let Some(rest) = text.strip_prefix("operator") {
        return Some("operator".len() + OPERATORS.iter().find(|it| rest.starts_with(**it))?.len());
    }
    ["->", "(anonymous namespace)"].iter().find(|it| text.starts_with(**it)).map(|it| it.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(symbol: &str) -> (String, String) {
        let Name { name, key, .. } = Name::of_symbol(symbol.as_bytes());
        (name, key)
    }

    #[test]
    fn demangles_and_keys() {
        for (symbol, name, key) in [
            ("main", "main", "main"),
            ("_ZN2ns3addEii", "ns::add(int, int)", "ns::add(int, int)"),
            ("_Znwm@plt", "operator new(unsigned long)@plt", "operator new(unsigned long)@plt"),
            ("_Z1fi.isra.0", "f(int) [clone .isra.0]", "f(int)"),
            ("scan.part.3.constprop.7", "scan.part.3.constprop.7", "scan.part"),
            ("_ZN3app4main17h0123456789abcdefE.llvm.123", "app::main", "app::main"),
            ("_RNvCs1234_3app4main", "app::main", "app::main"),
            ("main.init.0", "main.init.0", "main.init.0"),
            ("_Z?", "_Z?", "_Z?"),
            (
                "_ZSt4swapIiENSt9enable_ifIXsrSt6__and_IJbEE5valueEvE4typeERi",
                "std::swap<int>(...)",
                "std::swap<int>(...)",
            ),
            ("a\x1b[2J\nb", "a\u{fffd}[2J\u{fffd}b", "a\u{fffd}[2J\u{fffd}b"),
        ] {
            assert_eq!(names(symbol), (name.to_owned(), key.to_owned()));
        }
    }

    #[test]
    fn huge_symbols_are_harmless() {
        let long = "x".repeat(60_000);
        assert_eq!(names(&format!("_Z60000{long}v")).0, format!("{long}()"));
        let deep = format!("_Z1f{}i{}", "1AI".repeat(15_000), "E".repeat(15_000));
        assert_eq!(names(&deep).0, deep);
        // Each parameter is a pair of the one before: 2^33 copies of `A<int>`.
        let digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVW".chars();
        let doubling: String = digits.map(|it| format!("S_IS{it}_S{it}_E")).collect();
        let doubling = format!("_Z1f1AIiE{doubling}");
        assert_eq!(names(&doubling).0, doubling);
    }

    #[test]
    fn shortens_lists_before_names() {
        let name = "std::map<int, std::pair<int, long>>::find(int const&) const";
        assert_eq!(shorten(name, 60), name);
        assert_eq!(shorten(name, 55), "std::map<int, std::pair<…>>::find(int const&) const");
        assert_eq!(shorten(name, 45), "std::map<int, std::pair<…>>::find(…) const");
        assert_eq!(shorten(name, 30), "std::map<…>::find(…) const");
        assert_eq!(shorten("A<int>::operator<<(std::ostream&)", 20), "A<…>::operator<<(…)");
        assert_eq!(shorten("<Vec<fn() -> u8> as Drop>::drop", 25), "<Vec<…> as Drop>::drop");
        assert_eq!(shorten("alpha::beta::gamma::delta", 13), "alp…ma::delta");
        assert_eq!(
            shorten("void std::sort<int*>(int*) [clone .isra.0]+0x1a", 20),
            "std::sort+0x1a"
        );
        assert_eq!(shorten("bool Less::operator()<int>(int, int) const", 20), "Less::operator()");
        assert_eq!(shorten("A<int>::operator bool() const", 20), "A::operator bool");
        for width in 0..70 {
            assert!(shorten(name, width).chars().count() <= width);
        }
    }
}
