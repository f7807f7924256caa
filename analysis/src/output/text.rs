//! Text from a binary or a user, made safe for terminals and line-based files.

use std::borrow::Cow;

use ptprof_decoder::Recording;

/// Spells out control characters, so that `text` can neither end a line nor steer a terminal.
pub fn one_line(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.into()
}

/// The recorded command, on one line.
pub fn command_line(recording: &Recording) -> String {
    let words: Vec<_> =
        recording.info().command.iter().map(|word| word.to_string_lossy()).collect();
    one_line(&words.join(" ")).into_owned()
}
