//! Why a build does not run on a card, in words that say what to do.

/// A major and a minor number.
pub(super) type Version = (i32, i32);

/// The version of the toolkit that made some PTX, from its header.
pub(super) fn toolkit_version(ptx: &str) -> Option<Version> {
    let (major, rest) = ptx.split_once("release ")?.1.split_once('.')?;
    Some((major.parse().ok()?, rest.split_once(',')?.0.parse().ok()?))
}

/// Explains the driver's error `cause` on running a first kernel.
pub(super) fn why_no_kernel_runs(
    cause: &str,
    capability: Version,
    driver: Version,
    toolkit: Option<Version>,
) -> String {
    let shown = |(major, minor): Version| format!("{major}.{minor}");
    if let Some(toolkit) = toolkit.filter(|&toolkit| toolkit > driver) {
        let (toolkit, driver) = (shown(toolkit), shown(driver));
        return format!(
            "this build is from CUDA {toolkit}, and the driver supports up to {driver}; update the driver, or build with CUDA {driver} ({cause})"
        );
    }
    // CUDA 13 dropped the cards under 7.5, such as the V100.
    let older = if capability < (7, 5) { "CUDA 12 and " } else { "" };
    let (major, minor) = capability;
    format!(
        "this build's kernels do not run on it ({cause}); its compute capability is {major}.{minor}, so build with {older}CUDA_COMPUTE_CAP={major}{minor}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_and_an_old_card_each_get_their_way_out() {
        let toolkit = toolkit_version("// Cuda compilation tools, release 13.0, V13.0.88");
        assert!(
            why_no_kernel_runs("", (8, 0), (12, 4), toolkit)
                .contains("from CUDA 13.0, and the driver supports up to 12.4")
        );
        assert!(why_no_kernel_runs("", (7, 5), (13, 1), toolkit).ends_with("with CUDA_COMPUTE_CAP=75"));
        assert!(why_no_kernel_runs("", (7, 0), (13, 0), toolkit).ends_with("CUDA 12 and CUDA_COMPUTE_CAP=70"));
    }
}
