//! TensorBoard's event files: records of protocol buffers, each with its length and checksums.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gradlo_core::bytes::{check_local, unwritable};
use gradlo_core::{Result, Tensor};
use prost::Message;

use crate::pending::{Pending, check_scalar, number};

/// Writes scalars for `tensorboard --logdir FOLDER`. A value is written once it has been computed,
/// so logging never waits for the device.
///
/// ```
/// # use gradlo::{prelude::*, train::Events};
/// # let folder = tempfile::tempdir()?;
/// let mut events = Events::create(&folder, 0)?;
/// events.scalar("train/loss", 0, Tensor::from(2.3))?;
/// events.flush()?;
/// # Ok::<(), gradlo::Error>(())
/// ```
pub struct Events {
    path: PathBuf,
    file: File,
    pending: Pending<(String, Event), Tensor>,
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: i32 = 1;

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn event(step: usize) -> Event {
    Event { wall_time: now().as_secs_f64(), step: step as i64, ..Event::default() }
}

impl Events {
    /// Starts a new file in a folder, for a run that logs from `first_step` on. TensorBoard then
    /// drops what earlier files there have for those steps, as after a resume.
    pub fn create(folder: impl AsRef<Path>, first_step: usize) -> Result<Self> {
        // TensorBoard reads the files in the order of their names.
        let (time, process) = (now(), std::process::id());
        let name = format!(
            "events.out.tfevents.{:010}.{:09}.{process}",
            time.as_secs(),
            time.subsec_nanos()
        );
        let path = folder.as_ref().join(name);
        let made = check_local(&path).and_then(|()| std::fs::create_dir_all(folder));
        let file = made.and_then(|()| File::create_new(&path));
        let file = file.map_err(|error| unwritable(&path, error))?;
        let mut events = Self { path, file, pending: Pending::default() };
        events.write(&Event { file_version: Some("brain.Event:2".into()), ..event(0) })?;
        events.write(&Event {
            session_log: Some(SessionLog { status: START }),
            ..event(first_step)
        })?;
        Ok(events)
    }

    /// Logs a scalar tensor or an `f32`. The error may be that of an earlier step.
    pub fn scalar(&mut self, tag: &str, step: usize, value: impl Into<Tensor>) -> Result<()> {
        let value = value.into();
        check_scalar(tag, &value)?;
        self.pending.push((tag.into(), event(step)), value);
        self.write_pending(false)
    }

    /// Waits for all values, and writes them. Dropping does so too, and can only print its error.
    pub fn flush(&mut self) -> Result<()> {
        self.write_pending(true)
    }

    fn write_pending(&mut self, will_wait: bool) -> Result<()> {
        while let Some(((tag, event), value)) = self.pending.pop(will_wait) {
            let value = vec![Value { tag, simple_value: Some(number(&value)? as f32) }];
            self.write(&Event { summary: Some(Summary { value }), ..event })?;
        }
        Ok(())
    }

    fn write(&mut self, event: &Event) -> Result<()> {
        let checksum =
            |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let data = event.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        let record = [&len[..], &checksum(&len), &data, &checksum(&data)].concat();
        self.file.write_all(&record).map_err(|error| unwritable(&self.path, error))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if let Err(error) = self.flush() {
            eprintln!("gradlo: {error}");
        }
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Events({:?})", self.path)
    }
}
