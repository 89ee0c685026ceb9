//! Google's TPUs: the chips, libtpu's lock, and the environment that it needs.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, access, major, minor};
use rustix::process::{FlockType, fcntl_getlk};

use super::{entries, numbered, text};

/// Google's PCI vendor, and its devices that are TPUs, from v2 on.
const GOOGLE: &str = "0x1ae0";
const TPUS: [&str; 8] =
    ["0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"];

/// The number of chips, found without libtpu, which hangs where there are none.
pub fn chips(root: &Path) -> usize {
    let is_tpu = |device: &Path| {
        device.extension().is_some_and(|function| function == "0")
            && text(&device.join("vendor")) == GOOGLE
            && TPUS.contains(&&text(&device.join("device"))[..])
    };
    let on_bus = entries(&root.join("sys/bus/pci/devices")).filter(|at| is_tpu(at)).count();
    // A container may show the device files and not the bus.
    let files = entries(&root.join("dev")).filter_map(|file| numbered(&file, "accel"));
    if on_bus > 0 { on_bus } else { files.count() }
}

/// Checks that libtpu will get its lock, and never touches the file. It must come before libtpu is
/// loaded: closing any descriptor of the file would drop this process's own lock.
pub fn check_lock(root: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Result<(), String> {
    let mut bounds = ["TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"].into_iter();
    let takes_some = bounds.find_map(variable).is_some_and(|at| !["", "2,2,1"].contains(&&at[..]));
    let allows_many = variable("ALLOW_MULTIPLE_LIBTPU_LOAD")
        .is_some_and(|value| ["1", "true"].contains(&&value.to_lowercase()[..]));
    if takes_some || allows_many {
        return Ok(());
    }
    let path = root.join("tmp/libtpu_lockfile");
    let holder = match std::fs::File::options().read(true).write(true).open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Ok(file) => match fcntl_getlk(&file, &FlockType::WriteLock.into()) {
            Ok(Some(lock)) => lock.pid.map(|pid| pid.as_raw_pid()),
            _ => return Ok(()),
        },
        Err(error) => Some(listed_holder(&path).ok_or(format!(
            "the TPU's lock {path} cannot be opened ({error}), and no process that can be seen \
             from here holds it: another user's run has left it behind. Remove it with `sudo rm \
             {path}`",
            path = path.display()
        ))?),
    };
    let holder = match holder.filter(|&pid| pid > 0) {
        Some(pid) => {
            let command = text(format!("/proc/{pid}/cmdline").as_ref()).replace('\0', " ");
            format!("pid {pid} ({})", command.trim())
        }
        None => "a process of another container".into(),
    };
    Err(format!(
        "the TPU is in use by {holder}, which holds {}. Wait for it, or end it. Do not remove the \
         lock",
        path.display()
    ))
}

/// From a line such as `1: POSIX ADVISORY WRITE 4711 08:01:1234 0 EOF`.
fn listed_holder(path: &Path) -> Option<i32> {
    let file = path.metadata().ok()?;
    let id = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    text("/proc/locks".as_ref()).lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "POSIX", _, _, pid, locked, ..] if locked == id => pid.parse().ok(),
            _ => None,
        }
    })
}

/// The variables to set before libtpu is loaded. What the user has set stays.
pub fn environment(
    root: &Path,
    cache: Option<&Path>,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    let mut all = vec![
        ("TPU_ML_PLATFORM", "gradlo".into()),
        ("TPU_ML_PLATFORM_VERSION", env!("CARGO_PKG_VERSION").into()),
    ];
    // It would fill stderr with complaints about a folder that another user has made.
    let logs = root.join("tmp/tpu_logs");
    if logs.exists() && !(logs.is_dir() && access(&logs, Access::WRITE_OK).is_ok()) {
        let own = cache.map(|cache| cache.join("tpu-logs"));
        let own = own.filter(|own| gradlo_pjrt::install::create_private_dir(own).is_ok());
        all.push(("TPU_LOG_DIR", own.map_or("disabled".into(), |own| own.display().to_string())));
    }
    all.retain(|(name, _)| variable(name).is_none());
    let (flags, barrier) =
        (variable("LIBTPU_INIT_ARGS").unwrap_or_default(), "--xla_tpu_use_enhanced_launch_barrier");
    if !flags.contains(barrier) {
        all.push(("LIBTPU_INIT_ARGS", format!("{flags} {barrier}=true").trim().into()));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::stand_in;

    #[test]
    fn counts_chips_and_no_network_card_of_the_same_vendor() {
        let root = stand_in(&[
            ("sys/bus/pci/devices/0000:00:04.0/vendor", "0x1ae0\n"),
            ("sys/bus/pci/devices/0000:00:04.0/device", "0x0063\n"),
            ("sys/bus/pci/devices/0000:00:04.1/vendor", "0x1ae0\n"),
            ("sys/bus/pci/devices/0000:00:04.1/device", "0x0063\n"),
            ("sys/bus/pci/devices/0000:00:08.0/vendor", "0x1ae0\n"),
            ("sys/bus/pci/devices/0000:00:08.0/device", "0x0042\n"),
        ]);
        assert_eq!(chips(root.path()), 1);
        assert_eq!(chips(stand_in(&[("dev/accel0", ""), ("dev/accel1", "")]).path()), 2);
        // Other makers' accelerators have a folder.
        assert_eq!(chips(stand_in(&[("dev/accel/accel0", "")]).path()), 0);
    }

    #[test]
    fn logs_go_elsewhere_only_if_they_must_and_the_users_flags_stay() {
        let (usable, blocked) =
            (stand_in(&[("tmp/tpu_logs/a", "")]), stand_in(&[("tmp/tpu_logs", "")]));
        let flags = |name: &str| (name == "LIBTPU_INIT_ARGS").then(|| "--own=1".to_string());
        let value = |root: &Path, cache, name| {
            environment(root, cache, &flags).into_iter().find(|set| set.0 == name).map(|set| set.1)
        };
        assert_eq!(value(usable.path(), None, "TPU_LOG_DIR"), None);
        assert_eq!(value(blocked.path(), None, "TPU_LOG_DIR").unwrap(), "disabled");
        let own = value(blocked.path(), Some(usable.path()), "TPU_LOG_DIR").unwrap();
        assert!(Path::new(&own).is_dir() && own.ends_with("tpu-logs"));
        let all = value(usable.path(), None, "LIBTPU_INIT_ARGS").unwrap();
        assert_eq!(all, "--own=1 --xla_tpu_use_enhanced_launch_barrier=true");
    }
}
