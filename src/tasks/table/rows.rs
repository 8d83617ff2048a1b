//! Values that came from a file's rows, and errors that name those rows.

use std::fmt;
use std::sync::Arc;

use rayon::prelude::*;

use crate::error::{Message, input};
use crate::tasks::positions::Texts;
use crate::{Error, Result};
use std::fmt::Display;

/// How many bad rows an error explains. It names the others by number.
const EXPLAINED: usize = 12;

/// Where a row is. Rows count from 0, as in every table that we write, and lines from 1, as in an editor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Place {
    pub row: usize,
    /// The line on which the row starts. `None` in a JSON array.
    pub line: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct Rows<T> {
    /// The file's name. It is empty for values that came from no file.
    pub file: Message,
    pub places: Vec<Place>,
    pub values: Vec<T>,
    /// Notes on how the file was interpreted, where that is not obvious.
    pub notes: Vec<Message>,
    /// The texts of the columns that spans name, by each row's number in the file. Empty if no span names a column.
    pub texts: Arc<[Texts]>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "row {}", self.row)?;
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))
    }
}

/// Formats rising numbers as `1, 3, 5-9`.
pub(crate) fn ranges(numbers: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    };
    numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(run).collect::<Vec<_>>().join(", ")
}

impl<T> Rows<T> {
    /// Values that came from no file, numbered in their order.
    pub fn of(values: Vec<T>) -> Self {
        let places = (0..values.len()).map(|row| Place { row, line: None }).collect();
        Self { file: "".into(), places, values, notes: Vec::new(), texts: Arc::default() }
    }

    /// Collects the rows' values, or returns one error that names every row that failed.
    pub fn gather(file: impl Display, outcomes: impl IntoIterator<Item = (Place, Result<T>)>) -> Result<Self> {
        let file = Message::new(file);
        let mut rows = Self {
            file: file.clone(),
            places: Vec::new(),
            values: Vec::new(),
            notes: Vec::new(),
            texts: Arc::default(),
        };
        let mut faults = Vec::new();
        for (place, outcome) in outcomes {
            match outcome {
                Ok(value) => rows.push(place, value),
                Err(Error::Input(cause)) => faults.push((place, cause)),
                Err(failure) => return Err(failure),
            }
        }
        let total = rows.values.len() + faults.len();
        let error = match &faults[..] {
            [] => return Ok(rows),
            [(_, cause)] if total == 1 && file.is_empty() => input!("{cause}"),
            [(place, cause)] => input!("{place}: {cause}"),
            _ => {
                let (explained, others) = faults.split_at(faults.len().min(EXPLAINED));
                let lines =
                    fmt::from_fn(|f| explained.iter().try_for_each(|(place, cause)| write!(f, "\n{place}: {cause}")));
                let others: Vec<usize> = others.iter().map(|(place, _)| place.row).collect();
                let others = if others.is_empty() {
                    String::new()
                } else {
                    format!("\nThe others are rows {}", ranges(&others))
                };
                input!("{} of {total} rows cannot be used{lines}{others}", faults.len())
            }
        };
        Err(if file.is_empty() { error } else { error.in_source(file) })
    }

    fn push(&mut self, place: Place, value: T) {
        self.places.push(place);
        self.values.push(value);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Place, &T)> {
        self.places.iter().copied().zip(&self.values)
    }

    /// Each value's row number.
    pub fn numbers(&self) -> Vec<usize> {
        self.places.iter().map(|place| place.row).collect()
    }

    /// Each value's row number, or `None` if the values are the file's first rows in order.
    pub fn selection(&self) -> Option<Vec<usize>> {
        Some(self.numbers()).filter(|rows| !rows.iter().copied().eq(0..rows.len()))
    }

    /// Converts every value, on all threads.
    pub fn try_map<U: Send>(&self, convert: impl Fn(&T) -> Result<U> + Send + Sync) -> Result<Rows<U>>
    where
        T: Sync,
    {
        self.try_map_with_texts(|value, _| convert(value))
    }

    /// As [`Rows::try_map`], with the texts of each row's spans.
    pub fn try_map_with_texts<U: Send>(
        &self,
        convert: impl Fn(&T, &Texts) -> Result<U> + Send + Sync,
    ) -> Result<Rows<U>>
    where
        T: Sync,
    {
        let outcomes: Vec<Result<U>> = self
            .values
            .par_iter()
            .zip(&self.places)
            .map(|(value, place)| convert(value, self.texts_at(*place)))
            .collect();
        let rows = Rows::gather(&self.file, self.places.iter().copied().zip(outcomes))?;
        Ok(Rows { notes: self.notes.clone(), texts: self.texts.clone(), ..rows })
    }

    pub fn texts_at(&self, place: Place) -> &Texts {
        static NONE: Texts = Texts::new();
        self.texts.get(place.row).unwrap_or(&NONE)
    }

    /// The rows that `keep` accepts. `keep` is called in row order.
    pub fn filter(&self, mut keep: impl FnMut(&T) -> bool) -> Self
    where
        T: Clone,
    {
        let (places, values) =
            self.iter().filter(|(_, value)| keep(value)).map(|(place, value)| (place, value.clone())).unzip();
        Self { file: self.file.clone(), places, values, notes: self.notes.clone(), texts: self.texts.clone() }
    }
}
