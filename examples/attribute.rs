//! Estimates the effect of patching every layer at once, from one gradient, and checks it by real patching:
//! `cargo run --release --example attribute [MODEL]`.

use chainprobe::engine::{Edit, Metric, Model, Site};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(&std::env::args().nth(1).unwrap_or("smollm2-135m".into()))?;
    let tokenizer = model.tokenizer();
    let prompt = "The capital of France is";
    let last = tokenizer.ids(prompt)?.len() - 1;
    let answer = tokenizer.answer_ids(prompt, " Paris")?[0];
    let foil = tokenizer.answer_ids(prompt, " Rome")?[0];
    let margin = Metric::Margin { position: last, answer, foil };

    let mut batch = model.batch();
    let clean = batch.prompt(&tokenizer.ids(prompt)?)?;
    let corrupt = batch.prompt(&tokenizer.ids("The capital of Italy is")?)?;
    let corrupt_margin = batch.metric(corrupt, margin.clone())?;
    let mut reads = Vec::new();
    for site in (0..model.architecture().layers).map(Site::Attn) {
        let in_clean = batch.record(clean, site, [last])?;
        let in_corrupt = batch.record(corrupt, site, [last])?;
        let gradient = batch.gradient(corrupt_margin, site, [last])?;
        let patched = batch.branch(corrupt, [Edit::replace(site, [last], clean)])?;
        reads.push((site, in_clean, in_corrupt, gradient, batch.metric(patched, margin.clone())?));
    }

    let results = model.run(&batch)?;
    println!("{:24} {:>9} {:>9}", "gain in margin", "estimated", "patched");
    for (site, in_clean, in_corrupt, gradient, patched_margin) in reads {
        let change = (results.get(in_clean)? - results.get(in_corrupt)?)?;
        let estimated: f32 = (change * results.get(gradient)?)?.sum_all()?.to_scalar()?;
        let patched = results.get(patched_margin)?.value - results.get(corrupt_margin)?.value;
        println!("{:24} {estimated:9.3} {patched:9.3}", site.to_string());
    }
    Ok(())
}
