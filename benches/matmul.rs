//! The plain matrix-product rate that `docs/performance.md` compares whole runs with: candle's f32 product on all
//! cores, on operands that are already in memory, at the shapes of two models' MLPs.

use std::time::Instant;

use candle_core::{Device, Result, Tensor};

fn main() -> Result<()> {
    for (model, rows, inputs, outputs) in [("smollm2-360m", 2048, 960, 2560), ("qwen3-8b", 2048, 4096, 12288)] {
        let x = Tensor::rand(-1f32, 1.0, (rows, inputs), &Device::Cpu)?;
        let weight = Tensor::rand(-1f32, 1.0, (outputs, inputs), &Device::Cpu)?.t()?;
        let mut rates = Vec::new();
        for _ in 0..7 {
            let start = Instant::now();
            std::hint::black_box(x.matmul(&weight)?);
            rates.push(2e-9 * (rows * inputs * outputs) as f64 / start.elapsed().as_secs_f64());
        }
        rates.sort_by(f64::total_cmp);
        println!("{model}: {rows} x {inputs} x {outputs} at {:.0} GFLOP/s (median; best {:.0})", rates[3], rates[6]);
    }
    Ok(())
}
