//! The command line and the timing loop, as in `../harness.py`.

use std::time::Instant;

pub use clap::Parser;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    Mlp,
    Cnn,
}

#[derive(Parser)]
pub struct Args {
    pub workload: Workload,
    #[arg(long, default_value_t = 128)]
    pub batch: usize,
    #[arg(long)]
    width: Option<usize>,
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
}

impl Args {
    /// The inputs and outputs of each convolution, and of each dense layer.
    pub fn layers(&self) -> [Vec<(usize, usize)>; 2] {
        match self.workload {
            Workload::Mlp => {
                let width = self.width.unwrap_or(512);
                [vec![], vec![(784, width), (width, width / 2), (width / 2, 10)]]
            }
            Workload::Cnn => {
                let width = self.width.unwrap_or(32);
                [vec![(1, width), (width, 2 * width)], vec![(49 * 2 * width, 256), (256, 10)]]
            }
        }
    }

    /// Times `step`, and prints a line of JSON.
    pub fn report(&self, peer: &str, mut step: impl FnMut()) {
        let mut timed_ms = || {
            let start = Instant::now();
            step();
            start.elapsed().as_secs_f64() * 1e3
        };
        let (first, start, mut samples) = (timed_ms(), Instant::now(), Vec::new());
        while samples.len() < 5 || start.elapsed().as_secs_f64() < self.seconds {
            samples.push(timed_ms());
        }
        samples.sort_by(f64::total_cmp);
        let status = std::fs::read_to_string("/proc/self/status").expect("this needs Linux");
        let peak = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1);
        let peak: u64 = peak.and_then(|kb| kb.parse().ok()).expect("the kernel reports a peak");
        println!(
            r#"{{"peer":"{peer}","first_ms":{first},"median_ms":{},"peak_rss_mb":{}}}"#,
            samples[samples.len() / 2],
            peak / 1024
        );
    }
}
