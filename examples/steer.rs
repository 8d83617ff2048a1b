//! Records an activation, and applies an edit of your own: `cargo run --release --example steer [MODEL]`.

use chainprobe::engine::{Edit, Model, Site};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(&std::env::args().nth(1).unwrap_or("smollm2-135m".into()))?;
    let (tokenizer, site) = (model.tokenizer(), Site::Resid(model.architecture().layers / 3));
    let (france, italy) = (tokenizer.ids("The capital city of France")?, tokenizer.ids("The capital city of Italy")?);
    let country = france.len() - 1;

    // Record the stream at each country's token. The two prompts share the rows before it.
    let mut batch = model.batch();
    let (from, to) = (batch.prompt(&france)?, batch.prompt(&italy)?);
    let (from, to) = (batch.record(from, site, [country])?, batch.record(to, site, [italy.len() - 1])?);
    let results = model.run(&batch)?;
    let direction = (results.get(to)? - results.get(from)?)?; // [1, width]

    // Push France along that direction, in five branches of one run.
    let mut batch = model.batch();
    let (run, mut reads) = (batch.prompt(&tokenizer.ids("The capital city of France is called")?)?, Vec::new());
    for strength in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let push = (&direction * strength)?;
        let steered = batch.branch(run, [Edit::map(site, [country], move |stream| stream + &push)])?;
        reads.push((strength, batch.predict(steered, batch.length(steered)? - 1, &[])?));
    }
    let results = model.run(&batch)?;
    for (strength, read) in reads {
        println!("{strength:.2} {:?}", tokenizer.token(results.get(read)?.top));
    }
    Ok(())
}
