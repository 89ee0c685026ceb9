//! Notices an accelerator, so that gradlo never falls back to the CPU unasked.

use std::path::Path;

/// Google's PCI vendor, and its devices that are TPUs, from v2 on.
const GOOGLE: &str = "0x1ae0";
const TPUS: [&str; 8] =
    ["0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"];

/// An accelerator of the machine whose files lie under `root`, and the package of its plugin.
pub(super) fn find(
    root: &Path,
    cuda_visible_devices: Option<&str>,
) -> Option<(&'static str, &'static str)> {
    let entries = |folder| root.join(folder).read_dir().into_iter().flatten().flatten();
    // CUDA sees no device when the list is empty or starts with an invalid index.
    let hidden = cuda_visible_devices.is_some_and(|list| list.is_empty() || list.starts_with('-'));
    let is_gpu =
        |name: &str| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok());
    if !hidden && entries("dev").any(|entry| entry.file_name().to_str().is_some_and(is_gpu)) {
        return Some(("an NVIDIA GPU", "jax-cuda13-pjrt"));
    }
    let is_tpu = |device: &Path| {
        let id = |file| std::fs::read_to_string(device.join(file)).unwrap_or_default();
        id("vendor").trim() == GOOGLE && TPUS.contains(&id("device").trim())
    };
    entries("sys/bus/pci/devices").any(|entry| is_tpu(&entry.path())).then_some(("a TPU", "libtpu"))
}

#[cfg(test)]
mod tests {
    use super::find;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        root
    }

    #[test]
    fn finds_a_gpu_unless_it_is_hidden() {
        let root = machine(&[("dev/nvidia3", "")]);
        let found =
            [None, Some("0"), Some(""), Some("-1")].map(|list| find(root.path(), list).is_some());
        assert_eq!(found, [true, true, false, false]);
        assert_eq!(find(machine(&[("dev/nvidiactl", "")]).path(), None), None);
    }

    #[test]
    fn tells_a_tpu_from_a_network_card_of_the_same_vendor() {
        let with = |device| {
            machine(&[
                ("sys/bus/pci/devices/0/vendor", "0x1ae0\n"),
                ("sys/bus/pci/devices/0/device", device),
            ])
        };
        assert_eq!(find(with("0x0063\n").path(), None), Some(("a TPU", "libtpu")));
        assert_eq!(find(with("0x0042\n").path(), None), None);
    }
}
