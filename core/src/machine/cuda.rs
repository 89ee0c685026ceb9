//! NVIDIA's GPUs: which a process sees, and which of those it takes.

use std::path::Path;

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use super::{entries, numbered, text};
use crate::error::ensure;

/// A GPU that this process may open.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// The number of its file in `/dev`.
    pub minor: usize,
    /// As in `GPU-8932f937-…`, if the driver tells it.
    pub uuid: Option<String>,
}

/// The GPUs, in the order of their files. Those that a control group withholds, as Slurm's does,
/// do not count: CUDA numbers only the others.
pub fn present(root: &Path) -> Vec<Gpu> {
    let described: Vec<_> = entries(&root.join("proc/driver/nvidia/gpus"))
        .map(|gpu| text(&gpu.join("information")))
        .collect();
    let field = |text: &str, name| {
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_string()))
    };
    let gpu = |minor: usize| {
        let own = described.iter().find(|at| field(at, "Device Minor:") == Some(minor.to_string()));
        Gpu { minor, uuid: own.and_then(|own| field(own, "GPU UUID:")) }
    };
    let allowed = entries(&root.join("dev"))
        .filter(|file| access(file, Access::READ_OK) != Err(rustix::io::Errno::PERM));
    let mut gpus: Vec<_> = allowed.filter_map(|file| numbered(&file, "nvidia")).map(gpu).collect();
    gpus.sort_by_key(|gpu| gpu.minor);
    gpus
}

/// Whether `CUDA_VISIBLE_DEVICES` hides all GPUs on purpose.
pub fn hides_all(list: &str) -> bool {
    let list = list.trim().to_lowercase();
    list.starts_with('-') || ["", "none", "nodevfiles"].contains(&&list[..])
}

/// A name for the GPU at each ordinal, given `CUDA_VISIBLE_DEVICES`. As in CUDA, an entry that
/// names no GPU ends the list.
pub fn visible(present: &[Gpu], list: Option<&str>) -> Result<Vec<String>, String> {
    let name = |gpu: &Gpu| format!("nvidia{}", gpu.minor);
    let Some(list) = list else { return Ok(present.iter().map(name).collect()) };
    let find = |entry: &str| {
        if let Ok(index) = entry.parse::<usize>() {
            return present.get(index).map(name);
        }
        let has = |gpu: &&Gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry));
        let is_untold = entry.starts_with("GPU-") && present.iter().any(|gpu| gpu.uuid.is_none());
        match present.iter().filter(has).collect::<Vec<_>>()[..] {
            [gpu] if entry.starts_with("GPU-") => Some(name(gpu)),
            _ => (is_untold || entry.starts_with("MIG-")).then(|| entry.to_string()),
        }
    };
    let names: Vec<_> = list.split(',').map(str::trim).map_while(find).collect();
    ensure!(
        !names.is_empty() || present.is_empty() || hides_all(list),
        "CUDA_VISIBLE_DEVICES is {list:?}, which names none of this machine's {} GPUs. Count them \
         from 0, or leave it empty to use none",
        present.len()
    );
    ensure!(
        (0..names.len()).all(|at| !names[..at].contains(&names[at])),
        "CUDA_VISIBLE_DEVICES is {list:?}, which names a GPU twice"
    );
    Ok(names)
}

/// What one process of a job sees and asks for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct View {
    pub host: String,
    pub visible: Vec<String>,
    pub asked: Option<Vec<usize>>,
}

/// The ordinals of a process. Unless it asks for some, those of a host that see the same GPUs split
/// them evenly, or share them if there are too few.
pub(crate) fn ordinals(all: &[View], process: usize) -> Result<Vec<usize>, String> {
    let View { host, visible, asked } = &all[process];
    let gpus = visible.len();
    if let Some(asked) = asked {
        ensure!(
            (0..asked.len()).all(|at| asked[at] < gpus && !asked[..at].contains(&asked[at])),
            "process {process} asks for the GPUs {asked:?}, and sees {gpus}. Those are positions \
             in CUDA_VISIBLE_DEVICES, from 0 and each once, not the machine's ids"
        );
        return Ok(asked.clone());
    }
    let is_alike =
        |view: &&View| (&view.host, &view.visible, &view.asked) == (host, visible, &None);
    let [at, peers] = [&all[..process], all].map(|some| some.iter().filter(is_alike).count());
    ensure!(
        gpus < peers || gpus.is_multiple_of(peers),
        "the {gpus} GPUs of {host} do not divide among its {peers} processes. Start another \
         number of them, or give each its own with GRADLO_GPUS"
    );
    Ok((at * gpus / peers..gpus).take((gpus / peers).max(1)).collect())
}

