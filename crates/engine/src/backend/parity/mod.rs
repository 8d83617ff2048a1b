//! Tests each kernel of every kernel set against the CPU's, at sizes that the fixtures of whole models do not reach.
//!
//! Inputs are exact in bf16, so that a kernel in bf16 may differ from the CPU's by its own roundings alone.

pub mod attention;
mod recurrence;
pub mod vocabulary;

use candle_core::{DType, Tensor};

use super::comparison::largest;
use super::{Backend, Cpu, Norm, Share, Weight, to_host};
use crate::checkpoint::Activation;
use crate::runtime::{KernelSet, Runtime};
use crate::{Device, Dtype, Kernels, Options};

pub fn fixture(name: &str) -> String {
    format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Every kernel set that this build can run, on every device, in f32.
pub fn engines() -> Vec<Options> {
    let mut engines = vec![(Device::Cpu, Kernels::Auto), (Device::Cpu, Kernels::Portable)];
    if cfg!(feature = "emulate-cuda") {
        engines.push((Device::Cpu, Kernels::Cuda));
    }
    if cfg!(feature = "cuda") {
        engines.extend([(Device::Cuda(0), Kernels::Cuda), (Device::Cuda(0), Kernels::Portable)]);
    }
    let options = |(device, kernels)| Options { device, kernels, dtype: Some(Dtype::F32), ..Options::default() };
    engines.into_iter().map(options).collect()
}

/// A backend under test, and the type of its activations.
pub struct Tested {
    pub backend: Box<dyn Backend>,
    pub dtype: DType,
    pub name: String,
}

/// Every engine in f32, and the CUDA kernels in bf16 too. The portable ones round more often than these tests allow.
pub fn tested() -> Vec<Tested> {
    let mut all = Vec::new();
    for options in engines() {
        let runtime = Runtime::new(&options).unwrap();
        let has_bf16 = runtime.kernels == KernelSet::Cuda;
        for dtype in [DType::F32].into_iter().chain(has_bf16.then_some(DType::BF16)) {
            let name = format!("{:?} on {} in {dtype:?}", runtime.kernels, runtime.device);
            all.push(Tested { backend: runtime.backend(0).unwrap(), dtype, name });
        }
    }
    all
}

impl Tested {
    /// `x` on the backend's device, in the type of its activations.
    pub fn given(&self, x: &Tensor) -> Tensor {
        self.placed(&x.to_dtype(self.dtype).unwrap())
    }

    pub fn placed(&self, x: &Tensor) -> Tensor {
        x.to_device(self.backend.device()).unwrap()
    }

    /// Asserts that two tensors match. In bf16, each number must be the expected one rounded to the nearest.
    #[track_caller]
    fn assert_rounded(&self, found: &Tensor, expected: &Tensor, what: &str) {
        assert_eq!((found.dims(), found.dtype()), (expected.dims(), self.dtype), "{what}, {}", self.name);
        let expected = to_host(expected).unwrap();
        let slack = 1e-5 * largest(&expected);
        for (found, expected) in to_host(found).unwrap().into_iter().zip(expected) {
            let half_step = if self.dtype == DType::BF16 { (expected.abs().log2().floor() - 8.0).exp2() } else { 0.0 };
            assert!((found - expected).abs() <= half_step + slack, "{what}, {}: {found} for {expected}", self.name);
        }
    }
}

pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    super::noise(shape, seed).unwrap()
}

#[track_caller]
pub fn gap(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    super::gap(found, expected)
}

/// Shapes whose widths do and do not divide into packs of four, within one warp's reach and beyond it.
const SHAPES: [[usize; 2]; 5] = [[1, 1], [7, 10], [5, 40], [3, 413], [9, 1160]];

