//! Settings that parse from text: lists, bands, heads, neurons and sizes.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::Serialize;

use super::parsed;
use crate::engine::edges::Input;

/// The most numbers in a list.
const LONGEST: usize = 100_000;

/// A sorted, non-empty list of numbers: `1,2,4`, `1-6` (inclusive), `14:23` (half-open), or several joined by commas.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct List(pub(crate) Vec<usize>);

/// A non-empty list of real numbers, in the order given: `-0.2,0.1,0.2`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Reals(pub(crate) Vec<f64>);

/// A contiguous range of numbers, such as blocks. It is saved as `from:to`.
#[derive(Debug, Clone, PartialEq)]
pub struct Band(pub(crate) Range<usize>);

/// A list of attention heads, each written `block.head`: `12.6,14.2`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Heads(pub(crate) Vec<(usize, usize)>);

/// A list of MLP neurons, each written `block.neuron`: `3.100,5.7`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Neurons(pub(crate) Vec<(usize, usize)>);

/// Path patching's receivers: `logits` (the empty list), or heads with an optional input, `9.9.q,9.6`. Saved as text.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Receivers(pub(crate) Vec<(usize, usize, Option<Input>)>);

/// A number of bytes: `4GB`, `500 MB` or `1.5GiB`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Bytes(pub u64);

parsed!(Reals: Reals, List: Numbers, Band: Numbers, Heads: Heads, Neurons: Neurons, Receivers: Heads, Bytes: Size);

impl From<usize> for List {
    fn from(number: usize) -> Self {
        Self(vec![number])
    }
}

impl FromStr for List {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = BTreeSet::new();
        for part in text.split(',') {
            let number = |text: &str| {
                let parsed = text.trim().parse::<usize>().ok().filter(|&number| number < usize::MAX);
                parsed.ok_or_else(|| {
                    format!("{part:?} is not a number or a range; write a list as 1,2,4 or 1-6 or 14:23")
                })
            };
            let range = match (part.split_once('-'), part.split_once(':')) {
                (Some((from, to)), _) => number(from)?..number(to)? + 1,
                (_, Some((from, to))) => number(from)?..number(to)?,
                _ => number(part)?..number(part)? + 1,
            };
            if range.is_empty() {
                return Err(format!("the range {part:?} is empty; 1-6 includes 6, and 14:23 stops before 23"));
            }
            if range.len() > LONGEST - numbers.len() {
                return Err(format!("a list may have at most {LONGEST} numbers"));
            }
            numbers.extend(range);
        }
        Ok(Self(numbers.into_iter().collect()))
    }
}

/// Writes the list as it could be typed: `1-6` if it is three or more consecutive numbers, and otherwise with commas.
impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0[..] {
            [first, _, .., last] if last - first + 1 == self.0.len() => write!(f, "{first}-{last}"),
            _ => f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
        }
    }
}

impl FromStr for Reals {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let real = |part: &str| {
            let parsed = part.trim().parse::<f64>().ok().filter(|number| number.is_finite());
            parsed.ok_or_else(|| format!("{part:?} is not a number; write a list as -0.2,0.1,0.2"))
        };
        text.split(',').map(real).collect::<Result<Vec<_>, _>>().map(|all| Self(distinct(all)))
    }
}

impl FromStr for Band {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let List(numbers) = text.parse()?;
        let band = numbers[0]..numbers[numbers.len() - 1] + 1;
        if band.len() == numbers.len() { Ok(Self(band)) } else { Err("a band has no gaps; write it as 14:23".into()) }
    }
}

impl fmt::Display for Band {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.start, self.0.end)
    }
}

impl Serialize for Band {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for Heads {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let head = |part: &str| {
            block_and_unit(part).ok_or_else(|| format!("{part:?} is not a head; write block.head, as in 12.6,14.2"))
        };
        sorted_list(text, head).map(Self)
    }
}

impl FromStr for Neurons {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let neuron = |part: &str| {
            block_and_unit(part).ok_or_else(|| format!("{part:?} is not a neuron; write block.neuron, as in 3.100,5.7"))
        };
        sorted_list(text, neuron).map(Self)
    }
}

