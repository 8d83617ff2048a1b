//! The page of `lab corpus`.

use std::path::Path;

use super::{FILE, Outcome, Settings};
use crate::figures::{Page, counted, shell_word};
use crate::saved::Saved;

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome) -> Page {
    let passages = counted(outcome.passages, "passage");
    let words = counted(outcome.words, "word");
    let file = Path::new(settings.common.output.out.as_deref().unwrap_or_default()).join(FILE).display().to_string();
    Page {
        answer: format!("{file} has {words}, in {passages} sampled from {}.", saved.model_name()),
        next: vec![format!("chainprobe lab train text --text {} --steps 200", shell_word(&file))],
        ..Page::default()
    }
}
