//! Users' text made safe to show, and numbers in words.

/// Escapes control characters escapes, so that text cannot act on a terminal or break XML. Newlines stay.
pub fn plain(text: &str) -> String {
    let is_unsafe =
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}' | '\u{202a}'..='\u{202e}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A token with its white space visible.
pub fn visible(token: &str) -> String {
    let shown = |c: char| match c {
        ' ' => "␣".into(),
        '\n' => "↵".into(),
        '\t' => "⇥".into(),
        _ if c.is_whitespace() || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}') => {
            c.escape_default().to_string()
        }
        _ => c.to_string(),
    };
    if token.is_empty() { "∅".into() } else { plain(&token.chars().map(shown).collect::<String>()) }
}

/// Shortens a text to at most `limit` characters, by leaving out its middle.
pub fn shortened(text: &str, limit: usize) -> String {
    let chars: Vec<char> = text.chars().collect();
    if chars.len() <= limit {
        return text.to_owned();
    }
    chars[..limit / 2].iter().chain(&['…']).chain(&chars[chars.len() + 1 - limit.div_ceil(2)..]).collect()
}

/// Quotes a word for a POSIX shell, if it needs quotes.
pub fn shell_word(word: &str) -> String {
    let is_bare = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,=@+".contains(c));
    if is_bare { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// A setting's value, with no quotes around text.
pub fn of_value(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// A number with at most two decimals, and no trailing zeros.
pub fn brief(number: f64) -> String {
    ((number * 100.0).round() / 100.0 + 0.0).to_string()
}

/// A count with its noun: `1 pair`, `2 pairs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins items as in a sentence: `a`, `a and b`, `a, b and c`.
pub fn listed(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
