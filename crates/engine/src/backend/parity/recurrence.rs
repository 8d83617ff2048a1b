//! Tests the delta rule on random trees with cut edges, in every kernel set, against its definition in f64.

use candle_core::{DType, Device, Tensor};

use super::{Tested, gap, noise, tested};
use crate::CutMode;
use crate::backend::{Qkv, Rates, to_host};
use crate::checkpoint::DeltaRule;
use crate::layout::{Cut, Layout, NONE};
use crate::random::Random;
use crate::recurrence::Recurrence;

/// q, k, v, log α and β.
type Numbers = [Vec<f64>; 5];

struct Case {
    rule: DeltaRule,
    layout: Layout,
    kept: Vec<u32>,
    inputs: [Tensor; 5],
}

/// A forest in which a row mostly continues the one before. Some rows are not queries, and some queries have a cut.
fn random_layout(rows: usize, random: &mut Random) -> Layout {
    let mut parents = vec![NONE];
    let mut positions = vec![0];
    for row in 1..rows {
        let parent = match random.below(100) {
            0 => None,
            1..10 => Some(row - 1 - random.below(row.min(20))),
            _ => Some(row - 1),
        };
        parents.push(parent.map_or(NONE, |parent| parent as u32));
        positions.push(parent.map_or(0, |parent| positions[parent] + 1));
    }
    let queries = (0..rows as u32).filter(|&row| row == 0 || random.below(4) > 0).collect();
    let mut layout = Layout::new(positions, parents, queries);
    for (query, position) in layout.query_positions().into_iter().enumerate() {
        if random.below(12) == 0 {
            let keys = (0..=position as usize).filter(|_| random.below(4) == 0).collect();
            layout.cuts.push(Cut { query, keys, mode: CutMode::Drop });
        }
    }
    layout
}

fn rule_of([heads, key_heads, key_dim, value_dim]: [usize; 4]) -> DeltaRule {
    DeltaRule { heads, key_heads, key_dim, value_dim, convolution: 4, largest_beta: 2.0, eps: 0.0 }
}

impl Case {
    fn new(rows: usize, sizes @ [heads, key_heads, key_dim, value_dim]: [usize; 4]) -> Self {
        let mut random = Random::new(rows as u64, "recurrence", &sizes);
        let layout = random_layout(rows, &mut random);
        let kept = (0..rows as u32).filter(|&row| row == 0 || random.below(30) == 0).collect();
        // A power of two keeps the keys exact in bf16, and shorter than 1.
        let short = 0.5 / (key_dim as f64).sqrt().log2().ceil().exp2();
        let mut rates = |of: &dyn Fn(usize, f64) -> f64| {
            let numbers = (0..rows * heads).map(|index| of(index % heads, random.unit()) as f32);
            Tensor::from_iter(numbers, &Device::Cpu).unwrap().reshape((rows, heads)).unwrap()
        };
        let inputs = [
            noise(&[layout.queries.len(), key_heads * key_dim], 1),
            (noise(&[rows, key_heads * key_dim], 2) * short).unwrap(),
            noise(&[rows, heads * value_dim], 3),
            // The first head remembers hundreds of tokens, and a fourth forgets nearly all at once.
            rates(&|head, unit| -unit * 0.004 * 20f64.powi(head as i32)),
            rates(&|_, unit| 2.0 * unit),
        ];
        Self { rule: rule_of(sizes), layout, kept, inputs }
    }

    fn numbers(&self) -> Numbers {
        self.inputs.each_ref().map(|input| to_host(input).unwrap().into_iter().map(f64::from).collect())
    }

