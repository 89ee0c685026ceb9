//! `gradlo install`.

use gradlo_pjrt::install::{self, CPU, CUDA, CUDA_PLUGIN, MPI, TPU};

#[derive(clap::Args)]
pub struct Install {
    #[arg(required = true)]
    packages: Vec<Package>,
    /// For cuda: use the machine's own CUDA 13, cuDNN and NCCL, and install only the plugin
    #[arg(long)]
    system_cuda: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Package {
    /// The XLA CPU plugin
    Cpu,
    /// MPICH, for jobs of several processes on CPUs
    Mpi,
    /// XLA's plugin for NVIDIA GPUs, with NVIDIA's libraries
    Cuda,
    /// libtpu
    Tpu,
}

impl Install {
    /// Prints the path of each library.
    pub fn run(self) -> anyhow::Result<()> {
        for package in self.packages {
            let package = match package {
                Package::Cpu => CPU,
                Package::Mpi => MPI,
                Package::Cuda if self.system_cuda => CUDA_PLUGIN,
                Package::Cuda => CUDA,
                Package::Tpu => TPU,
            };
            println!("{}", package.install(install::cache_dir().as_deref())?.display());
        }
        Ok(())
    }
}
