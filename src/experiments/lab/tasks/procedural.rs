//! The procedurally generated tasks. Token ids 1 to 4 are special tokens, and symbol `n` has id `5 + n`.

use super::{Kind, Sample};
use crate::random::Random;

const MARKS: [&str; 4] = ["SEP", "POP", "OP", "="];
pub(super) const SEP: u32 = 1;
const POP: u32 = 2;
const OPERATOR: u32 = 3;
const EQUALS: u32 = 4;
/// How many rows of the cellular automaton are in a sample of `eca`.
pub(super) const GENERATIONS: usize = 6;
/// The most brackets that `shuffle-dyck` leaves open.
const MOST_OPEN: usize = 16;

pub(super) fn symbol(number: usize) -> u32 {
    (1 + MARKS.len() + number) as u32
}

pub(super) fn words(kind: Kind, length: usize, symbols: usize) -> Vec<String> {
    let series = |prefix: &'static str, count: usize| (0..count).map(move |number| format!("{prefix}{number}"));
    let operator = if kind == Kind::Multiplication { "*" } else { "+" };
    let marks = MARKS.map(|mark| if mark == "OP" { operator } else { mark }.to_owned()).into_iter();
    match kind {
        Kind::Dyck | Kind::ShuffleDyck => {
            marks.chain(series("open", symbols)).chain(series("close", symbols)).collect()
        }
        Kind::Haystack => {
            marks.chain(series("", symbols)).chain(series("key", length)).chain(series("ask", length)).collect()
        }
        _ => marks.chain(series("", symbols)).collect(),
    }
}

fn answered(input: Vec<u32>, mark: u32, output: Vec<u32>) -> Sample {
    let start = input.len() + 1;
    Sample::from([input, vec![mark], output].concat(), start)
}

pub(super) fn draw(kind: Kind, length: usize, symbols: usize, random: &mut Random) -> Sample {
    let mut word = |count: usize| (0..count).map(|_| symbol(random.below(symbols))).collect::<Vec<u32>>();
    match kind {
        Kind::Identity | Kind::Set | Kind::Sorting => {
            let input = word(length);
            let firsts = input.iter().enumerate().filter(|&(at, id)| kind != Kind::Set || !input[..at].contains(id));
            let mut output: Vec<u32> = firsts.map(|(_, &id)| id).collect();
            if kind == Kind::Sorting {
                output.sort_unstable();
            }
            answered(input, SEP, output)
        }
        Kind::Copy => Sample::from(word(length / 2).repeat(2), 1),
        Kind::Stack => stack(length, symbols, random),
        Kind::Dyck | Kind::ShuffleDyck => brackets(kind == Kind::Dyck, length, symbols, random),
        Kind::Eca => {
            let mut cells = word(length);
            for at in length..GENERATIONS * length {
                let above = |offset: usize| cells[at - at % length - length + (at + offset) % length] - symbol(0);
                cells.push(symbol(110 >> (4 * above(length - 1) + 2 * above(0) + above(1)) & 1));
            }
            Sample::from(cells, length)
        }
        Kind::Haystack => {
            let (mut keys, count): (Vec<usize>, _) = ((0..length).collect(), 1 + random.below(length));
            let pairs: Vec<[usize; 2]> =
                (0..count).map(|_| [symbols + random.take(&mut keys), random.below(symbols)]).collect();
            let [key, value] = pairs[random.below(count)];
            answered(
                pairs.as_flattened().iter().map(|&number| symbol(number)).collect(),
                symbol(key + length),
                vec![symbol(value)],
            )
        }
        Kind::Addition | Kind::ReversedAddition | Kind::Multiplication => arithmetic(kind, length, random),
        _ => Sample::from(word(length), 1),
    }
}

fn stack(length: usize, symbols: usize, random: &mut Random) -> Sample {
    let mut free = (0..symbols).map(symbol).collect::<Vec<_>>();
    let mut stack = Vec::new();
    let mut input = Vec::new();
    for at in 0..length {
        let pushes = stack.len() <= 1 || random.unit() < if 3 * at < 2 * length { 0.75 } else { 0.25 };
        if pushes && !free.is_empty() {
            stack.push(random.take(&mut free));
            input.extend(stack.last());
        } else {
            free.extend(stack.pop());
            input.push(POP);
        }
    }
    stack.reverse();
    answered(input, SEP, stack)
}

fn brackets(nested: bool, length: usize, types: usize, random: &mut Random) -> Sample {
    let mut open = Vec::new();
    let mut ids = Vec::new();
    for at in 0..length {
        let (most, chance) = if nested { (length - at, 0.49) } else { (MOST_OPEN, 0.5) };
        if open.is_empty() || (open.len() < most && random.unit() < chance) {
            open.push(random.below(types));
            ids.push(symbol(open[open.len() - 1]));
        } else {
            let firsts: Vec<usize> = (0..open.len()).filter(|&at| !nested && !open[..at].contains(&open[at])).collect();
            let closed = if nested { open.len() - 1 } else { firsts[random.below(firsts.len())] };
            ids.push(symbol(types + open.remove(closed)));
        }
    }
    Sample::from(ids, 1)
}

/// An arithmetic sample, padded with zeros. As in Shinnick et al., the result's first digit is not scored.
fn arithmetic(kind: Kind, length: usize, random: &mut Random) -> Sample {
    let [a, b] = [(); 2].map(|()| (0..length).fold(0, |number, _| 10 * number + random.below(10) as u128));
    let digits = |number: u128, count: usize| {
        let places =
            (0..count as u32).map(|at| if kind == Kind::ReversedAddition { at } else { count as u32 - 1 - at });
        places.map(|place| symbol((number / 10u128.pow(place) % 10) as usize)).collect::<Vec<_>>()
    };
    let result = if kind == Kind::Multiplication { digits(a * b, 2 * length) } else { digits(a + b, length + 1) };
    Sample { unscored: 1, ..answered([digits(a, length), vec![OPERATOR], digits(b, length)].concat(), EQUALS, result) }
}