    /// One head's state, `[key_dim][value_dim]`, after the path to a row, with the values at some positions cut.
    fn state(&self, [_, k, v, log_decay, beta]: &Numbers, row: u32, head: usize, cut: &[usize]) -> Vec<Vec<f64>> {
        let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = self.rule;
        let mut state = vec![vec![0.0; value_dim]; key_dim];
        for (position, row) in self.layout.path_to(row).into_iter().map(|row| row as usize).enumerate() {
            let key = &k[(row * key_heads + head * key_heads / heads) * key_dim..][..key_dim];
            let decay = log_decay[row * heads + head].exp();
            state.iter_mut().flatten().for_each(|x| *x *= decay);
            for j in 0..value_dim {
                let value = if cut.contains(&position) { 0.0 } else { v[(row * heads + head) * value_dim + j] };
                let error = value - (0..key_dim).map(|i| state[i][j] * key[i]).sum::<f64>();
                (0..key_dim).for_each(|i| state[i][j] += beta[row * heads + head] * key[i] * error);
            }
        }
        state
    }

    fn outputs(&self, numbers: &Numbers) -> Vec<f64> {
        let DeltaRule { heads, key_heads, key_dim, value_dim, .. } = self.rule;
        let mut outputs = Vec::new();
        for (query, &row) in self.layout.queries.iter().enumerate() {
            for head in 0..heads {
                let state = self.state(numbers, row, head, self.layout.cut(query).map_or(&[], |cut| &cut.keys));
                let q = &numbers[0][(query * key_heads + head * key_heads / heads) * key_dim..];
                let output = |j: usize| (0..key_dim).map(|i| state[i][j] * q[i]).sum::<f64>() / (key_dim as f64).sqrt();
                outputs.extend((0..value_dim).map(output));
            }
        }
        outputs
    }

    fn given(&self, tested: &Tested) -> (Qkv, Rates) {
        let [q, k, v, log_decay, beta] = &self.inputs;
        let qkv = Qkv { q: tested.given(q), k: tested.given(k), v: tested.given(v) };
        (qkv, Rates { log_decay: tested.placed(log_decay), beta: tested.placed(beta) })
    }
}

fn narrowed(numbers: Vec<f64>) -> Vec<f32> {
    numbers.into_iter().map(|x| x as f32).collect()
}

fn tolerance(tested: &Tested) -> f32 {
    if tested.dtype == DType::BF16 { 4e-3 } else { 2e-5 }
}

/// Rows, and the sizes of [`rule_of`]. The wide ones are Qwen's and Olmo Hybrid's, and one that no warp can hold.
const CASES: [(usize, [usize; 4]); 7] = [
    (1, [1, 1, 1, 1]),
    (200, [4, 2, 3, 5]),
    (90, [2, 2, 8, 12]),
    (30, [2, 1, 33, 17]),
    (9, [1, 1, 128, 128]),
    (7, [1, 1, 96, 192]),
    (5, [1, 1, 2, 520]),
];

#[test]
fn outputs_and_kept_states_match_the_definition_in_one_wave_or_many() {
    for case in CASES.map(|(rows, sizes)| Case::new(rows, sizes)) {
        let numbers = case.numbers();
        let outputs = narrowed(case.outputs(&numbers));
        let heads = case.kept.iter().flat_map(|&row| (0..case.rule.heads).map(move |head| (row, head)));
        let states = narrowed(heads.flat_map(|(row, head)| case.state(&numbers, row, head, &[]).concat()).collect());
        for (tested, scratch) in tested().iter().flat_map(|tested| [(tested, 0), (tested, 1 << 30)]) {
            let (qkv, rates) = case.given(tested);
            let recurrence = Recurrence::new(case.rule, &case.layout, &case.kept, scratch);
            let found = tested.backend.recur(&qkv, &rates, &recurrence, None).unwrap();
            let what = format!("{:?}, {}", case.rule, tested.name);
            assert!(gap(&to_host(&found.outputs).unwrap(), &outputs) < tolerance(tested), "{what}");
            assert!(gap(&to_host(&found.states.unwrap()).unwrap(), &states) < 2e-5, "{what}");
        }
    }
}

