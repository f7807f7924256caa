//! Shortens demangled names for a terminal.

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
    use super::shorten;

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
