//! The timing loop, and the line of JSON that every peer prints.

use std::time::Instant;

use anyhow::Context;

use crate::workloads::{Sizes, Step};

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub peer: String,
    pub first_ms: f64,
    pub median_ms: f64,
    pub peak_rss_mb: u64,
    /// The operations of the definition, over those that all cores can do in the time.
    pub share_of_peak: Option<f64>,
}

impl Report {
    /// After the first step, takes at least five more and goes on for `seconds`, unless that is 0.
    pub fn measure(
        (mut step, flops): (Step, Option<u64>),
        &Sizes { seconds, processes, ref platform, .. }: &Sizes,
    ) -> anyhow::Result<Self> {
        let mut timed_ms = || {
            let start = Instant::now();
            step().map(|()| start.elapsed().as_secs_f64() * 1e3)
        };
        let first_ms = timed_ms()?;
        let (start, mut samples) = (Instant::now(), Vec::new());
        // The processes of a job must all take as many steps.
        let spent = |steps: usize| {
            if processes.get() > 1 { steps as f64 / 100.0 } else { start.elapsed().as_secs_f64() }
        };
        while seconds > 0.0 && (samples.len() < 5 || spent(samples.len()) < seconds) {
            samples.push(timed_ms()?);
        }
        let peer = concat!("gradlo ", env!("CARGO_PKG_VERSION")).into();
        let [first_ms, median_ms] =
            [first_ms, median(samples).unwrap_or(first_ms)].map(|ms| (ms * 1e4).round() / 1e4);
        let flops =
            flops.filter(|_| seconds > 0.0 && platform == "cpu" && gradlo_kernels::are_usable());
        let share_of_peak = flops.map(|flops| flops as f64 / (median_ms / 1e3) / peak_rate());
        Ok(Self { peer, first_ms, median_ms, peak_rss_mb: peak_rss_mb()?, share_of_peak })
    }
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1)?;
    Some(samples[last / 2].midpoint(samples[last.div_ceil(2)]))
}

/// The floating-point operations that all cores together do in a second, at their best of the
/// moment.
fn peak_rate() -> f64 {
    let of_one = || (0..20).map(|_| gradlo_kernels::peak_rate()).fold(0.0, f64::max);
    std::thread::scope(|scope| {
        let cores: Vec<_> = (0..gradlo_kernels::cores()).map(|_| scope.spawn(of_one)).collect();
        cores.into_iter().flat_map(|core| core.join()).sum()
    })
}

fn peak_rss_mb() -> anyhow::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.context("the kernel reports no peak memory")?.parse::<u64>()? / 1024)
}