#[test]
fn each_inputs_gradient_matches_finite_differences_of_the_definition() {
    const STEP: f64 = 1e-6;
    let dot = |a: &[f64], b: &[f32]| a.iter().zip(b).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
    for case in CASES.map(|(rows, sizes)| Case::new(rows, sizes)) {
        let dy = noise(&[case.layout.queries.len(), case.rule.heads * case.rule.value_dim], 4);
        let directions = case.inputs.each_ref().map(|input| to_host(&noise(input.dims(), 5)).unwrap());
        let slopes: [f64; 5] = std::array::from_fn(|which| {
            let [up, down] = [STEP, -STEP].map(|step| {
                let mut numbers = case.numbers();
                numbers[which].iter_mut().zip(&directions[which]).for_each(|(x, &along)| *x += step * f64::from(along));
                dot(&case.outputs(&numbers), &to_host(&dy).unwrap())
            });
            (up - down) / (2.0 * STEP)
        });
        for (tested, scratch) in tested().iter().flat_map(|tested| [(tested, 0), (tested, 1 << 30)]) {
            let (qkv, rates) = case.given(tested);
            let recurrence = Recurrence::new(case.rule, &case.layout, &[], scratch);
            let (d, drates) = tested.backend.recur_back(&qkv, &rates, &recurrence, &tested.given(&dy)).unwrap();
            for (which, gradient) in [d.q, d.k, d.v, drates.log_decay, drates.beta].iter().enumerate() {
                let gradient: Vec<f64> = to_host(gradient).unwrap().into_iter().map(f64::from).collect();
                let length = gradient.iter().map(|x| x * x).sum::<f64>().sqrt().max(0.1);
                let off = (dot(&gradient, &directions[which]) - slopes[which]).abs() / length;
                assert!(
                    off < 3.0 * f64::from(tolerance(tested)),
                    "input {which}: {off}, {:?}, {}",
                    case.rule,
                    tested.name
                );
            }
        }
    }
}

#[test]
fn a_convolution_and_its_backward_pass_match_plain_sums() {
    for (tested, width) in tested().iter().flat_map(|tested| [(tested, 7), (tested, 40)]) {
        let Case { rule, layout, .. } = Case::new(60, [1, 1, 1, 1]);
        let recurrence = Recurrence::new(rule, &layout, &[], 0);
        let (x, weights) = (noise(&[60, width], 1), noise(&[4, width], 2));
        let (numbers, by_tap) = (x.to_vec2::<f32>().unwrap(), weights.to_vec2::<f32>().unwrap());
        let [mut forward, mut back] = [(); 2].map(|()| vec![vec![0.0; width]; 60]);
        for (row, column) in (0..60).flat_map(|row| (0..width).map(move |column| (row, column))) {
            for (&earlier, weights) in layout.path_to(row as u32).iter().rev().zip(&by_tap) {
                forward[row][column] += weights[column] * numbers[earlier as usize][column];
                back[earlier as usize][column] += weights[column] * numbers[row][column];
            }
        }
        for (taps, expected) in [(&recurrence.taps, forward), (recurrence.taps_back(), back)] {
            let found = tested.backend.convolve(&tested.given(&x), &tested.placed(&weights), taps).unwrap();
            tested.assert_rounded(&found, &Tensor::new(expected, &Device::Cpu).unwrap(), "convolve");
        }
    }
}

/// The shape of a trace: a prompt of 200 tokens, and a branch from every position to its end.
#[test]
fn tours_repeat_few_steps_of_a_prompt_that_branches_everywhere() {
    let mut parents: Vec<u32> = (0..200u32).map(|row| row.checked_sub(1).unwrap_or(NONE)).collect();
    let mut positions: Vec<u32> = (0..200).collect();
    for fork in 1..200 {
        for position in fork..200 {
            parents.push(if position == fork { fork - 1 } else { parents.len() as u32 - 1 });
            positions.push(position);
        }
    }
    let rows = parents.len();
    let layout = Layout::new(positions, parents, (0..rows as u32).collect());
    let recurrence = Recurrence::new(rule_of([1; 4]), &layout, &[], 0);
    assert!(recurrence.steps.len() < rows * 4 / 3, "{} steps for {rows} rows", recurrence.steps.len());
    assert!(recurrence.tours.len() > 40);
}