impl FromStr for Receivers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let receiver = |part: &str| {
            let suffixed = |input: Input| Some((part.trim().strip_suffix(&format!(".{}", input.site()))?, Some(input)));
            let (head, input) = Input::ALL.into_iter().find_map(suffixed).unwrap_or((part, None));
            let parsed = block_and_unit(head).map(|(block, head)| (block, head, input));
            parsed.ok_or_else(|| {
                format!("{part:?} is not a head's input; write `logits` alone, or a list such as 9.9.q,9.6.q")
            })
        };
        if text.trim() == "logits" { Ok(Self(Vec::new())) } else { sorted_list(text, receiver).map(Self) }
    }
}

impl Serialize for Receivers {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let written = |&(block, head, input): &(usize, usize, Option<Input>)| match input {
            Some(input) => format!("{block}.{head}.{}", input.site()),
            None => format!("{block}.{head}"),
        };
        let list = self.0.iter().map(written).collect::<Vec<_>>().join(",");
        serializer.serialize_str(if list.is_empty() { "logits" } else { &list })
    }
}

/// Parses a block and a head or neuron: `7.4`, or `a7.h4` as a circuit names a head.
fn block_and_unit(text: &str) -> Option<(usize, usize)> {
    let text = text.trim();
    let (block, unit) = text.strip_prefix('a').map_or(text.split_once('.'), |head| head.split_once(".h"))?;
    block.parse().ok().zip(unit.parse().ok())
}

fn sorted_list<T: Ord>(text: &str, item: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    Ok(text.split(',').map(item).collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect())
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| c.is_alphabetic()).unwrap_or(lower.len()));
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
        let bytes =
            number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
        bytes
            .filter(|bytes| (1e6..1e18).contains(bytes))
            .map(|bytes| Self(bytes as u64))
            .ok_or_else(|| "write a size of 1 MB or more, as in 4GB or 500MB".into())
    }
}

/// The distinct items, in order of first appearance.
pub(crate) fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().fold(Vec::new(), |mut seen, item| {
        seen.extend((!seen.contains(&item)).then_some(item));
        seen
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_in_powers_of_ten_unless_they_say_otherwise() {
        let sizes = ["4GB", "4g", "500 MB", "1.5GiB", "2000000"].map(|text| text.parse::<Bytes>().unwrap().0);
        assert_eq!(sizes, [4_000_000_000, 4_000_000_000, 500_000_000, 3 << 29, 2_000_000]);
        assert!(["4", "GB", "-1GB", "nanGB", "4XB", "1e400", ""].iter().all(|text| text.parse::<Bytes>().is_err()));
    }

    #[test]
    fn heads_are_not_decimals() {
        assert_eq!("10.10, 10.1".parse(), Ok(Heads(vec![(10, 1), (10, 10)])));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn a_list_holds_what_its_parts_say(parts in prop::collection::vec((0..40usize, 1..6usize, 0..3u8), 1..5)) {
            let written = parts.iter().map(|&(from, count, form)| match form {
                0 => format!("{from}-{}", from + count - 1),
                1 => format!("{from}:{}", from + count),
                _ => (from..from + count).map(|n| n.to_string()).collect::<Vec<_>>().join(", "),
            });
            let expected = (0..50).filter(|n| parts.iter().any(|&(from, count, _)| (from..from + count).contains(n)));
            prop_assert_eq!(written.collect::<Vec<_>>().join(",").parse(), Ok(List(expected.collect())));
        }

        #[test]
        fn any_text_is_refused_or_is_a_short_rising_list(text in "[0-9,:. é-]{0,8}(18446744073709551615)?") {
            if let Ok(List(numbers)) = text.parse() {
                prop_assert!((1..=LONGEST).contains(&numbers.len()) && numbers.is_sorted());
            }
            prop_assert!(text.parse::<Band>().ok().is_none_or(|band| !band.0.is_empty()));
        }
    }
}