/// Whether two processes take one GPU.
pub(crate) fn is_any_shared(all: &[View]) -> Result<bool, String> {
    let mut taken = std::collections::HashSet::new();
    for (process, View { host, visible, .. }) in all.iter().enumerate() {
        if !ordinals(all, process)?.into_iter().all(|at| taken.insert((host, &visible[at]))) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four_gpus() -> Vec<Gpu> {
        let root = crate::machine::stand_in(&[
            ("dev/nvidiactl", ""),
            ("dev/nvidia-uvm", ""),
            ("dev/nvidia4", ""),
            ("dev/nvidia5", ""),
            ("dev/nvidia6", ""),
            ("dev/nvidia10", ""),
            (
                "proc/driver/nvidia/gpus/a/information",
                "GPU UUID: \t GPU-aa11\nDevice Minor: \t 4\n",
            ),
            (
                "proc/driver/nvidia/gpus/b/information",
                "GPU UUID: \t GPU-aa22\nDevice Minor: \t 5\n",
            ),
            (
                "proc/driver/nvidia/gpus/c/information",
                "GPU UUID: \t GPU-bb33\nDevice Minor: \t 6\n",
            ),
            (
                "proc/driver/nvidia/gpus/d/information",
                "GPU UUID: \t GPU-cc44\nDevice Minor: \t 10\n",
            ),
        ]);
        present(root.path())
    }

    #[test]
    fn the_list_is_read_as_cuda_reads_it() {
        let seen = |list| visible(&four_gpus(), list).map(|names| names.join(" "));
        assert_eq!(seen(None).unwrap(), "nvidia4 nvidia5 nvidia6 nvidia10");
        for (list, expected) in [
            ("2,3", "nvidia6 nvidia10"),
            ("3, 0", "nvidia10 nvidia4"),
            ("GPU-bb,GPU-aa22", "nvidia6 nvidia5"),
            ("0,2,-1,1", "nvidia4 nvidia6"),
            ("1,GPU-aa,2", "nvidia5"),
            ("MIG-1234", "MIG-1234"),
            ("", ""),
            ("-1", ""),
        ] {
            assert_eq!(seen(Some(list)).unwrap(), expected, "{list}");
        }
        for (list, cause) in [("4", "names none"), ("GPU-dd", "names none"), ("0,GPU-aa1", "twice")]
        {
            assert!(seen(Some(list)).unwrap_err().contains(cause), "{list}");
        }
    }

    #[test]
    fn processes_take_ordinals_and_never_ids() {
        let view = |host: &str, list| {
            let visible = visible(&four_gpus(), Some(list)).unwrap();
            View { host: host.into(), visible, asked: None }
        };
        let taken = |all: &[View]| {
            let each = (0..all.len()).map(|at| ordinals(all, at)).collect::<Result<Vec<_>, _>>()?;
            is_any_shared(all).map(|is_shared| format!("{each:?} {is_shared}"))
        };
        let all = "0,1,2,3";
        for (views, expected) in [
            (vec![view("a", "2,3")], "[[0, 1]] false"),
            (vec![view("a", "2,3"); 2], "[[0], [1]] false"),
            (vec![view("a", "2"), view("a", "3")], "[[0], [0]] false"),
            (
                vec![view("a", all), view("b", all), view("a", all)],
                "[[0, 1], [0, 1, 2, 3], [2, 3]] false",
            ),
            (vec![view("a", "3"), view("a", "GPU-cc")], "[[0], [0]] true"),
            (vec![view("a", "2,3"); 4], "[[0], [0], [1], [1]] true"),
            (vec![View { asked: Some(vec![1]), ..view("a", "2,3") }], "[[1]] false"),
        ] {
            assert_eq!(taken(&views).unwrap(), expected);
        }
        assert!(taken(&vec![view("a", all); 3]).unwrap_err().contains("do not divide"));
        let by_id = View { asked: Some(vec![2]), ..view("a", "2,3") };
        assert!(taken(&[by_id]).unwrap_err().contains("not the machine's ids"));
    }
}