#[test]
fn elementwise_kernels_match() {
    for (tested, shape) in tested().iter().flat_map(|tested| SHAPES.map(|shape| (tested, shape))) {
        let backend = &tested.backend;
        let [x, y, dy] = [1, 2, 3].map(|seed| noise(&shape, seed));
        let bias = noise(&shape[1..], 4);
        let [own_x, own_y, own_dy] = [&x, &y, &dy].map(|x| tested.given(x));
        let check = |found: crate::Result<Tensor>, expected: crate::Result<Tensor>, what: &str| {
            tested.assert_rounded(&found.unwrap(), &expected.unwrap(), &format!("{what} of {shape:?}"));
        };
        check(backend.add(&own_x, &own_y), Cpu::F32.add(&x, &y), "add");
        check(backend.add(&own_x, &tested.placed(&bias)), Cpu::F32.add(&x, &bias), "bias");
        check(backend.clip(&own_x, 0.75), Cpu::F32.clip(&x, 0.75), "clip");
        check(backend.clip_back(&own_x, 0.75, &own_dy), Cpu::F32.clip_back(&x, 0.75, &dy), "clip_back");
        let capped = backend.soft_cap(&tested.placed(&x), 1.5).unwrap();
        let dcapped = backend.soft_cap_back(&capped, 1.5, &tested.placed(&dy)).unwrap();
        let tanh: Vec<f32> = to_host(&x).unwrap().iter().map(|x| (x / 1.5).tanh()).collect();
        let slopes = tanh.iter().zip(to_host(&dy).unwrap()).map(|(tanh, dy)| (1.0 - tanh * tanh) * dy);
        assert!(gap(&to_host(&(capped / 1.5).unwrap()).unwrap(), &tanh) < 1e-5, "soft_cap, {}", tested.name);
        assert!(gap(&to_host(&dcapped).unwrap(), &slopes.collect::<Vec<_>>()) < 1e-5, "soft_cap_back, {}", tested.name);
        let fine = (&x / 3.0).unwrap();
        check(backend.convert(&tested.placed(&fine), tested.dtype), Ok(fine), "convert");
        assert_eq!(to_host(&backend.convert(&own_x, DType::F32).unwrap()).unwrap(), to_host(&x).unwrap());

        for activation in [Activation::Silu, Activation::TanhGelu, Activation::Gelu] {
            for (up, own_up) in [(None, None), (Some(&y), Some(&own_y))] {
                check(backend.activate(activation, &own_x, own_up), Cpu::F32.activate(activation, &x, up), "activate");
                let (dx, dup) = backend.activate_back(activation, &own_x, own_up, &own_dy).unwrap();
                let expected = Cpu::F32.activate_back(activation, &x, up, &dy).unwrap();
                check(Ok(dx), Ok(expected.0), "the gate's gradient");
                assert_eq!(dup.is_some(), up.is_some());
                dup.zip(expected.1)
                    .into_iter()
                    .for_each(|(dup, expected)| check(Ok(dup), Ok(expected), "up's gradient"));
            }
        }
    }
}

#[test]
fn norms_match() {
    for tested in tested() {
        for (shape, size, centred) in [
            ([7, 10], 10, true),
            ([5, 40], 10, false),
            ([3, 413], 413, false),
            ([9, 1160], 1160, true),
            ([6, 512], 128, false),
        ] {
            let [x, dy] = [1, 2].map(|seed| noise(&shape, seed));
            let bias = centred.then(|| noise(&[size], 4));
            let norm = Norm { size, centred, eps: 0.01, weight: noise(&[size], 3), bias };
            let bias = norm.bias.as_ref().map(|bias| tested.placed(bias));
            let own = Norm { weight: tested.placed(&norm.weight), bias, ..norm.clone() };
            let y = tested.backend.norm(&tested.given(&x), &own).unwrap();
            tested.assert_rounded(&y, &Cpu::F32.norm(&x, &norm).unwrap(), "norm");
            let dx = tested.backend.norm_back(&tested.given(&x), &own, &tested.given(&dy)).unwrap();
            tested.assert_rounded(&dx, &Cpu::F32.norm_back(&x, &norm, &dy).unwrap(), "norm_back");
        }
    }
}

