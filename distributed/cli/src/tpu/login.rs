//! How `ssh` gets into the workers of a pod.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use google_cloud_tpu_v2::model::Node;
use gradlo_core::bytes::is_plain;
use tempfile::NamedTempFile;

use super::pod::Pod;
use crate::launch::ssh::Host;

#[derive(clap::Args)]
#[command(next_help_heading = "SSH")]
pub struct LoginArgs {
    /// The user on the workers
    #[arg(long, value_name = "NAME", default_value = "gradlo")]
    ssh_user: String,
    /// A private key. A new pod admits it, by FILE.pub [default: ~/.ssh/google_compute_engine]
    #[arg(long, value_name = "FILE")]
    ssh_key: Option<PathBuf>,
    /// An option for `ssh -o`
    #[arg(long, value_name = "OPTION")]
    ssh_option: Vec<OsString>,
}

pub struct Login {
    /// The value of a pod's metadata `ssh-keys`.
    pub admission: String,
    user: String,
    key: PathBuf,
    options: Vec<OsString>,
    /// Pods come and go at the same addresses, so the user's own list is left alone.
    known_hosts: NamedTempFile,
}

/// An option of `ssh` whose value is a path.
fn path_option(name: &str, path: &Path) -> OsString {
    let path = path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%");
    format!("{name}=\"{path}\"").into()
}

impl LoginArgs {
    pub fn login(&self) -> anyhow::Result<Login> {
        let usual = || Some(std::env::home_dir()?.join(".ssh/google_compute_engine"));
        let key = self.ssh_key.clone().or_else(usual).context("name a key with --ssh-key")?;
        let public = key.with_added_extension("pub");
        let read = key.metadata().and_then(|_| std::fs::read_to_string(&public));
        let public = read.with_context(|| {
            format!(
                "the workers need a key. Make one with `ssh-keygen -f {}`, or name one with \
                 --ssh-key",
                key.display()
            )
        })?;
        let user = &self.ssh_user;
        ensure!(is_plain(user, "-_."), "{user:?} is no user's name");
        let known_hosts = NamedTempFile::new()?;
        let own = [
            path_option("IdentityFile", &key),
            path_option("UserKnownHostsFile", known_hosts.path()),
        ];
        let fixed = ["StrictHostKeyChecking=accept-new", "CheckHostIP=no", "LogLevel=ERROR"]
            .map(Into::into);
        let options = self.ssh_option.iter().cloned().chain(own).chain(fixed).collect();
        Ok(Login {
            admission: format!("{user}:{}", public.trim()),
            user: user.clone(),
            key,
            options,
            known_hosts,
        })
    }
}

impl Login {
    /// Fails for what would keep `ssh` out of any pod.
    pub fn check(&self) -> anyhow::Result<()> {
        let works = |command: &mut Command| {
            command.stdin(Stdio::null()).output().is_ok_and(|it| it.status.success())
        };
        ensure!(
            works(Command::new("ssh-keygen").args(["-y", "-P", "", "-f"]).arg(&self.key))
                || works(
                    Command::new("ssh-add").arg("-T").arg(self.key.with_added_extension("pub"))
                ),
            "ssh cannot use the key without asking. Run `ssh-add {}`",
            self.key.display()
        );
        Host::check_options(&self.options)
    }

    /// The workers, in the pod's order. One that has not published its keys yet is trusted with
    /// the first that it shows.
    pub fn hosts(&self, pod: &Pod, node: &Node, internal: bool) -> anyhow::Result<Vec<Host>> {
        let mut known = String::new();
        for (worker, published) in
            pod.api.host_keys(&pod.name).unwrap_or_default().iter().enumerate()
        {
            for key in published.query_value.iter().flat_map(|value| &value.items) {
                known += &format!("worker-{worker} {} {}\n", key.key, key.value);
            }
        }
        std::fs::write(self.known_hosts.path(), known)?;
        let hosts = node.network_endpoints.iter().enumerate().map(|(worker, endpoint)| {
            let public = endpoint.access_config.as_ref().map(|it| &it.external_ip);
            let address =
                public.filter(|it| !it.is_empty() && !internal).unwrap_or(&endpoint.ip_address);
            Host {
                name: format!("{}@{address}", self.user),
                options: [&self.options[..], &[format!("HostKeyAlias=worker-{worker}").into()]]
                    .concat(),
                address: Some(endpoint.ip_address.clone()),
            }
        });
        Ok(hosts.collect())
    }
}
