//! What steps on a formal language are worth, in steps on text.

/// Test losses, each after its number of steps, in order.
pub(crate) type Curve = [(f64, f64)];

#[derive(Debug, PartialEq)]
pub(crate) struct Worth {
    /// The loss that is compared, and the steps on text that it takes without the warm-up and with it.
    pub loss: f64,
    pub steps: [f64; 2],
    /// The marginal rate of substitution: steps on text saved, for each step of the warm-up.
    pub rate: f64,
    /// The share of all steps that is saved.
    pub saving: f64,
}

/// Where a curve first comes down to a loss, between its tests. `None` if it is under that by its first test.
fn steps_to(curve: &Curve, loss: f64) -> Option<f64> {
    let at = curve.iter().position(|&(_, found)| found <= loss)?;
    let ((before, high), (after, low)) = (curve[at.checked_sub(1)?], curve[at]);
    Some(before + (after - before) * (high - loss) / (high - low))
}

/// The two are compared at the lowest loss that both reach.
pub(crate) fn worth(baseline: &Curve, warmed: &Curve, warm_up_steps: f64) -> Option<Worth> {
    let best = |curve: &Curve| curve.iter().map(|&(_, loss)| loss).fold(f64::MAX, f64::min);
    let loss = best(baseline).max(best(warmed));
    let (without, with) = (steps_to(baseline, loss)?, steps_to(warmed, loss)?);
    let worth = Worth {
        loss,
        steps: [without, with],
        rate: (without - with) / warm_up_steps,
        saving: 1.0 - (warm_up_steps + with) / without,
    };
    (worth.rate.is_finite() && worth.saving.is_finite()).then_some(worth)
}

/// Hu et al.'s rate at 160 million weights, for a language and its number of symbols.
pub(crate) fn published_rate(task: &str, symbols: usize) -> Option<f64> {
    match (task, symbols) {
        ("shuffle-dyck", 64) => Some(7.15),
        ("dyck", 64) => Some(3.57),
        ("dyck", 1) => Some(3.01),
        ("copy", 64) => Some(-0.25),
        ("random", 2) => Some(-6.60),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_that_falls_twice_as_fast_saves_half_the_steps() {
        let curve = |slope: f64| [100.0, 300.0, 600.0, 800.0].map(|steps| (steps, 10.0 - slope * steps / 128.0));
        assert_eq!(
            worth(&curve(0.5), &curve(1.0), 200.0),
            Some(Worth { loss: 6.875, steps: [800.0, 400.0], rate: 2.0, saving: 0.25 })
        );
        assert_eq!(
            worth(&curve(1.0), &curve(0.5), 200.0),
            Some(Worth { loss: 6.875, steps: [400.0, 800.0], rate: -2.0, saving: -1.5 })
        );
        assert_eq!(worth(&curve(0.1), &curve(1.0), 200.0), None, "it was there before its first test");
    }
}