#[test]
fn picking_and_summing_rows_match_even_from_a_view() {
    for (tested, [_, width]) in tested().iter().flat_map(|tested| SHAPES.map(|shape| (tested, shape))) {
        let rows = [4, 0, 4, 2, 4, 4, 0];
        let x = noise(&[8, width], 1);
        let [view, own_view] = [x.clone(), tested.given(&x)].map(|x| x.narrow(0, 1, 7).unwrap());
        tested.assert_rounded(
            &tested.backend.select(&own_view, &rows).unwrap(),
            &Cpu::F32.select(&view, &rows).unwrap(),
            "select",
        );
        let sums = tested.backend.select_back(&own_view, &rows, 6).unwrap();
        tested.assert_rounded(&sums, &Cpu::F32.select_back(&view, &rows, 6).unwrap(), "select_back");
    }
}

#[test]
fn mixing_experts_matches_a_plain_sum() {
    for (tested, [_, width]) in tested().iter().flat_map(|tested| SHAPES.map(|shape| (tested, shape))) {
        let assigned: [(&[u32], &[f32]); 3] =
            [(&[0, 2, 3], &[0.5, 1.0, 0.25]), (&[2], &[2.0]), (&[0, 2], &[0.125, 0.5])];
        let mut expected = vec![0.0; 4 * width];
        let mut shares = Vec::new();
        for (seed, (rows, weights)) in (0..).zip(assigned) {
            let values = noise(&[rows.len(), width], seed);
            for (at, value) in to_host(&values).unwrap().into_iter().enumerate() {
                expected[rows[at / width] as usize * width + at % width] += weights[at / width] * value;
            }
            shares.push(Share { rows, weights, values: tested.given(&values) });
        }
        let expected = Tensor::from_vec(expected, (4, width), &candle_core::Device::Cpu).unwrap();
        tested.assert_rounded(&tested.backend.mix(&shares, 4).unwrap(), &expected, "mix");
    }
}

/// `x · weightᵀ` in f64.
fn plain_product(x: &Tensor, weight: &Tensor) -> Vec<f32> {
    let weight = weight.contiguous().unwrap().to_vec2::<f32>().unwrap();
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>() as f32;
    x.to_vec2::<f32>().unwrap().iter().flat_map(|x| weight.iter().map(|w| dot(x, w))).collect()
}

#[test]
fn products_match_for_weights_stored_either_way_and_split_keeps_sixteen_bits() {
    for tested in tested() {
        for ([rows, inputs, outputs], is_transposed) in [[1, 1, 1], [1, 9, 1], [5, 1, 3], [7, 40, 413], [33, 256, 24]]
            .into_iter()
            .flat_map(|sizes| [(sizes, false), (sizes, true)])
        {
            let stored = if is_transposed { noise(&[inputs, outputs], 1) } else { noise(&[outputs, inputs], 1) };
            let oriented = |stored: Tensor| if is_transposed { stored.t().unwrap() } else { stored };
            let x = noise(&[rows, inputs], 2);
            let expected = plain_product(&x, &oriented(stored.clone()));
            let weight = Weight::Loaded(oriented(tested.given(&stored)));
            let y = tested.backend.linear(&tested.given(&x), &weight).unwrap();
            tested.assert_rounded(&y, &Tensor::from_slice(&expected, (rows, outputs), x.device()).unwrap(), "linear");
            let wide = tested.backend.linear_in_f32(&tested.given(&x), &weight).unwrap();
            assert!(gap(&to_host(&wide).unwrap(), &expected) < 1e-5, "linear_in_f32, {}", tested.name);

            let fine = (&x / 3.0).unwrap();
            let split = to_host(&tested.backend.linear(&tested.placed(&fine), &weight).unwrap()).unwrap();
            // With one product in place of two, the errors would be about thirty times this.
            let allowed = 2e-5 * (inputs as f32).sqrt();
            for (found, expected) in split.into_iter().zip(plain_product(&fine, &oriented(stored))) {
                assert!((found - expected).abs() < allowed, "split, {}: {found} for {expected}", tested.name);
            }
        }
    }
}

