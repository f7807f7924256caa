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
    let name = if !mangled.starts_with("_Z") && !mangled.starts_with("_R") {
        None
    } else if let Ok(rust) = rustc_demangle::try_demangle(mangled) {
        let mut name = Bounded(String::new());
        write!(name, "{rust:#}").ok().map(|()| name.0)
    } else {
        demangle_cpp(mangled).map(|(name, is_whole)| match is_whole {
            true => name,
            false => demangle_with_traits(mangled).unwrap_or(name + "(...)"),
        })
    };
    name.map_or_else(|| symbol.to_owned(), |name| name + suffix)
}

/// The name, and whether the whole symbol was understood.
fn demangle_cpp(mangled: &str) -> Option<(String, bool)> {
    let options = ParseOptions::default().recursion_limit(MAX_NESTING);
    let (parsed, unparsed) =
        BorrowedSymbol::with_tail_and_options(mangled.as_bytes(), &options).ok()?;
    let mut name = Bounded(String::new());
    parsed
        .structured_demangle(&mut name, &DemangleOptions::new().recursion_limit(MAX_NESTING))
        .ok()?;
    Some((name.0, unparsed.is_empty()))
}

/// GCC writes `std::trait<T>::value`, as in the return type of `std::swap`, in a form that the
/// library cannot read: `sr`, a type and a name. A cast has the same operands. So this reads it as
/// `dynamic_cast<std::trait<T>>(value)`, and spells that as it was meant.
fn demangle_with_traits(mangled: &str) -> Option<String> {
    // An expression begins, or `!`, `&&` or `||` does.
    let with_casts = ["X", "nt", "aa", "oo"].iter().fold(mangled.to_owned(), |symbol, before| {
        symbol.replace(&format!("{before}srSt"), &format!("{before}dcSt"))
    });
    let (casts, _) = demangle_cpp(&with_casts).filter(|&(_, is_whole)| is_whole)?;
    let (mut name, mut rest) = (String::new(), &casts[..]);
    // For each open bracket, whether it is a cast's.
    let mut brackets = Vec::new();
    while let Some(at) = rest.find(['<', '>']) {
        let (text, is_open) = (&rest[..at], rest[at..].starts_with('<'));
        rest = &rest[at + 1..];
        if is_open {
            let before_cast = text.strip_suffix("dynamic_cast");
            brackets.push(before_cast.is_some());
            name.extend(before_cast.map_or([text, "<"], |before| [before, ""]));
        } else if brackets.pop()? {
            let member;
            (member, rest) = rest.strip_prefix('(')?.split_once(')')?;
            name.extend([text.trim_end(), "::", member]);
        } else {
            name.extend([text, ">"]);
        }
    }
    brackets.is_empty().then(|| name + rest)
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
            ("a\x1b[2J\nb", "a\u{fffd}[2J\u{fffd}b", "a\u{fffd}[2J\u{fffd}b"),
        ] {
            assert_eq!(names(symbol), (name.to_owned(), key.to_owned()));
        }
    }

    #[test]
    fn keeps_the_parameters_after_gccs_type_traits() {
        assert_eq!(
            demangle(
                "_ZSt14__relocate_a_1IiiENSt9enable_ifIXsrSt24__is_bitwise_relocatableIT_vE5valueE\
                 PS2_E4typeES4_S4_S4_RSaIT0_E"
            ),
            "std::enable_if<std::__is_bitwise_relocatable<int, void>::value, int*>::type \
             std::__relocate_a_1<int, int>(int*, int*, int*, std::allocator<int>&)"
        );
        assert_eq!(demangle("_Z1fIiE?"), "f<int>(...)");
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
}
