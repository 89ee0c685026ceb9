//! A real sshd on a node, with a home folder of its own.

use std::path::PathBuf;
use std::process::{Child, Stdio};

use tempfile::TempDir;

use crate::*;

/// Makes a key, and returns its public half.
pub fn keygen(path: PathBuf) -> String {
    succeed(shell(r#"ssh-keygen -q -t ed25519 -N '' -C '' -f "$0"; cat "$0.pub""#).arg(path))
        .trim()
        .into()
}

/// When it is dropped, the node loses all processes and its disk.
pub struct Sshd {
    pub node: usize,
    pub home: TempDir,
    pub host_key: String,
    server: Child,
}

impl Sshd {
    /// It admits root with that key, and gives sessions these `NAME=VALUE`s.
    pub fn start(node: usize, key: &str, variables: &[String]) -> Self {
        let home =
            tempfile::Builder::new().prefix("home ").tempdir_in(variable("CLUSTER_DIR")).unwrap();
        let (at, host_key) = (home.path().display(), keygen(home.path().join("host")));
        let variables =
            String::from_iter(variables.iter().map(|setting| format!(" \"{setting}\"")));
        let config = format!(
            "HostKey \"{at}/host\"\nAuthorizedKeysFile \"{at}/admitted\"\nPidFile \
             \"{at}/pid\"\nStrictModes no\nAcceptEnv *\nSetEnv \"HOME={at}\" \
             \"PATH={}\"{variables}\n",
            variable("PATH")
        );
        std::fs::write(home.path().join("config"), config).unwrap();
        std::fs::write(home.path().join("admitted"), key).unwrap();
        let mut server = cluster("exec /usr/sbin/sshd -D -f");
        server
            .arg(home.path().join("config"))
            .env("NODE", node.to_string())
            .env_remove("TEST_MARK");
        let server = server.stderr(Stdio::null()).spawn().unwrap();
        eventually(|| home.path().join("pid").exists());
        Self { node, home, host_key, server }
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        succeed(&mut cluster(&format!("lose {}", self.node)));
        self.server.wait().unwrap();
    }
}
