//! Where a program's lines are among its tokens. This goes by the tokenizer's offsets and never by counting, since
//! tokenizers merge `(b` or `)\n`, and may add a first token with no text.

use std::ops::Range;

use super::format::Filled;
use super::{Format, Program};
use crate::Result;
use crate::checkpoint::Tokenizer;
use crate::error::{input, require, setting};

/// Where a program's lines are among its tokens. Chains count from 0, and levels from 1.
pub struct Spans {
    pub(crate) ids: Vec<u32>,
    pub(crate) chains: usize,
    pub(crate) depth: usize,
    /// The lines' spans, chain by chain and in order of level.
    lines: Vec<Span>,
    /// Every token after the last line.
    pub(crate) query: Span,
}

#[derive(Clone, Default)]
pub(crate) struct Span {
    /// The positions of the line's tokens, including the line's end.
    pub tokens: Range<usize>,
    /// The last token of the right-hand side.
    pub pointer: usize,
    /// The index of the line in [`Program::lines`].
    pub index: usize,
    /// The bytes of the right-hand side in the prompt.
    pub(super) value_bytes: Range<usize>,
    /// Each token's place in its template, which is comparable across programs.
    pub roles: Vec<InTemplate>,
}

/// A token's place in its template.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InTemplate {
    /// Where the token ends, with the name, the value and any relation counted as one byte each.
    pub slot: usize,
    /// The field that the token is in: `name`, `value` or `relation`, or `None` for the template's own text.
    pub part: Option<&'static str>,
}

impl Spans {
    /// Locates a program's lines among its tokens. `format` must be the format that the program is written in.
    pub fn new(program: &Program, format: &Format, tokenizer: &Tokenizer) -> Result<Self> {
        let (Some(depth), Some(query), false) = (program.depth, &program.query, program.lines.is_empty()) else {
            return Err(input!(
                "this command needs each program's `depth`, `query` and `lines`, as `chainprobe programs` writes them"
            ));
        };
        let body = format.body(&program.lines, query);
        require!(
            program.prompt.ends_with(&body),
            "a program's prompt is not its `lines` in this {}; name its own",
            setting("format")
        );
        let chains = program.candidates.len();
        check_chains(program, chains, depth)?;

        let encoding = tokenizer.encode_prompt(&program.asked())?;
        let overlapping = |bytes: Range<usize>| {
            let overlaps = |span: &Range<usize>| span.start < bytes.end && span.end > bytes.start;
            let found = encoding.spans.iter().position(overlaps).zip(encoding.spans.iter().rposition(overlaps));
            found.map(|(first, last)| first..last + 1).ok_or_else(|| input!("the tokenizer drops part of a program"))
        };
        // A token counts only up to `end`, since one may run on into the next line.
        let roles = |tokens: Range<usize>, start: usize, filled: &Filled, end: usize| {
            encoding.spans[tokens].iter().map(|span| role(&(span.start..span.end.min(end)), start, filled)).collect()
        };
        let mut lines = vec![Span::default(); chains * depth];
        let mut start = program.prompt.len() - body.len();
        let mut next_token = 0;
        for (index, line) in program.lines.iter().enumerate() {
            let filled = format.line(line);
            let tokens = overlapping(start..start + filled.text.len())?;
            let value_bytes = start + filled.value.start..start + filled.value.end;
            let pointer = overlapping(value_bytes.clone())?.end - 1;
            let roles = roles(tokens.clone(), start, &filled, start + filled.text.len());
            (start, next_token) = (start + filled.text.len(), tokens.end);
            lines[line.chain * depth + line.level - 1] = Span { tokens, pointer, index, value_bytes, roles };
        }
        let tokens = next_token..encoding.ids.len();
        let query = Span {
            roles: roles(tokens.clone(), start, &format.query(&program.lines, query), usize::MAX),
            tokens,
            ..Span::default()
        };
        Ok(Self { ids: encoding.ids, chains, depth, lines, query })
    }

    /// The tokens of the program's prompt.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The positions of a line's tokens, its end included. `None` if there is no such line.
    pub fn tokens(&self, chain: usize, level: usize) -> Option<Range<usize>> {
        self.find(chain, level).map(|line| line.tokens.clone())
    }

    /// The position of the last token of a line's right-hand side: its pointer, or at level 1 its root.
    pub fn pointer(&self, chain: usize, level: usize) -> Option<usize> {
        self.find(chain, level).map(|line| line.pointer)
    }

    /// The positions of every token after the last line.
    pub fn query(&self) -> Range<usize> {
        self.query.tokens.clone()
    }

    fn find(&self, chain: usize, level: usize) -> Option<&Span> {
        (chain < self.chains && (1..=self.depth).contains(&level)).then(|| self.line(chain, level))
    }

    pub(crate) fn line(&self, chain: usize, level: usize) -> &Span {
        &self.lines[chain * self.depth + level - 1]
    }

    /// The chain and level of every line that has a parent.
    pub(crate) fn pointers(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let depth = self.depth;
        (0..self.chains).flat_map(move |chain| (2..=depth).map(move |level| (chain, level)))
    }
}

/// A user's `lines` must be whole chains that lead from the query to the answer.
fn check_chains(program: &Program, chains: usize, depth: usize) -> Result<()> {
    let line = |chain, level| program.lines.iter().find(|line| (line.chain, line.level) == (chain, level));
    let is_whole = |chain: usize| {
        let last = (1..=depth).try_fold(&program.candidates[chain], |value, level| {
            line(chain, level).filter(|line| line.value == *value).map(|line| &line.name)
        });
        last.is_some() && (chain != program.queried_chain() || last == program.query.as_ref())
    };
    require!(
        Some(program.lines.len()) == chains.checked_mul(depth) && (0..chains).all(is_whole),
        "the `lines` of the program with answer {:?} are not {chains} chains of depth {depth} from its candidates to its query",
        program.answer
    );
    Ok(())
}

fn role(token: &Range<usize>, start: usize, filled: &Filled) -> InTemplate {
    let own = token.start.saturating_sub(start)..token.end.saturating_sub(start);
    let mut words = vec![("value", &filled.value), ("name", &filled.name)];
    words.extend(filled.relations.iter().map(|relation| ("relation", relation)));
    let word = words.iter().copied().find(|(_, word)| own.start < word.end && own.end > word.start);
    let end = word.map_or(own.end, |(_, word)| word.end);
    let before = words.iter().filter(|(_, word)| word.end <= end).map(|(_, word)| word.len().saturating_sub(1));
    InTemplate { slot: end - before.sum::<usize>(), part: word.map(|(part, _)| part) }
}
