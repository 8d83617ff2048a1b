//! The page of `lab inspect`.

use std::collections::BTreeSet;

use super::{Inspected, Outcome, Statistics, attention_page};
use crate::experiments::pages::filled;
use crate::figures::{
    Cell, Chart, Figure, Heatmap, Page, Panel, Point, Scale, Series, Shown, Style, Table, row, shortened, visible,
};
use crate::stats::mean;

pub(crate) type Statistic = fn(&Statistics) -> Option<f64>;

/// The plotted statistics: each one's file name, label and accessor.
pub(crate) const STATISTICS: [(&str, &str, Statistic); 3] = [
    ("condensation", "condensation", |matrix| Some(matrix.condensation)),
    ("rank", "stable rank", |matrix| Some(matrix.stable_rank)),
    ("top-share", "top share", |matrix| matrix.top_share),
];

/// The mean of a statistic over the attention matrices, in one block or in all. The delta rule's matrices for its decay
/// and β are left out, since they have only a row for each head.
pub(crate) fn of_attention(model: &Inspected, block: Option<usize>, statistic: Statistic) -> Option<f64> {
    const RATES: [&str; 5] = [".in_proj_a.", ".in_proj_b.", ".in_proj_ba.", ".a_proj.", ".b_proj."];
    let is_of_attention = |name: &str| name.contains("attn") && !RATES.iter().any(|rate| name.contains(rate));
    let chosen = model.matrices.iter().filter(|m| is_of_attention(&m.name) && (block.is_none() || m.block == block));
    chosen.map(statistic).collect::<Option<Vec<f64>>>().filter(|all| !all.is_empty()).map(mean)
}

/// A heatmap of the first model's embedding cosines, and of the last model's if it has the same tokens.
pub(crate) fn embeddings<'a>(models: impl IntoIterator<Item = (String, &'a Inspected)>) -> Option<Figure> {
    let mut models = models.into_iter().filter_map(|(label, model)| Some((label, model.embeddings.as_ref()?)));
    let first = models.next()?;
    let tokens = &first.1.tokens;
    let last = models.last();
    let last = last.filter(|(_, last)| last.tokens == *tokens);
    let panels = [first].into_iter().chain(last).map(|(label, embeddings)| {
        Panel::new(&shortened(&label, 50), embeddings.cosines.iter().map(|row| filled(row)).collect())
    });
    let rows = (0..).zip(tokens).map(|(number, token)| format!("{} {number}", visible(token))).collect();
    let heatmap = Heatmap::by_layer("token", rows, panels.collect(), Scale::Diverging, "cosine");
    let caption = "The cosines between the input embeddings of some frequent tokens.";
    Some(Figure::new(
        "embeddings",
        "How alike the embeddings are",
        caption,
        Heatmap { x_label: "token".into(), ..heatmap },
    ))
}

pub(crate) fn page(Outcome { models }: &Outcome) -> Page {
    let summary = models.iter().map(|model| {
        let [condensation, rank, share] = STATISTICS.map(|(.., statistic)| of_attention(model, None, statistic));
        row![
            &*model.model,
            condensation,
            rank,
            share,
            model.embeddings.as_ref().map(|embeddings| embeddings.similarity)
        ]
    });
    let all = models.iter().flat_map(|model| {
        model.matrices.iter().map(|m| {
            row![&*model.model, &*m.name, m.block, Cell::Number(m.rms, 4), m.condensation, m.stable_rank, m.top_share]
        })
    });
    let mut page = Page::default();
    page.tables.extend([
        Table::new(
            "attention",
            Shown::Everywhere,
            "model, condensation, stable_rank, top_share, embedding_similarity",
            summary,
        ),
        Table::new("matrices", Shown::OnPage, "model, tensor, block, rms, condensation, stable_rank, top_share", all),
    ]);
    for (name, label, statistic) in &STATISTICS[..2] {
        let mut chart = Chart { y_span: vec![0.0], ..Chart::new("block", label) };
        for (look, model) in models.iter().enumerate() {
            let blocks: BTreeSet<usize> = model.matrices.iter().filter_map(|m| m.block).collect();
            let point = |block: usize| Some(Point::new(block as f64, of_attention(model, Some(block), *statistic)?));
            chart.series.push(Series::new(&*model.model, look, Style::Solid, blocks.into_iter().filter_map(point)));
        }
        let caption = "The mean over each block's attention matrices.";
        page.figures.push(Figure::new(name, &format!("The attention matrices' {label}"), caption, chart));
    }
    page.figures.extend(embeddings(models.iter().map(|model| (model.model.clone(), model))));
    if let Some(model) = models.last() {
        let [condensation, rank, _] =
            STATISTICS.map(|(.., statistic)| of_attention(model, None, statistic).unwrap_or(0.0));
        page.answer = format!(
            "The attention matrices of {} have a mean condensation of {condensation:.3} and a mean stable rank of {rank:.1}.",
            model.model
        );
    }
    attention_page::add_one(&mut page, models);
    page
}
