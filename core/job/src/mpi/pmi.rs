//! Answers PMI-1 from the job's store, so that MPICH needs no `mpiexec`.

use std::io::{BufRead, BufReader, Read, Write};
use std::time::Duration;

use gradlo_pjrt::KeyValues;

use crate::Result;

const MAX_LINE: u64 = 1 << 13;

/// What MPICH may ask of its job.
pub(crate) struct Pmi<'a> {
    pub count: usize,
    pub id: &'a str,
    pub store: &'a dyn KeyValues,
    pub barrier: &'a dyn Fn() -> Result<()>,
}

impl Pmi<'_> {
    /// Answers the requests until they end.
    pub fn serve(&self, requests: impl Read, mut replies: impl Write) -> Result<()> {
        let mut reader = BufReader::new(requests);
        loop {
            let (mut line, failed) = (String::new(), |error: std::io::Error| error.to_string());
            if reader.by_ref().take(MAX_LINE).read_line(&mut line).map_err(failed)? == 0 {
                return Ok(());
            }
            let line = line.strip_suffix('\n').ok_or("it sent a line without an end")?;
            replies
                .write_all(format!("cmd={}\n", self.answer(line)?).as_bytes())
                .map_err(failed)?;
        }
    }

    fn answer(&self, line: &str) -> Result<String> {
        let key = || field(line, "key").map(|key| format!("pmi/{key}"));
        Ok(match field(line, "cmd")? {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={}", self.count),
            // Shared memory is named after it.
            "get_my_kvsname" => format!("my_kvsname kvsname=gradlo_{}", self.id),
            "put" => {
                self.store.put(key()?.as_bytes(), field(line, "value")?.as_bytes())?;
                "put_result rc=0".into()
            }
            "get" => match self.store.get(key()?.as_bytes(), Duration::ZERO)? {
                Some(value) => format!("get_result rc=0 value={}", String::from_utf8_lossy(&value)),
                None => "get_result rc=-1 msg=not_found".into(),
            },
            "barrier_in" => (self.barrier)().map(|()| "barrier_out".into())?,
            "finalize" => "finalize_ack".into(),
            _ => return Err(format!("it sent {line:?}")),
        })
    }
}

fn field<'a>(line: &'a str, name: &str) -> Result<&'a str> {
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| format!("it sent {line:?}, without {name}"))
}
