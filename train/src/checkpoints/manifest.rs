//! The files of one checkpoint. `docs/checkpoints.md` describes the format.

use gradlo_core::bytes::{PARTIAL, owned};
use gradlo_core::{Error, ErrorKind, Result, Weights};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::crew::Crew;
use super::pieces::{self, Pieces};
use crate::Storage;

/// The format without pieces, and the one with them.
const FORMATS: [u64; 2] = [1, 2];
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const DAMAGED: &str = "damaged.txt";
/// A file is held in memory while it is written or read.
const FILE_BYTES: usize = 1 << 28;

/// What all formats share: a text, and its checksum.
#[derive(Serialize, Deserialize)]
struct Envelope {
    crc32c: u32,
    checkpoint: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    step: usize,
    pub score: Option<f64>,
    files: Vec<File>,
    #[serde(default, skip_serializing_if = "Pieces::is_empty")]
    pieces: Pieces,
    pub user: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
struct File {
    name: String,
    bytes: usize,
    crc32c: u32,
}

pub(super) enum Failure {
    /// The checkpoint is not what was written.
    Damaged(Error),
    /// It may be whole, and cannot be read now or by this version.
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from((Failure::Damaged(error) | Failure::Other(error)): Failure) -> Self {
        error
    }
}

pub(super) fn name(step: usize, file: &str) -> String {
    format!("step-{step:08}/{file}")
}

/// The step and the own name of a file that a checkpoint has, or has while it is written.
pub(super) fn parse(full: &str) -> Option<(usize, &str)> {
    let (step, file) = full.strip_prefix("step-")?.split_once('/')?;
    let whole = file
        .strip_suffix(PARTIAL)
        .and_then(|rest| rest.rsplit_once('.'))
        .map_or(file, |parts| parts.0);
    let number = whole.strip_prefix("state-").and_then(|rest| rest.strip_suffix(".safetensors"));
    let is_ours = [MANIFEST, DAMAGED].contains(&whole)
        || number.is_some_and(|number| number.parse::<u32>().is_ok());
    step.parse().ok().filter(|&step| is_ours && name(step, file) == full).map(|step| (step, file))
}

/// Each process writes its share. The checkpoint exists from the moment that its manifest does.
pub(super) fn write(
    (storage, crew): (&dyn Storage, &Crew),
    step: usize,
    weights: Weights,
    score: Option<f64>,
    user: Box<RawValue>,
) -> Result<()> {
    let write_share = || {
        let (weights, pieces) = pieces::share(crew, weights)?;
        let (parts, mut files) = (weights.split(FILE_BYTES), Vec::new());
        // Each part is then let go once it is written, and the step can use its memory again.
        drop(weights);
        for (at, part) in parts.into_iter().enumerate() {
            let own = format!("state-{}.safetensors", at * crew.count() + crew.index());
            let bytes = part.to_bytes()?;
            drop(part);
            storage.put(&name(step, &own), &bytes)?;
            files.push(File { name: own, bytes: bytes.len(), crc32c: crc32c::crc32c(&bytes) });
            crew.note_progress();
        }
        Ok((files, pieces))
    };
    let (files, pieces): (Vec<_>, Vec<_>) = crew.meet(write_share())?.into_iter().unzip();
    crew.lead(|| {
        let (files, pieces) = (
            files.into_iter().flatten().collect(),
            Pieces::from_iter(pieces.into_iter().flatten()),
        );
        let format = FORMATS[usize::from(!pieces.is_empty())];
        let manifest = Manifest { format, step, score, files, pieces, user };
        let checkpoint = serde_json::value::to_raw_value(&manifest).expect("it is plain data");
        let envelope = Envelope { crc32c: crc32c::crc32c(checkpoint.get().as_bytes()), checkpoint };
        storage
            .put(&name(step, MANIFEST), &serde_json::to_vec(&envelope).expect("it is plain data"))
    })
}

fn damaged(
    storage: &dyn Storage,
    step: usize,
    file: &str,
    cause: impl std::fmt::Display,
) -> Failure {
    let message =
        format!("the checkpoint of step {step} is damaged: {storage}/{} {cause}", name(step, file));
    Failure::Damaged(Error::new(ErrorKind::Io, message))
}

impl Manifest {
    pub fn read(storage: &dyn Storage, step: usize) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let damaged = |cause: &dyn std::fmt::Display| damaged(storage, step, MANIFEST, cause);
        let invalid = |error: serde_json::Error| damaged(&format_args!("is no manifest ({error})"));
        let absent =
            || Error::new(ErrorKind::Io, format!("{storage} has no checkpoint of step {step}"));
        let bytes = storage.get(&name(step, MANIFEST))?.ok_or_else(absent)?;
        let Envelope { crc32c, checkpoint } = serde_json::from_slice(&bytes).map_err(invalid)?;
        if crc32c != crc32c::crc32c(checkpoint.get().as_bytes()) {
            return Err(damaged(&"does not match its checksum"));
        }
        let Version { format } = serde_json::from_str(checkpoint.get()).map_err(invalid)?;
        if !FORMATS.contains(&format) {
            let message = format!(
                "the checkpoint of step {step} in {storage} has the format {format}, and this \
                 gradlo reads {FORMATS:?}: upgrade it"
            );
            return Err(Error::new(ErrorKind::Io, message).into());
        }
        let manifest: Self = serde_json::from_str(checkpoint.get()).map_err(invalid)?;
        if manifest.step != step
            || manifest.files.iter().any(|file| parse(&name(step, &file.name)).is_none())
        {
            return Err(damaged(&format_args!(
                "is that of step {}, or names foreign files",
                manifest.step
            )));
        }
        Ok(manifest)
    }

    /// Reads and checks all tensors.
    pub fn weights(&self, storage: &dyn Storage, crew: &Crew) -> Result<Weights, Failure> {
        let mut weights = Weights::default();
        for file in &self.files {
            let damaged = |cause: &str| damaged(storage, self.step, &file.name, cause);
            let bytes =
                storage.get(&name(self.step, &file.name))?.ok_or_else(|| damaged("is missing"))?;
            if bytes.len() != file.bytes {
                return Err(damaged(&format!(
                    "has {} bytes instead of {}",
                    bytes.len(),
                    file.bytes
                )));
            }
            if crc32c::crc32c(&bytes) != file.crc32c {
                return Err(damaged("does not match its checksum"));
            }
            for (name, tensor) in Weights::from_bytes(bytes)? {
                weights.extend([(name, owned(&tensor)?)]);
            }
            crew.note_progress();
        }
        pieces::join(weights, &self.pieces).map_err(|name| {
            damaged(
                storage,
                self.step,
                MANIFEST,
                format_args!("lists pieces that do not make up `{name}`"),
            )
        })
    }
}
