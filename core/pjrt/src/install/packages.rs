//! The packages that hold the native libraries, with their pins.

/// A package of the Python index that holds a native library. None of them needs Python to run.
pub struct Package {
    pub(super) title: &'static str,
    pub(super) name: &'static str,
    pub(super) version: &'static str,
    pub(super) size: &'static str,
    /// Where the package puts the library.
    pub(super) library: &'static str,
    /// Whether that path starts at the environment's prefix, and not among Python's packages.
    pub(super) is_in_prefix: bool,
    /// The variable that names a library of the user's own.
    pub(super) variable: &'static str,
    /// Without any, the index is trusted.
    pub(super) builds: &'static [Build],
    /// The packages whose libraries it finds beside itself.
    pub(super) companions: &'static [&'static str],
}

/// The SHA-256 of one processor's wheel, and of the library in it.
pub(super) struct Build {
    pub arch: &'static str,
    pub wheel: &'static str,
    pub library: &'static str,
}

/// The XLA CPU plugin.
pub const CPU: Package = Package {
    title: "the XLA CPU plugin",
    name: "xla-cpu-pjrt",
    version: "0.0.1",
    size: "63 MB",
    library: "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",
    is_in_prefix: false,
    variable: "GRADLO_PLUGIN",
    builds: &[
        Build {
            arch: "x86_64",
            wheel: "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
            library: "88c3f28c5900f48ad4a82cab9e79bba9537809743395e341485f8794268820dc",
        },
        Build {
            arch: "aarch64",
            wheel: "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
            library: "fcf411f3e8ff635c2b2cf87215aa7016f460e66d236c3db08309e7486583532d",
        },
    ],
    companions: &[],
};

/// MPICH, with the standard ABI of MPI 5.
pub const MPI: Package = Package {
    title: "MPICH",
    name: "mpich",
    version: "5.0.2",
    size: "13 MB",
    library: "lib/libmpi_abi.so.1",
    is_in_prefix: true,
    variable: "GRADLO_MPI",
    builds: &[
        Build {
            arch: "x86_64",
            wheel: "8fed465ebff269ea2ebac179a25de02671ddf8df476e0f115be089015015cfd4",
            library: "42918a6749a42355dee5388281a94c37303832f9e11bc138709fb5e7622529fa",
        },
        Build {
            arch: "aarch64",
            wheel: "992ae6ebb0da97d49d7a67000ae8112da9a3825da1bb1e6f1d196428a0410f2d",
            library: "8b71c4b5a918edb77e8cd8f9e0541c020e7304c8fd30b2f6bca7c2f3a9e12f6e",
        },
    ],
    companions: &[],
};

/// XLA's CUDA plugin alone, for a machine that has NVIDIA's libraries.
pub const CUDA_PLUGIN: Package = Package {
    title: "the CUDA plugin",
    name: "jax-cuda13-pjrt",
    version: "0.11.2",
    size: "150 MB",
    library: "jax_plugins/xla_cuda13/xla_cuda_plugin.so",
    builds: &[],
    ..CPU
};

/// The same with NVIDIA's libraries, in the versions that the plugin's makers ask for.
pub const CUDA: Package = Package {
    size: "4 GB with NVIDIA's libraries",
    companions: &[
        "nvidia-cublas>=13.0.0.19,<14",
        "nvidia-cuda-cupti>=13.0.48,<14",
        "nvidia-cuda-nvcc>=13.0.48,<14",
        "nvidia-cuda-nvrtc>=13.0.48,<14",
        "nvidia-cuda-runtime>=13.0.48,<14",
        "nvidia-cudnn-cu13>=9.12.0.46,<10",
        "nvidia-cufft>=12.0.0.15,<13",
        "nvidia-cusolver>=12.0.3.29,<13",
        "nvidia-cusparse>=12.6.2.49,<13",
        "nvidia-nccl-cu13>=2.27.7",
        "nvidia-nvjitlink>=13.0.39,<14",
        "nvidia-nvshmem-cu13>=3.3.20",
        "nvidia-nvvm>=13,<14",
    ],
    ..CUDA_PLUGIN
};

/// Google's plugin for TPUs.
pub const TPU: Package = Package {
    title: "the TPU plugin",
    name: "libtpu",
    version: "0.0.55.*",
    size: "some hundred MB",
    library: "libtpu/libtpu.so",
    builds: &[],
    ..CPU
};
