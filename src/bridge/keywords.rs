//! Our messages name flags. In Python they name keywords.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::commands::{Form, all_settings};

/// What is known of the flags of one name, in all commands.
#[derive(Default)]
struct Known {
    is_switch: bool,
    choices: BTreeSet<String>,
}

static KNOWN: LazyLock<BTreeMap<String, Known>> = LazyLock::new(|| {
    let mut all = BTreeMap::<String, Known>::new();
    for setting in all_settings() {
        let known = all.entry(setting.name.replace('_', "-")).or_default();
        known.is_switch |= setting.form == Form::Switch;
        known.choices.extend(setting.choices);
    }
    all.entry("device".into()).or_default().choices.extend(["auto", "cpu", "cuda"].map(String::from));
    all
});

/// The parser's `'--n <N>'`, or a flag in a sentence with the word that follows it.
static FLAG: LazyLock<Regex> = LazyLock::new(|| {
    let of_parser = r"'?--(?<parsed>[a-z][a-z-]*) <[^ >]+>(?:\.\.\.)?'?|'--(?<quoted>[a-z][a-z-]*)'";
    let in_sentence = r"--(?<flag>[a-z][a-z-]*)(?: (?<word>\w(?:[\w:,./=-]*[\w=])?))?";
    Regex::new(&format!("(?<before>^|[ (<|\n])(?:{of_parser}|{in_sentence})")).expect("the pattern is a constant")
});

/// Python reserves `from` and `with`.
fn keyword(flag: &str) -> String {
    let reserved = if ["from", "with"].contains(&flag) { "_" } else { "" };
    format!("{}{reserved}", flag.replace('-', "_"))
}

fn rewritten(found: &Captures) -> Option<String> {
    let before = &found["before"];
    if let Some(flag) = found.name("parsed").or(found.name("quoted")) {
        return KNOWN.contains_key(flag.as_str()).then(|| format!("{before}`{}`", keyword(flag.as_str())));
    }
    let known = KNOWN.get(&found["flag"])?;
    let name = keyword(&found["flag"]);
    let is_value = |word: &str| {
        let is_numeric = word.starts_with(|c: char| c.is_ascii_digit());
        is_numeric || word.contains('=') || known.choices.contains(word.split(':').next().unwrap_or(word))
    };
    Some(match found.name("word").map(|word| word.as_str()) {
        Some(word) if !known.is_switch && word.parse::<f64>().is_ok() => format!("{before}`{name}={word}`"),
        Some(word) if !known.is_switch && is_value(word) => format!("{before}`{name}=\"{word}\"`"),
        word => {
            let value = if known.is_switch { "=True" } else { "" };
            format!("{before}`{name}{value}`{}", word.map_or(String::new(), |word| format!(" {word}")))
        }
    })
}

/// `give --max-depth 4` becomes ``give `max_depth=4` ``. What is no flag of ours stays as it is.
pub fn with_keywords(text: &str) -> String {
    FLAG.replace_all(text, |found: &Captures| rewritten(found).unwrap_or_else(|| found[0].to_owned())).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_keywords_with_their_values() {
        for (flags, keywords) in [
            ("invalid value '0' for '--n <N>': it must be", "invalid value '0' for `n`: it must be"),
            ("not provided: --data <FILE>", "not provided: `data`"),
            ("not provided: <--heads <LIST>|--mlps <LIST>>", "not provided: <`heads`|`mlps`>"),
            ("'--no-eval' cannot be used with '--test <FILE>'", "`no_eval` cannot be used with `test`"),
            ("--with mean and --with resample need --pairs.", r#"`with_="mean"` and `with_="resample"` need `pairs`."#),
            ("give --max-depth 4 --lr 3e-3 --depths 1-3.", r#"give `max_depth=4` `lr=3e-3` `depths="1-3"`."#),
            ("another --out, or --force it (--keep all)", r#"another `out`, or `force=True` it (`keep="all"`)"#),
            ("--set pairs=a/b.csv: no", r#"`set="pairs=a/b.csv"`: no"#),
            ("--memory is 2; --device cuda:1", r#"`memory` is 2; `device="cuda:1"`"#),
            ("`cargo build --release`, a--n and \"--n\"", "`cargo build --release`, a--n and \"--n\""),
        ] {
            assert_eq!(with_keywords(flags), keywords);
        }
    }
}
