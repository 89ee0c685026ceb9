//! The job's secret, and the proofs that show it without sending it.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::Result;

/// Whoever sees a handshake can try guesses at leisure.
const SHORTEST: usize = 16;

/// What admits a process to a job. `Debug` does not show it.
#[derive(Clone)]
pub struct Secret(String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Secret(…)")
    }
}

pub(crate) fn random() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system has no random numbers");
    bytes
}

impl Secret {
    /// Space around it does not count.
    pub fn new(text: &str) -> Self {
        Self(text.trim().into())
    }

    /// The text of a new secret.
    pub fn generate() -> String {
        hex::encode(random())
    }

    /// `given`, or `GRADLO_SECRET`, or the file that `GRADLO_SECRET_FILE` names, or else the user's
    /// own file, which is made if need be. Hosts that share a home folder then need no setting.
    pub fn find(given: Option<Self>) -> Result<Self> {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = set("GRADLO_SECRET").map(|text| Self::new(&text.to_string_lossy()));
        let secret = match (given.or(text), set("GRADLO_SECRET_FILE")) {
            (Some(secret), _) => secret,
            (None, Some(path)) => Self::read(path.as_ref())?,
            (None, None) => {
                let home = || Some(std::env::home_dir()?.join(".config"));
                let config = set("XDG_CONFIG_HOME").map(Into::into).or_else(home);
                let config = config.ok_or("the job needs a secret: set GRADLO_SECRET")?;
                Self::read_or_create(&config.join("gradlo/secret"))?
            }
        };
        match secret.0.len() {
            SHORTEST.. => Ok(secret),
            _ => Err(format!("the job's secret needs at least {SHORTEST} characters")),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let failed = |error| format!("cannot read the job's secret in {}: {error}", path.display());
        if path.metadata().map_err(failed)?.permissions().mode() & 0o007 != 0 {
            return Err(format!(
                "others can read the job's secret: run chmod 600 {}",
                path.display()
            ));
        }
        Ok(Self::new(&std::fs::read_to_string(path).map_err(failed)?))
    }

    /// Of processes that start at once, one makes the file, and all read that one.
    fn read_or_create(path: &Path) -> Result<Self> {
        let create = || {
            let folder = path.parent().expect("it was joined");
            gradlo_pjrt::install::create_private_dir(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", Self::generate())?;
            file.as_file().sync_all()?;
            file.persist_noclobber(path).map(drop).map_err(|error| error.error)
        };
        if !path.exists()
            && let Err(error) = create()
            && !path.exists()
        {
            return Err(format!(
                "cannot write a secret for the job to {}: {error}. Set GRADLO_SECRET",
                path.display()
            ));
        }
        Self::read(path)
    }

    /// A secret that only the processes of this job derive.
    pub(crate) fn of_job(&self, job: &str) -> Self {
        Self(format!("{}\0{job}", self.0))
    }

    /// The HMAC of `parts`, which have fixed lengths.
    pub(crate) fn proof(&self, parts: [&[u8]; 3]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.0.as_bytes()).expect("any length will do");
        parts.iter().fold(mac, Mac::chain_update)
    }
}

#[test]
fn processes_that_start_together_share_one_private_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("gradlo/secret");
    let read = || Secret::read_or_create(&path);
    let all = std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(read)).map(|at| at.join()));
    let all = all.map(|secret| secret.unwrap().unwrap());
    assert!(all.iter().all(|secret| secret.0 == all[0].0 && secret.0.len() == 64));
    assert!(!format!("{:?}", all[0]).contains(&all[0].0));
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o644)).unwrap();
    assert!(read().unwrap_err().contains("chmod 600"));
}