#[test]
fn products_with_some_of_a_stack_match_and_so_does_their_sum() {
    // The activations' type, and then `split`: f32 activations with the same weights.
    for (tested, is_split) in tested().iter().flat_map(|tested| [(tested, false), (tested, true)]) {
        for [rows, inputs, outputs] in [[1, 1, 1], [5, 9, 3], [33, 40, 24]] {
            let weights = [1, 2, 3].map(|seed| noise(&[outputs, inputs], seed));
            let bytes = weights.each_ref().map(|weight| {
                let mut bytes = Vec::new();
                weight.to_dtype(tested.dtype).unwrap().write_bytes(&mut bytes).unwrap();
                bytes
            });
            let parts = bytes.each_ref().map(Vec::as_slice);
            let stack = tested.backend.upload_stack(&parts, tested.dtype, &[outputs, inputs]).unwrap();
            let stack: Vec<Weight> = stack.into_iter().map(Weight::Loaded).collect();
            let xs = [4, 5, 6].map(|seed| noise(&[rows, inputs], seed));
            let own_xs = xs.each_ref().map(|x| if is_split { tested.placed(x) } else { tested.given(x) });
            let allowed = if own_xs[0].dtype() == DType::BF16 { 1e-2 } else { 1e-5 };

            for chosen in [&[0, 1, 2][..], &[1, 2], &[0, 2], &[2, 1, 1]] {
                let own_weights: Vec<&Weight> = chosen.iter().map(|&index| &stack[index]).collect();
                let products = tested.backend.linears(&own_xs[0], &own_weights).unwrap();
                assert_eq!(products.len(), chosen.len());
                for (found, &index) in products.iter().zip(chosen) {
                    let expected = plain_product(&xs[0], &weights[index]);
                    assert_eq!(found.dims(), [rows, outputs]);
                    assert!(gap(&to_host(found).unwrap(), &expected) < allowed, "{chosen:?}, {}", tested.name);
                }
            }
            let sum = tested.backend.sum_of_linears(&own_xs.iter().zip(stack).collect::<Vec<_>>()).unwrap();
            let expected = plain_product(&Tensor::cat(&xs, 1).unwrap(), &Tensor::cat(&weights, 1).unwrap());
            assert!(gap(&to_host(&sum).unwrap(), &expected) < 2.0 * allowed, "their sum, {}", tested.name);
        }
    }
}

/// Tensor cores round their sums in a way of their own, which only a card can show.
#[test]
#[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
fn a_split_product_holds_over_the_width_of_an_8b_models_mlp() {
    const INPUTS: usize = 12_288;
    for tested in tested().iter().filter(|tested| tested.dtype == DType::BF16) {
        let (x, weight) = ((noise(&[8, INPUTS], 1) / 3.0).unwrap(), noise(&[16, INPUTS], 2));
        let found = tested.backend.linear(&tested.placed(&x), &Weight::Loaded(tested.given(&weight))).unwrap();
        assert!(gap(&to_host(&found).unwrap(), &plain_product(&x, &weight)) < 1e-4, "{}", tested.name);
    }
}

#[test]
fn gram_matrices_are_exact_to_f64() {
    for tested in tested() {
        let (rows, train) = ([6, 1, 3, 8, 0, 1], 4);
        let x = (noise(&[9, 150], 1) + 64.0).unwrap().to_dtype(DType::BF16).unwrap();
        let numbers = x.to_dtype(DType::F64).unwrap().to_vec2::<f64>().unwrap();
        let centred = |row: u32, i: usize| {
            numbers[row as usize][i]
                - rows[..train].iter().map(|&row| numbers[row as usize][i]).sum::<f64>() / train as f64
        };
        let gram = tested.backend.gram(&tested.given(&x), &rows, train).unwrap();
        assert_eq!(gram.dims(), [rows.len(), train]);
        for (&row, products) in rows.iter().zip(gram.to_vec2::<f64>().unwrap()) {
            for (&other, product) in rows.iter().zip(products) {
                let expected: f64 = (0..150).map(|i| centred(row, i) * centred(other, i)).sum();
                assert!((product - expected).abs() < 1e-10, "{}: {product} for {expected}", tested.name);
            }
        }
    }
}
